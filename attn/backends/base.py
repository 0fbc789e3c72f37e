"""The contract that every backend keeps."""

from __future__ import annotations

import functools
import importlib.metadata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from attn.masking import masked
from attn.spec.call import Call, Offsets
from attn.spec.operands import Operands

# out, lse, and what backward needs to repeat the dropout: None, or an int64 seed and an offset
# below 2**56, as one tensor on the device.
Forward: TypeAlias = tuple[Tensor, Tensor, Tensor | None]
Gradients: TypeAlias = tuple[Tensor, Tensor, Tensor]
Launch: TypeAlias = Callable[[Tensor, Tensor, Tensor, Offsets | None], Forward]
# It gives None for tensors that do not start where the kernel needs them to.
Bound: TypeAlias = Callable[[Operands, Offsets | None], Forward | None]
NOT_IN_BUILD = "not in this build"
NO_LSE = torch.empty(0, device="cpu")
# Features are the fields of `Options` and the optional tensors of `Operands`, by name.
BASIC_FEATURES = frozenset({"left", "right", "scale", "deterministic"})
_SERVED_ABOVE = frozenset({"lse_grad", "sinks"})  # for every backend, by `attn.execution`
_LACKING = {
    "dropout_p": "has no dropout",
    "softcap": "has no softcap",
    "mask_grad": "has no gradient for attn_mask",
}


@dataclass(frozen=True)
class Status:
    """Whether a backend can be used in this process. `version` is None when it is not installed."""

    usable: bool
    version: str | None
    reason: str | None = None
    cause: BaseException | None = field(default=None, compare=False, repr=False)


