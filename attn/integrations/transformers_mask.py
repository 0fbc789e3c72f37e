"""A Transformers mask as a window, padding and documents, never as a matrix."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor

from attn.spec.lengths import Packing

_OWN_ARITHMETIC = "a mask as a matrix, which this model needs for arithmetic of its own"


def refuse(what: str, error: type[Exception] = NotImplementedError) -> NoReturn:
    raise error(f'attn cannot express {what}. Use attn_implementation="eager" for this.')


class Layout(NamedTuple):
    """One attention call. With no packing it is dense; `real_*` is None where every token takes part."""

    keys: slice
    window: tuple[int | None, int | None]
    packing: Packing | None = None
    real_q: tuple[Tensor, Tensor] | None = None
    real_kv: tuple[Tensor, Tensor] | None = None


@dataclass(eq=False)
class Mask:
    """Query i stands at key i + shift. No tensor, so a model that would do arithmetic on it fails loudly."""

    sizes: tuple[int, int, int]  # batch, queries, keys
    shift: int
    left: int | None = None
    right: int | None = None
    real_keys: Tensor | None = None  # (batch, keys) on the host; None without padding
    documents: Tensor | None = None  # (batch, queries) on the host, numbered along each row
    refusal: NotImplementedError | None = None  # raised only if a layer uses this mask
    _layouts: dict[torch.device, Layout] = field(default_factory=dict, repr=False)
    ndim: ClassVar[int] = 4  # Transformers takes two dimensions to mean a padding mask

    def _as_matrix(self, _: object) -> NoReturn:
        refuse(_OWN_ARITHMETIC)

    __getitem__ = __add__ = __radd__ = __truediv__ = _as_matrix

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            refuse(f"{_OWN_ARITHMETIC} (it reads .{name})", AttributeError)  # so that hasattr still answers

    def layout(
        self, device: torch.device, position_ids: Tensor | None, cu_q: Tensor | None, cu_kv: Tensor | None
    ) -> Layout:
        """Worked out at the first layer, and shared by the rest."""
        if self.refusal is not None:
            raise self.refusal
        if device not in self._layouts:
            self._layouts[device] = self._lay_out(device, self._find_documents(position_ids, cu_q, cu_kv))
        return self._layouts[device]

    def _find_documents(
        self, position_ids: Tensor | None, cu_q: Tensor | None, cu_kv: Tensor | None
    ) -> Tensor | None:
        batch, queries, _ = self.sizes
        if cu_q is not None:
            if cu_kv is None or not torch.equal(cu_q, cu_kv) or int(cu_q[-1]) != batch * queries:
                refuse("cu_seq_lens_q and cu_seq_lens_k that differ, or do not cover every token")
            tokens = torch.arange(batch * queries).view(batch, queries)
            return torch.bucketize(tokens, cu_q.cpu(), right=True)
        if self.documents is not None:
            return self.documents
        # Transformers looks for documents only when there is no cache, and by default there is an empty one.
        is_whole_prompt = self.shift == 0 and self.right == 0 and self.real_keys is None and queries > 1
        if is_whole_prompt and position_ids is not None and position_ids.shape[1:] == (queries,):
            restarts = (position_ids == 0).cpu()
            return restarts.cumsum(1).expand(batch, -1) if restarts[:, 1:].any() else None
        return None

    def _lay_out(self, device: torch.device, documents: Tensor | None) -> Layout:
        batch, queries, _ = self.sizes
        keys = self._keys_in_reach()
        # Every key in reach of a single query is within its window.
        window = (None, None) if queries == 1 else (self.left, self.right)
        real_kv = None if self.real_keys is None else self.real_keys[:, keys]
        if real_kv is None or real_kv.all():
            if documents is None:
                return Layout(keys, window)
            real_kv = torch.ones(batch, keys.stop - keys.start, dtype=torch.bool)
        # Kernels align the last query with the last key, so a query is dropped along with its own key.
        is_aligned = window != (None, None)
        real_q = real_kv[:, -queries:] if is_aligned else torch.ones(batch, queries, dtype=torch.bool)
        if any(side is not None and side < real_kv.shape[1] - 1 for side in (window[0], window[1] or None)):
            _check_no_gaps(real_kv)

        lengths_q, lengths_kv = real_q.sum(1), real_kv.sum(1)
        index_q, index_kv = real_q.nonzero(), real_kv.nonzero()
        if documents is not None:
            if real_kv.shape[1] != queries or not torch.equal(real_q, real_kv):
                refuse("packed documents together with a cache, or with padding under a bidirectional mask")
            labels = torch.stack([index_q[:, 0], documents[real_q]], dim=1)
            lengths_q = lengths_kv = torch.unique_consecutive(labels, dim=0, return_counts=True)[1]
        elif window[1] == 0 and not torch.is_grad_enabled():
            # Generation reads the last position even when it is padding: it becomes a sequence of its own.
            rows = (~real_q[:, -1]).nonzero()[:, 0]
            seen = real_kv & ~real_q[:, -1:]
            if self.left is not None:
                seen[:, : -self.left - 1] = False
            index_q = torch.cat([index_q, torch.stack([rows, torch.full_like(rows, queries - 1)], dim=1)])
            index_kv = torch.cat([index_kv, seen.nonzero()])
            lengths_q = torch.cat([lengths_q, torch.ones_like(rows)])
            lengths_kv = torch.cat([lengths_kv, seen.sum(1)[rows]])

        def on_device(index: Tensor, real: Tensor) -> tuple[Tensor, Tensor] | None:
            rows, columns = index.mT.to(device)
            return None if real.all() else (rows, columns)

        packing = Packing(seqlens_q=lengths_q, seqlens_kv=lengths_kv, device=device)
        return Layout(keys, window, packing, on_device(index_q, real_q), on_device(index_kv, real_kv))

    def _keys_in_reach(self) -> slice:
        """Less those behind every query's window, and the empty end of a static cache."""
        _, queries, keys = self.sizes
        if self.left is None and self.right is None:
            return slice(0, keys)
        end = self.shift + queries
        if self.shift < 0 or end > keys or (end < keys and self.right != 0):
            refuse(f"a window for {queries} queries that begin at key {self.shift} of {keys}")
        return slice(0 if self.left is None else max(0, self.shift - self.left), end)


