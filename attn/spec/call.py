"""The immutable description of one attention call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from attn.spec.operands import Metadata, check_agreement
from attn.spec.options import Options

_LONGEST = 2**30  # kernels add a window to a position in 32 bits


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]

    @property
    def sm(self) -> int:
        return 10 * self.capability[0] + self.capability[1]


@functools.cache
def gpu_of(device: torch.device) -> Gpu | None:
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.name, (properties.major, properties.minor))


class Extent(NamedTuple):
    """What selection and the kernels need to know of a batch's lengths."""

    packed: bool
    batch: int
    max_q: int
    max_kv: int
    surplus_q: int  # the most by which one sequence's queries outnumber its keys
    has_empty: bool  # some sequence may have no queries or no keys
    known: bool  # the lengths were read on the host
    square: bool = False  # every sequence is known to have as many queries as keys
    bounded: bool = False  # not known, but max_q and max_kv are the caller's own bounds

    @property
    def is_empty(self) -> bool:
        return not (self.batch and self.max_q and self.max_kv)

    @staticmethod
    def dense(batch: int, length_q: int, length_kv: int) -> Extent:
        surplus = length_q - length_kv
        return Extent(
            False, batch, length_q, length_kv, surplus, 0 in (length_q, length_kv), True, not surplus
        )

    @staticmethod
    def of_lengths(lengths_q: Sequence[int], lengths_kv: Sequence[int]) -> Extent:
        surplus = max((q - kv for q, kv in zip(lengths_q, lengths_kv, strict=True)), default=0)
        has_empty = 0 in lengths_q or 0 in lengths_kv
        longest_q, longest_kv = max(lengths_q, default=0), max(lengths_kv, default=0)
        square = list(lengths_q) == list(lengths_kv)
        return Extent(True, len(lengths_q), longest_q, longest_kv, surplus, has_empty, True, square)

    @staticmethod
    def unread(batch: int, max_q: int, max_kv: int) -> Extent:
        """Packed lengths that stay on the device, so anything within the bounds is possible."""
        return Extent(True, batch, max_q, max_kv, max_q, True, False)

    @staticmethod
    def within(batch: int, max_q: int, max_kv: int, square: bool) -> Extent:
        """Packed lengths that stay on the device, under bounds that the caller gave."""
        return Extent(True, batch, max_q, max_kv, 0 if square else max_q, True, False, square, True)

    @staticmethod
    def of_cache(batch: int, length_q: int, max_kv: int, packed: bool = False) -> Extent:
        """Rows of a cache that each use up to `max_kv` keys. Only a paged one takes packed queries."""
        return Extent(packed, batch, length_q, max_kv, length_q, True, False)


class Offsets(NamedTuple):
    """Where tightly packed sequences begin: int32 prefix sums on the device, and on the host if read."""

    cu_q: Tensor
    cu_kv: Tensor
    host_q: tuple[int, ...] | None
    host_kv: tuple[int, ...] | None
    extent: Extent

    @staticmethod
    def from_host(cu_q: Sequence[int], cu_kv: Sequence[int], device: torch.device) -> Offsets:
        lengths_q, lengths_kv = ([stop - start for start, stop in pairwise(cu)] for cu in (cu_q, cu_kv))
        on_device = (torch.tensor(cu, dtype=torch.int32, device=device) for cu in (cu_q, cu_kv))
        return Offsets(
            next(on_device),
            next(on_device),
            tuple(cu_q),
            tuple(cu_kv),
            Extent.of_lengths(lengths_q, lengths_kv),
        )


class Call(NamedTuple):
    """Everything about a call but its tensors' contents. Hashable, so choices can be cached by it.

    Query i of a sequence sees keys from i + shift - left to i + shift + right, where shift is the
    number of keys minus the number of queries. None leaves a side open; causal means right == 0.
    Every field of `Options` is here under its name.
    """

    device: torch.device
    gpu: Gpu | None
    dtype: torch.dtype
    extent: Extent
    heads_q: int
    heads_kv: int
    dim_qk: int
    dim_v: int
    scale: float
    left: int | None = None
    right: int | None = None
    dropout_p: float = 0.0
    softcap: float = 0.0
    num_splits: int | None = None
    deterministic: bool = False
    needs_grad: bool = False
    needs_lse: bool = True  # if not, a backend may skip it and return NO_LSE
    optional: tuple[str, ...] = ()  # the optional tensors of `Operands` that come with it
    lse_grad: bool = False
    mask_grad: bool = False
    mask_dtype: torch.dtype | None = None
    page_size: int = 0  # of a cache that is read through `block_table`
    sm_margin: int = 0  # multiprocessors to leave free for transfers, where a backend can

    @property
    def features(self) -> list[str]:
        """What it asks for beyond plain attention: the options that are set, and the optional tensors."""
        defaults = Options._field_defaults
        return [*(name for name in defaults if getattr(self, name) != defaults[name]), *self.optional]

    def fit(self, extent: Extent, left: int | None, right: int | None) -> Call:
        """This call over other lengths and another window, less any side of it that hides nothing."""
        # The mask decides a kernel's tiles, so with one split it must not depend on the rest of the batch.
        max_q, max_kv = (_LONGEST, _LONGEST) if self.num_splits == 1 else (extent.max_q, extent.max_kv)
        return self._replace(
            extent=extent,
            left=None if left is None or left >= max_kv - 1 else left,
            right=None if right is None or right >= max_q - 1 else right,
        )

    @property
    def causal(self) -> bool:
        return self.left is None and self.right == 0

    @property
    def windowed(self) -> bool:
        """Masked, and not simply causal."""
        return self.left is not None or bool(self.right)

    @property
    def has_blind_rows(self) -> bool:
        """Some query may see no key."""
        if self.extent.square:
            return False
        return self.extent.has_empty or (self.right is not None and self.extent.surplus_q > self.right)

    @property
    def lse_dtype(self) -> torch.dtype:
        """Backward recomputes probabilities from the LSE, so float64 calls keep it in float64."""
        return torch.promote_types(self.dtype, torch.float32)


def describe(
    metadata: tuple[Metadata, Metadata, Metadata],
    options: Options,
    needs_grad: bool,
    always_deterministic: bool,
    paged: bool = False,
) -> Call:
    """The call as if it were dense, with its window not yet fitted to its lengths."""
    check_agreement(metadata, paged)
    (q, dtype, device), (k, *_), (v, *_) = metadata
    options = options._replace(
        scale=q[-1] ** -0.5 if options.scale is None else options.scale,
        deterministic=options.deterministic or always_deterministic,
    )
    extent = Extent.dense(q[0] if len(q) == 4 else 1, q[-3], k[-3])
    sizes = (q[-2], k[-2], q[-1], v[-1])
    return Call(device, gpu_of(device), dtype, extent, *sizes, needs_grad=needs_grad, **options._asdict())


def lse_shape(q: Tensor) -> tuple[int, ...]:
    """(batch, heads, length) for a dense q, (heads, tokens) for a packed one."""
    return (*q.shape[:-3], q.shape[-2], q.shape[-3])
