"""The contract that every backend keeps."""

from __future__ import annotations

import functools
import importlib.metadata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

import torch
from torch import Tensor

from attn.spec.call import Call, Offsets

# out, lse, and what backward needs to repeat the dropout: two int64 values on the device, or None.
Forward: TypeAlias = tuple[Tensor, Tensor, Tensor | None]
Gradients: TypeAlias = tuple[Tensor, Tensor, Tensor]
Launch: TypeAlias = Callable[[Tensor, Tensor, Tensor, Offsets | None], Forward]
NOT_IN_BUILD = "not in this build"
NO_LSE = torch.empty(0, device="cpu")
# Features are the fields of `Options` and the optional tensors of `Operands`, by name.
BASIC_FEATURES = frozenset({"left", "right", "scale", "deterministic"})
_LACKING = {"dropout_p": "has no dropout", "softcap": "has no softcap"}


@dataclass(frozen=True)
class Status:
    """Whether a backend can be used in this process. `version` is None when it is not installed."""

    usable: bool
    version: str | None
    reason: str | None = None
    cause: BaseException | None = field(default=None, compare=False, repr=False)


class Unusable(Exception):
    """Raised by `Backend.load` with a reason that needs no further wording."""


class Backend(ABC):
    """One kernel library behind one convention.

    Tensors are (batch, length, heads, dim), or (tokens, heads, dim) with `offsets`, and hold no padding.
    No tensor is empty, though single sequences may be. The LSE is (batch, heads, length) or (heads, tokens)
    in `call.lse_dtype`; a query that sees no key has zeros for output and gradient, and an LSE of -inf.
    `backward` may be given the output and LSE of a larger attention of which this call is one block.
    """

    name: ClassVar[str]
    # Whatever is not listed is refused. An optional tensor that is listed arrives as a keyword argument.
    # The default is all that attn 0.1.0 had, which a backend written for it declines in `limits`.
    features: ClassVar[frozenset[str]] = BASIC_FEATURES | {"dropout_p", "softcap", "num_splits"}
    # On a GPU, inputs arrive with a dense last axis, and with pointers and strides on 16-byte boundaries.
    needs_aligned: ClassVar[bool] = True
    reads_gradient_like_output: ClassVar[bool] = False  # not consulted: `backward` gets any strides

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

    def bound(self, call: Call) -> Launch:
        """`forward` for one call, as a function of its tensors."""
        return lambda q, k, v, offsets: self.forward(q, k, v, call, offsets)

    def differentiates_itself(self, call: Call) -> bool:
        """Not consulted: gradients always come from `backward`."""
        return False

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
        unlisted = (name for name in call.features if name not in self.features)
        return [*self.limits(call), *(_LACKING.get(name, f"takes no {name}") for name in unlisted)]

    def refusals(self, call: Call) -> list[str]:
        """Why this backend will not run `call`. The library is imported only if it might."""
        if reasons := self.general_refusals(call):
            return reasons
        if self.status.reason is not None:
            return [self.status.reason]
        return list(self.installed_limits(call))


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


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