def _check_no_gaps(real: Tensor) -> None:
    """Dropping padding from between tokens would draw distant ones into the window."""
    runs = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1)
    if (runs > 1).any():
        refuse(f"a sliding window over padding between tokens, as in row {int(runs.argmax())}")


def describe_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    attention_mask: Tensor | Mask | None = None,
    **_: Any,
) -> Mask:
    """The mask function that Transformers calls, once for each kind of layer in a forward pass."""
    if isinstance(attention_mask, Mask):  # generate() makes it ahead of the model when the cache is static
        return attention_mask
    mask = Mask((batch_size, q_length, kv_length), int(q_offset) - int(kv_offset))
    try:
        _read_pattern(mask, mask_function)
    except NotImplementedError as error:  # some models also make a mask for a kind of layer that they lack
        mask.refusal = error
    if attention_mask is not None:
        if attention_mask.ndim != 2 or len(attention_mask) != batch_size:
            refuse(f"an attention_mask of shape {tuple(attention_mask.shape)} for a batch of {batch_size}")
        real = attention_mask[:, int(kv_offset) :][:, :kv_length].bool().cpu()
        if not real.all() or real.shape[1] < (mask.shift + q_length if mask.right == 0 else kv_length):
            mask.real_keys = torch.nn.functional.pad(real, (0, kv_length - real.shape[1]))
    return mask


def _read_pattern(mask: Mask, mask_function: Callable[..., Any]) -> None:
    positions = None
    for name, values in _conditions(mask_function):
        match name:
            case "bidirectional_mask_function":
                pass
            case "causal_mask_function":
                mask.right = 0
            case "sliding_window_overlay":
                mask.left = _narrower(mask.left, values["sliding_window"] - 1)
            case "sliding_window_bidirectional_overlay":
                mask.left = _narrower(mask.left, values["sliding_window"])
                mask.right = _narrower(mask.right, values["sliding_window"])
            case "packed_sequence_mask_function" if mask.documents is None:
                mask.documents = values["packed_sequence_mask"].cpu()
                if (mask.documents.diff() < 0).any():
                    refuse("packed documents that interleave")
            case "remap_positions_for_packed_sequence" if positions is None:
                positions = values["position_ids"].cpu()
            case _:
                refuse(f"a mask made with {name}")
    # A window measured in position ids is the same window where they count each document's tokens.
    if positions is not None and (
        mask.documents is None or ((positions.diff() != 1) & (mask.documents.diff() == 0)).any()
    ):
        refuse("a mask over position ids that skip within a document")


def _conditions(function: Callable[..., Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """All that must hold for a query to see a key: each function's maker, and the values it closed over."""
    name = getattr(function, "__qualname__", repr(function)).partition(".")[0]
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        yield f"the model's own function {name}", {}
        return
    values = dict(inspect.getclosurevars(function).nonlocals)
    if name == "and_masks":
        for part in values["mask_functions"]:
            yield from _conditions(part)
        return
    yield name, values
    if name == "remap_positions_for_packed_sequence":
        yield from _conditions(values["mask_function"])


def _narrower(side: int | None, other: int) -> int:
    if other < 0:
        refuse("a sliding window of no tokens")
    return other if side is None else min(side, other)
