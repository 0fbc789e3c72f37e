"""What a model gets for a mask: a description, which becomes a matrix only where one is needed."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attn import torch_private
from attn.backends import BACKENDS, TRITON
from attn.integrations.transformers.patterns import Pattern, read_pattern
from attn.integrations.transformers.settings import SETTINGS, refuse
from attn.selection import switches
from attn.spec.call import Call, Extent, gpu_of
from attn.spec.lengths import may_read

_UNARY = ("neg", "invert")
_BINARY = ("add", "sub", "mul", "truediv", "and", "or")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem")


class Mask:
    """Query i stands at key i + shift. To a model that computes with it, it is the matrix of `eager`."""

    ndim = 4

    def __init__(
        self,
        sizes: tuple[int, int, int],  # batch, queries, keys
        pattern: Pattern | None,  # None if it is not understood
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.sizes, self.pattern, self.device, self.dtype = sizes, pattern, device, dtype
        self.shift: int | Tensor = 0
        self.real: Tensor | None = None  # (batch, keys); None without padding. One query sees just these.
        self.host_real: Tensor | None = None
        self.used: Tensor | None = None  # (batch,), if each row's real keys are the first of a static cache
        self.evaluate: Callable[[], Tensor] | None = None
        self.additive: Tensor | None = None  # once the model has asked for it, and may have changed it
        self.outside_graph = False
        self.plans: dict[torch.device, Any] = {}  # worked out at the first layer, and shared by the rest
        self.rows: dict[torch.device, Tensor] = {}  # likewise: `real` as the `attn_mask` of one query

    @property
    def hides_nothing(self) -> bool:
        pattern = self.pattern
        return pattern is not None and self.real is None and all(part is None for part in pattern)

    def visible(self) -> Tensor | None:
        """Broadcasts to (batch, 1, queries, keys). True where a query sees a key, and None if all do."""
        if self.sizes[1] == 1 or self.evaluate is None:
            return None if self.real is None else self.real[:, None, None]
        return self.evaluate()

    def matrix(self) -> Tensor:
        if self.additive is None:
            if SETTINGS.cp is not None:
                refuse(
                    "context parallelism in a model that computes with its own mask", "Register without cp"
                )
            visible, additive = self.visible(), torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            if visible is not None:
                additive = additive.masked_fill(~visible, torch.finfo(self.dtype).min)
            self.additive = additive
        return self.additive

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.sizes[0], 1, self.sizes[1], self.sizes[2]))

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> Mask:
        return self

    def to(self, *arguments: Any, **keywords: Any) -> Mask | Tensor:
        """Hooks move a layer's inputs to its device, which attention does for itself."""
        if all(isinstance(x, (torch.device, str, int)) for x in (*arguments, *keywords.values())):
            return self
        converted: Tensor = self.matrix().to(*arguments, **keywords)
        return converted

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, arguments: Any = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        return function(*_matrices(arguments), **{k: _matrices(x) for k, x in (keywords or {}).items()})

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_") or not hasattr(Tensor, name):
                raise AttributeError(name)
            return getattr(self.matrix(), name)


def _matrices(x: Any) -> Any:
    if isinstance(x, Mask):
        return x.matrix()
    return type(x)(_matrices(part) for part in x) if type(x) in (list, tuple) else x