class Capacity(NamedTuple):
    """The most that one launch takes. A larger call is split above the backend.

    The defaults are CUDA's limit on a grid's second and third axes, and the range of a 32-bit index.
    """

    sequences: int = 65535
    heads: int = 65535
    elements: int = 2**31 - 1  # of a tensor, or of a buffer that the kernel keeps in its shape
    span: int | None = None  # from a tensor's first element to its last; a wider one is copied

    def holds(self, call: Call, sequences: int, tokens: tuple[int, int], heads: tuple[int, int]) -> bool:
        """`tokens` and `heads` are those of the queries, and of the keys."""
        if call.needs_grad:  # backward sums in whole tiles of each sequence, for every query head
            rows = (max(tokens) + _TILE_ROWS * sequences) * heads[0]
        else:
            rows = max(tokens[0] * heads[0], tokens[1] * heads[1])
        width = -(-max(call.dim_qk, call.dim_v) // _TILE_WIDTH) * _TILE_WIDTH
        return sequences <= self.sequences and heads[0] <= self.heads and rows * width <= self.elements


_TILE_ROWS, _TILE_WIDTH = 128, 64
_GPU_CAPACITY = Capacity()


class Unusable(Exception):
    """Raised by `Backend.load` with a reason that needs no further wording."""


class Backend(ABC):
    """One kernel library behind one convention.

    Tensors are (batch, length, heads, dim), or (tokens, heads, dim) with `offsets`, and hold no padding
    but a cache's unused keys, which come with `used_kv` and may be NaN.
    No tensor is empty, though single sequences may be. The LSE is (batch, heads, length) or (heads, tokens)
    in `call.lse_dtype`; a query that sees no key has zeros for output and gradient, and an LSE of -inf.
    `backward` may be given the output and LSE of a larger attention of which this call is one block.
    With `mask_grad`, it is also given `dmask`, in the mask's shape, and adds the mask's gradient to that.
    """

    name: ClassVar[str]
    # Whatever is not listed is refused. An optional tensor that is listed arrives as a keyword argument.
    features: ClassVar[frozenset[str]] = BASIC_FEATURES
    # On a GPU, inputs arrive with a dense last axis, and with pointers and strides on 16-byte boundaries.
    needs_aligned: ClassVar[bool] = True

    @abstractmethod
    def installed_version(self) -> str | None:
        """From metadata alone: this imports nothing."""

    def load(self, version: str) -> None:  # noqa: B027
        """Check the stack, import the library and bind to it. Any exception makes the backend unusable."""

    @abstractmethod
    def limits(self, call: Call) -> Iterator[str]:
        """Why no installation of this library could serve `call`, listed features apart. Needs no GPU."""

    def installed_limits(self, call: Call) -> Iterator[str]:
        """Why the version or build that is loaded cannot serve a `call` that is within `limits`."""
        return iter(())

    def capacity(self, call: Call) -> Capacity | None:
        """None if it takes any size."""
        return None if call.gpu is None else _GPU_CAPACITY

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, offsets: Offsets | None) -> Forward: ...

    @abstractmethod
    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        saved: Forward,
        call: Call,
        offsets: Offsets | None,
    ) -> Gradients: ...

    def prefers_live_offsets(self, call: Call) -> bool:
        """Whether offsets that stay on the device suit it better than a read of them in each call."""
        return False

    def takes_dlse(self, call: Call) -> bool:
        """Whether `backward` takes the LSE's gradient as `dlse=`. If not, that costs a second backward."""
        return False

    def checks_cache(self, call: Call) -> bool:
        """Whether `forward` asserts on the GPU that `used_kv` and `block_table` are in range."""
        return False

    def bound(self, call: Call) -> Launch:
        """`forward` for one call with no optional tensor, and whatever can be worked out ahead."""
        return lambda q, k, v, offsets: self.forward(q, k, v, call, offsets)

    def bound_to_layout(self, operands: Operands, call: Call) -> Bound | None:
        """`forward` for any tensors with these sizes and strides, or None if those do not suit it."""
        names = [name for name in operands.optional() if name != "sinks"]
        if not names:
            launch = self.bound(call)
            return lambda x, offsets: launch(x.q, x.k, x.v, offsets)

        def run(x: Operands, offsets: Offsets | None) -> Forward:
            return self.forward(x.q, x.k, x.v, call, offsets, **{name: getattr(x, name) for name in names})

        return run

    def describe_stack(self, version: str) -> str:
        """The versions that someone repairing a broken installation needs."""
        return f"{self.name} {version} with torch {torch.__version__}"

    @functools.cached_property
    def status(self) -> Status:
        version = None
        try:
            version = self.installed_version()
            if version is None:
                return Status(False, None, "not installed")
            self.load(version)
        except Unusable as error:
            return Status(False, version, str(error), error.__cause__)
        except (Exception, SystemExit) as error:  # a half-matched stack fails in any way at all
            stack = self.name if version is None else self.describe_stack(version)
            return Status(False, version, f"{stack} is installed but broken: {describe_error(error)}", error)
        return Status(True, version)

    def general_refusals(self, call: Call) -> list[str]:
        """Those that hold for every installation: the features that it does not list, and its limits."""
        unlisted = (name for name in call.features if name not in self.features | _SERVED_ABOVE)
        reasons = [*self.limits(call), *(_LACKING.get(name, f"takes no {name}") for name in unlisted)]
        capacity, extent = self.capacity(call), call.extent
        if capacity and extent.known and not capacity.holds(call, 1, (extent.max_q, extent.max_kv), (1, 1)):
            reasons.append(f"cannot index one head of {max(extent.max_q, extent.max_kv)} tokens")
        return reasons

    def refusals(self, call: Call) -> list[str]:
        """Why this backend will not run `call`. The library is imported only if it might."""
        if reasons := self.general_refusals(call):
            return reasons
        if self.status.reason is not None:
            return [self.status.reason]
        return list(self.installed_limits(call))


def describe_error(error: BaseException) -> str:
    return masked(f"{type(error).__name__}: {error}")


def distribution_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def tensor_core_limits(call: Call) -> Iterator[str]:
    """The limits that all the fused 16-bit GPU kernels share."""
    if call.gpu is None:
        yield f"needs a CUDA device, got {call.device.type}"
    elif call.gpu.sm < 80:
        yield f"needs SM80 or later, got SM{call.gpu.sm}"
    if call.dtype not in (torch.float16, torch.bfloat16):
        yield f"needs float16 or bfloat16, got {call.dtype}"
    if call.dim_qk % 8 or call.dim_v % 8:
        yield f"needs head dimensions that are multiples of 8, got {call.dim_qk} and {call.dim_v}"
    if call.scale <= 0:  # they take each row's maximum before scaling
        yield f"needs a positive softmax_scale, got {call.scale}"
