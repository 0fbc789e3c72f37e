"""Call FlashAttention's private functions by keyword, under whichever names the installed release uses."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor

from attn import torch_private
from attn.backends.base import NO_LSE, Unusable
from attn.errors import BackendError
from attn.spec.call import Call, Offsets

PACKED_PARAMETERS = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")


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