def _on_matrices(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return function(*_matrices(operands[::-1] if reflected else operands))

    return method


for _name in (*_UNARY, *_BINARY, *_OTHERS):
    setattr(Mask, f"__{_name}__", _on_matrices(getattr(operator, f"__{_name}__")))
    if _name in _BINARY:
        setattr(Mask, f"__r{_name}__", _on_matrices(getattr(operator, f"__{_name}__"), reflected=True))


def describe_mask(*, attention_mask: Tensor | Mask | None = None, **request: Any) -> Mask | Tensor:
    """The mask function that Transformers calls, once for each kind of layer in a forward pass."""
    if isinstance(attention_mask, Mask):  # generate() makes it ahead of the model when the cache is static
        return attention_mask
    if any("compressed" in kind for kind in getattr(request.get("config"), "layer_types", None) or ()):
        return _describe(attention_mask, request).matrix()  # such a layer extends its mask only if a tensor
    # Fused kernels need the lengths of a whole batch on the host. Steps over a cache are worth one graph.
    is_whole = request["q_length"] == request["kv_length"] != 1 or SETTINGS.cp is not None
    if torch.compiler.is_compiling() and is_whole and torch_private.may_break_graph():
        return _describe_outside_graph(attention_mask, request)  # type: ignore[no-any-return]
    return _describe(attention_mask, request)


@torch.compiler.disable
def _describe_outside_graph(padding: Tensor | None, request: dict[str, Any]) -> Mask:
    mask = _describe(padding, request)
    mask.outside_graph = True
    return mask


def _describe(padding: Tensor | None, request: dict[str, Any]) -> Mask:
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        refuse("a mask under torch.jit.trace, which would keep this batch's padding", "Use torch.export")
    batch, queries, keys = sizes = request["batch_size"], request["q_length"], request["kv_length"]
    if padding is not None and (padding.ndim != 2 or padding.shape[0] not in (1, batch)):
        refuse(f"an attention_mask of shape {tuple(padding.shape)} for a batch of {batch}")
    device = torch.device(request.get("device", "cpu" if padding is None else padding.device))
    pattern = read_pattern(request["mask_function"])
    first_query, first_key = request.get("q_offset", 0), request.get("kv_offset", 0)
    if pattern is not None and pattern.chunks is not None:  # counted from the first key that is kept
        pattern = pattern._replace(chunks=(pattern.chunks[0], pattern.chunks[1] - first_key))
    mask = Mask(sizes, pattern, device, request.get("dtype", torch.float32))
    mask.shift = first_query - first_key  # also a copy: a static cache counts up in place
    if padding is not None:
        padding = padding.bool() if padding.shape[0] == batch else padding.bool().expand(batch, -1)
        mask.real = padding[:, first_key:] if first_key else padding
        if mask.real.shape[1] != keys:  # cut, or with the empty end of a static cache
            mask.real = torch.nn.functional.pad(mask.real, (0, keys - mask.real.shape[1]))
    request = request | {"attention_mask": padding}
    evaluate = functools.partial(_evaluate, request, mask.shift)

    is_step = queries == 1 and SETTINGS.cp is None
    by_row = is_step and not _sees_all_keys(mask)
    if by_row:
        mask.real = _in_window(mask) if pattern is not None and pattern.is_window() else evaluate()[:, 0, 0]
    if is_step:  # nothing that a compiled step reads may change between steps
        mask.pattern, mask.shift = Pattern(), 0
    elif not mask.hides_nothing:
        mask.evaluate = evaluate
    if mask.real is not None and may_read(device):
        if is_step and _kernel_takes_masks(device, mask.dtype):
            return mask
        host = mask.host_real = mask.real.cpu()
        if not by_row and host.all():
            mask.real = mask.host_real = None
        elif by_row and not (host[:, 1:] > host[:, :-1]).any():
            mask.used = mask.real.sum(1, dtype=torch.int32)
    elif mask.real is not None and by_row and padding is None and _is_causal_alone(pattern):
        mask.used = mask.real.sum(1, dtype=torch.int32)
    return mask


def _kernel_takes_masks(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the decoding kernel may serve a model, as far as is known before its first layer."""
    disabled = switches.Switches.parse(switches.snapshot(), BACKENDS).disabled
    call = Call(device, gpu_of(device), dtype, Extent.dense(1, 1, 2), 1, 1, 64, 64, 1.0)
    return not (torch.is_grad_enabled() or TRITON.name in disabled or TRITON.refusals(call))


def _evaluate(request: dict[str, Any], shift: int | Tensor) -> Tensor:
    from transformers.masking_utils import sdpa_mask

    never_skip = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return sdpa_mask(**request | never_skip | {"q_offset": shift + request.get("kv_offset", 0)})  # type: ignore[no-any-return]


def _in_window(mask: Mask) -> Tensor:
    """The real keys that one query sees. Transformers' own function takes twice the launches."""
    (batch, _, keys), pattern, seen = mask.sizes, mask.pattern, mask.real
    assert pattern is not None
    places = torch.arange(keys, device=mask.device)
    if pattern.right is not None:
        before = places <= (mask.shift + pattern.right if pattern.right else mask.shift)
        seen = before if seen is None else seen & before
    if pattern.left is not None:
        after = places >= mask.shift - pattern.left
        seen = after if seen is None else seen & after
    assert seen is not None
    return seen.expand(batch, -1)


def _is_causal_alone(pattern: Pattern | None) -> bool:
    return pattern is not None and pattern.left is None and pattern.right == 0 and pattern.is_window()


def _sees_all_keys(mask: Mask) -> bool:
    """For one query, and padding apart."""
    pattern, keys = mask.pattern, mask.sizes[2]
    if pattern is None or not pattern.is_window():
        return False
    if pattern.left is None and pattern.right is None:
        return True
    is_last = not isinstance(mask.shift, Tensor) and mask.shift == keys - 1
    return is_last and (pattern.left is None or pattern.left >= keys - 1)
