"""Selection as a running program meets it: cached, logged, and loud about slow fallbacks."""

from __future__ import annotations

import functools
import logging
import warnings

from attn.backends import BACKENDS
from attn.backends.base import Backend
from attn.errors import FallbackWarning
from attn.execution import shortcuts
from attn.selection import switches
from attn.selection.choice import Explanation, choose
from attn.spec.call import Call

logger = logging.getLogger("attn")
_said: set[object] = set()


def backend_for(call: Call, forced: str | None = None) -> Backend:
    """The backend that runs `call`, or BackendError with every refusal."""
    backend, choice = _cached_choice(call, forced, switches.snapshot())
    if not backend.status.usable:  # it failed at its first call, after it was chosen
        forget()
        return backend_for(call, forced)
    if logger.isEnabledFor(logging.INFO) and (
        _is_new((backend.name, choice.decided_by)) or logger.isEnabledFor(logging.DEBUG)
    ):
        logger.info("Selected backend = %s (%s)", backend.name, backend.status.version)
        logger.info("Decided by %s", choice.decided_by)
        logger.debug("Rejected: %s", choice.rejected)
    return backend


def explanation(call: Call, forced: str | None = None) -> Explanation:
    disabled = switches.Switches.parse(switches.snapshot(), BACKENDS).disabled
    return choose(call, BACKENDS, disabled, forced, exhaustive=True)


def forget() -> None:
    """Drop cached choices, and the memory of what was logged and warned of."""
    _cached_choice.cache_clear()
    shortcuts.forget()
    _said.clear()


@functools.lru_cache(maxsize=4096)
def _cached_choice(
    call: Call, forced: str | None, snapshot: switches.Snapshot
) -> tuple[Backend, Explanation]:
    disabled, log_level = switches.Switches.parse(snapshot, BACKENDS)
    if log_level is not None:
        logger.setLevel(log_level)
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())
    choice = choose(call, BACKENDS, disabled, forced)
    backend = choice.require(BACKENDS)
    if forced is None and call.gpu is not None:
        _warn_of_fallback(choice, call)
    return backend, choice


def _warn_of_fallback(choice: Explanation, call: Call) -> None:
    for name, reasons in choice.rejected.items():
        status = vars(BACKENDS[name]).get("status")
        broken = status is not None and status.version is not None and status.reason in reasons
        if broken:
            _warn_once(name, f"{name} cannot be used: {reasons[0]}")
    if choice.backend == "math":
        _warn_once(
            frozenset(reason for reasons in choice.rejected.values() for reason in reasons),
            f"no fused kernel serves this call on {call.device}, so it runs unfused and slowly: {choice}",
        )


def _warn_once(key: object, message: str) -> None:
    if key not in _said:
        warnings.warn(message, FallbackWarning, stacklevel=7)
        _said.add(key)  # only now: where a filter makes the warning an error, every call must raise it


def _is_new(key: object) -> bool:
    new = key not in _said
    _said.add(key)
    return new
