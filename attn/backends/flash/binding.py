"""Call FlashAttention's private functions by keyword, under whichever names the installed release uses."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attn import torch_private
from attn.backends import toolchain
from attn.backends.base import NO_LSE, Backend, Status, Unusable, describe_error
from attn.errors import BackendError
from attn.spec.call import Call, Offsets

PACKED_PARAMETERS = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
# How CUDA says that an extension was built for another GPU, or by a toolkit newer than the driver.
_WRONG_BUILD = ("no kernel image", "invalid device function", "unsupported toolchain")


class Entry:
    """One function of a kernel library, inspected once.

    `passes` are the parameters that the adapter gives, besides the mask. `unused` holds values for
    parameters that some releases require and we have no use for.
    """

    def __init__(
        self, module: ModuleType, name: str, passes: Iterable[str], unused: Mapping[str, Any] | None = None
    ) -> None:
        self.name = f"{module.__name__}.{name}"
        function = getattr(module, name, None)
        if function is None:
            raise Unusable(f"unsupported release: it has no {self.name}")
        # Go beneath the library's custom op: attn has its own, and each costs tens of microseconds.
        function = torch_private.beneath_custom_op(function)
        self.parameters = inspect.signature(function).parameters
        self._causal = "is_causal" if "is_causal" in self.parameters else "causal"
        self._window_is_pair = "window_size" in self.parameters
        passed = {*passes, *self.mask(False, -1, -1)}
        if missing := passed - self.parameters.keys():
            raise Unusable(f"unsupported release: {self.name} takes no {', '.join(sorted(missing))}")
        required = {key for key, parameter in self.parameters.items() if parameter.default is parameter.empty}
        filled = {key: value for key, value in (unused or {}).items() if key in required}
        if unknown := required - passed - filled.keys():
            raise Unusable(f"unsupported release: {self.name} requires {', '.join(sorted(unknown))}")
        self.run = functools.partial(function, **filled) if filled else function

    def mask(self, causal: bool, left: int | None, right: int | None) -> dict[str, Any]:
        if self._window_is_pair:
            return {self._causal: causal, "window_size": (left, right)}
        return {self._causal: causal, "window_size_left": left, "window_size_right": right}

    def items(self, result: Any, call: Call) -> tuple[Tensor, ...]:
        """A forward's results. Indexing a bare tensor would silently cut it along its first axis."""
        if not isinstance(result, Tensor):
            return tuple(result)
        if call.needs_lse:
            raise BackendError(f"{self.name} returned a bare tensor, without the LSE that this call needs")
        return result, NO_LSE


def launch(backend: Backend, entry: Entry, arguments: dict[str, Any]) -> Any:
    """An extension that imports may still hold nothing for this GPU. Later calls then pass it over."""
    try:
        return entry.run(**arguments)
    except RuntimeError as error:
        if not any(words in str(error) for words in _WRONG_BUILD):
            raise
        version = backend.status.version or ""
        reason = (
            f"{backend.describe_stack(version)} was not built for this GPU and driver, so rebuild it: "
            f"{describe_error(error).splitlines()[0]}"
        )
        backend.status = Status(False, version, reason, error)
        raise BackendError(f"{backend.name}: {reason}") from error


def signed_window(call: Call) -> tuple[int, int]:
    """The window with -1 for an open side, as FA2 and FA3 take it."""
    return -1 if call.left is None else call.left, -1 if call.right is None else call.right


def packed_arguments(offsets: Offsets | None) -> dict[str, Any]:
    if offsets is None:
        return {}
    return {
        "cu_seqlens_q": offsets.cu_q,
        "cu_seqlens_k": offsets.cu_kv,
        "max_seqlen_q": offsets.extent.max_q,
        "max_seqlen_k": offsets.extent.max_kv,
    }


def declare_lengths(arguments: dict[str, Any], least_q: int, least_kv: int = 0) -> None:
    """Have a forward believe in sequences at least this long, since it picks its tiles by the longest.

    Only packed input comes with declared lengths, so a dense side that is shorter is packed.
    """
    for side, names, least in (("k", "kv", least_kv), ("q", "q", least_q)):
        x, bound = arguments[side], f"max_seqlen_{side}"
        if x.dim() == 3:
            arguments[bound] = max(arguments[bound], least)
        elif x.shape[1] < least or (side == "q" and arguments["k"].dim() == 3):
            rows = torch.arange(len(x) + 1, dtype=torch.int32, device=x.device)
            arguments.update({name: arguments[name].flatten(0, 1) for name in names})
            arguments.update({f"cu_seqlens_{side}": rows * x.shape[1], bound: max(x.shape[1], least)})


def with_nan_queries_(out: Tensor, arguments: dict[str, Any]) -> Tensor:
    """FA3 and FA4 leave out a split of the keys whose scores are NaN, so a NaN query would get zeros."""
    if arguments.get("num_splits", 1) == 1:
        return out
    if guards := toolchain.guards_for(out):
        guards.mark_nan_queries_(out, arguments["q"])
        return out
    return out.add_(arguments["q"].sum(-1, keepdim=True, dtype=torch.float32), alpha=0)


def shaped_like(q: Tensor, out: Tensor, lse: Tensor, call: Call) -> tuple[Tensor, Tensor]:
    """A forward's results in the caller's layout, after `declare_lengths`."""
    if out.dim() == q.dim():
        return out, lse
    rows = q.shape[:2]
    return out.unflatten(0, rows), lse.unflatten(1, rows).transpose(0, 1) if call.needs_lse else NO_LSE
