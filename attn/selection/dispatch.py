"""Selection as a running program meets it: one cached plan for a call, logged, and loud about fallbacks."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from attn.backends import BACKENDS
from attn.backends.base import Backend
from attn.errors import FallbackWarning, caller_level
from attn.selection import switches
from attn.selection.choice import Explanation, choose
from attn.spec.call import Call, Extent, describe
from attn.spec.operands import Metadata, Operands
from attn.spec.options import Options

logger = logging.getLogger("attn")
_said: set[object] = set()
_times_forgotten = 0


class Plan(NamedTuple):
    """All that is decided about a call before its values are looked at. Backward reuses forward's."""

    call: Call
    backend: Backend | None
    choice: Explanation
    fallbacks: tuple[tuple[object, str], ...]  # what to warn of, each under a key by which it is said once
    launches: dict[Hashable, Any]  # by the tensors' layout: see `attn.execution.layer`

    def is_usable(self) -> bool:
        """False once its backend has failed at a launch, after it was chosen."""
        return self.backend is None or self.backend.status.usable


def conditions() -> tuple[object, ...]:
    """A plan holds only while these stay the same."""
    return _times_forgotten, torch.are_deterministic_algorithms_enabled(), switches.snapshot()


def plan_for(
    operands: Operands,
    extent: Extent | None,
    options: Options,
    needs_lse: bool,
    forced: str | None,
    needs_grad: bool | None = None,
) -> Plan:
    """Without `extent`, the tensors are dense and hold no padding. Says nothing until `announce`."""
    plan = _cached_plan(
        operands.metadata(),
        tuple(operands.optional()),
        None if operands.attn_mask is None else operands.attn_mask.dtype,
        operands.needs_grad() if needs_grad is None else needs_grad,
        torch.are_deterministic_algorithms_enabled(),
        options,
        extent,
        needs_lse,
        forced,
        switches.snapshot(),
    )
    if plan.is_usable():
        return plan
    forget()
    return plan_for(operands, extent, options, needs_lse, forced, needs_grad)


def announce(plan: Plan) -> Backend:
    """The backend that is about to run, or BackendError with every refusal."""
    backend = plan.backend or plan.choice.require(BACKENDS)
    for key, message in plan.fallbacks:
        if key not in _said:
            warnings.warn(message, FallbackWarning, stacklevel=caller_level())
            _said.add(key)  # only now: where a filter makes the warning an error, every call must raise it
    if logger.isEnabledFor(logging.INFO):
        choice = plan.choice
        if (backend.name, choice.decided_by) not in _said or logger.isEnabledFor(logging.DEBUG):
            _said.add((backend.name, choice.decided_by))
            logger.info("Selected backend = %s (%s)", backend.name, backend.status.version)
            logger.info("Decided by %s", choice.decided_by)
            logger.debug("Rejected: %s", choice.rejected)
    return backend


def backend_for(call: Call, forced: str | None = None) -> Backend:
    """Choose and announce, for a caller that keeps the answer itself."""
    return announce(_plan(call, forced, switches.snapshot()))


def explanation(call: Call, forced: str | None = None) -> Explanation:
    disabled = switches.Switches.parse(switches.snapshot(), BACKENDS).disabled
    return choose(call, BACKENDS, disabled, forced, exhaustive=True)


def forget() -> None:
    """Drop the plans, and the memory of what was logged and warned of."""
    global _times_forgotten
    _times_forgotten += 1
    _cached_plan.cache_clear()
    _said.clear()


@functools.lru_cache(maxsize=4096)
def _cached_plan(
    metadata: tuple[Metadata, Metadata, Metadata],
    optional: tuple[str, ...],
    mask_dtype: torch.dtype | None,
    needs_grad: bool,
    always_deterministic: bool,
    options: Options,
    extent: Extent | None,
    needs_lse: bool,
    forced: str | None,
    snapshot: switches.Snapshot,
) -> Plan:
    paged = "block_table" in optional
    call = describe(metadata, options, needs_grad, always_deterministic, paged)
    if paged and "used_kv" not in optional:  # its keys are gathered before the kernel
        optional, paged = tuple(name for name in optional if name != "block_table"), False
    call = call._replace(
        needs_lse=needs_grad or needs_lse or "sinks" in optional,
        optional=optional,
        mask_dtype=mask_dtype,
        page_size=metadata[1][0][1] if paged else 0,
    )
    return _plan(call.fit(extent or call.extent, call.left, call.right), forced, snapshot)


def _plan(call: Call, forced: str | None, snapshot: switches.Snapshot) -> Plan:
    disabled, log_level = switches.Switches.parse(snapshot, BACKENDS)
    if log_level is not None:
        logger.setLevel(log_level)
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())
    choice = choose(call, BACKENDS, disabled, forced)
    fallbacks = _fallbacks(choice, call) if forced is None and call.gpu is not None else []
    return Plan(
        call, None if choice.backend is None else BACKENDS[choice.backend], choice, tuple(fallbacks), {}
    )


def _fallbacks(choice: Explanation, call: Call) -> list[tuple[object, str]]:
    found: list[tuple[object, str]] = []
    for name, reasons in choice.rejected.items():
        status = vars(BACKENDS[name]).get("status")
        if status is not None and status.version is not None and status.reason in reasons:
            found.append((name, f"{name} cannot be used: {reasons[0]}"))
    if choice.backend == "math":
        # Triton declines most calls for their lengths, which is no further cause to warn.
        key = frozenset(x for name, reasons in choice.rejected.items() if name != "triton" for x in reasons)
        slow = f"no fused kernel serves this call on {call.device}, so it runs unfused and slowly: {choice}"
        found.append((key, slow))
    return found
