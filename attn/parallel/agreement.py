"""One backend for every block on every rank."""

from __future__ import annotations

import json
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from attn.backends import BACKENDS
from attn.backends.base import Backend
from attn.errors import BackendError
from attn.execution import unread
from attn.parallel.peers import Peers
from attn.parallel.sharding import gather
from attn.selection import dispatch, switches
from attn.selection.choice import Explanation, choose
from attn.spec.call import Call

_TEXT = 600  # characters of a rank's reasons that the others are told
_MESSAGE_BYTES = 8 * 1024
_KINDS = 1024
_UNLIKE = "the ranks were given different calls"


class Need:
    """What a backend must serve. Apart from the device, it is the same on all ranks."""

    def __init__(self, whole: Call, calls: Sequence[Call], digest: int, forced: str | None) -> None:
        self.whole, self.forced = whole, forced  # the call as one process would see it
        self.calls = calls  # the kinds of block that any rank may run, the largest first
        extent = whole.extent
        self.digest = hash((digest, extent.batch))  # of the sequences' lengths
        # Calls of one kind share an agreement, so that new lengths seldom cost another.
        self.kind = whole._replace(extent=None), extent.packed, extent.max_q.bit_length(), forced  # type: ignore[arg-type]
        self.served_by: Backend | None = None  # the last backend that was found to take all of `calls`


class Agreements:
    """The ranks compare their choices when they first meet a kind of call, and then keep to the result."""

    def __init__(self, lines: Sequence[Peers], strategy: str) -> None:
        self._lines, self._strategy = lines, strategy
        self._agreed: dict[Hashable, tuple[Backend, switches.Snapshot]] = {}
        self._compared: int | None = None  # the lengths that all ranks were last found to have

    def backend_for(self, need: Need) -> Backend:
        standing = self._standing(need)
        if standing is not None and need.digest != self._compared:
            self._compare(need.digest, need.whole.device)
        elif standing is None:
            if len(self._agreed) >= _KINDS:
                self._agreed.clear()
            standing = self._agreed[need.kind] = self._agree(need), switches.snapshot()
        self._compared = need.digest
        backend, snapshot = standing
        need.served_by = backend
        # Asking again would hang if the switches had changed on some of the ranks only.
        if not need.forced and snapshot != switches.snapshot() and (setting := _disabled().get(backend.name)):
            message = f"the ranks agreed on {backend.name} before {setting}; make a new ContextParallel"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        return backend

    def explain(self, need: Need) -> Explanation:
        choice = _choose(need.calls, need.forced, exhaustive=True)
        standing = self._standing(need)
        if standing is None or standing[0].name == choice.backend:
            return choice
        return replace(choice, backend=standing[0].name, decided_by="the ranks' earlier agreement")

    def _standing(self, need: Need) -> tuple[Backend, switches.Snapshot] | None:
        standing = self._agreed.get(need.kind)
        if standing is None or standing[0] is need.served_by:
            return standing
        return None if any(map(standing[0].refusals, need.calls)) else standing

    def _agree(self, need: Need) -> Backend:
        failure = None
        try:
            choice = _choose(need.calls, need.forced)
            name, reasons = choice.require(BACKENDS).name, str(choice)
        except (BackendError, ValueError) as error:  # the other ranks must hear of it, not wait
            failure, name, reasons = error, None, str(error)
        facts = [f"strategy={self._strategy}", *_facts(need)]
        calls, names, texts = zip(
            *self._views([facts, name, reasons[:_TEXT]], need.whole.device), strict=True
        )
        if unlike := [values for values in zip(*calls, strict=True) if len(set(values)) > 1]:
            differences = [", ".join(values) for values in zip(*unlike, strict=True)]
            raise ValueError(f"{_UNLIKE}:{_by_rank(differences)}")
        if len(set(names)) > 1:
            advice = "give them the same packages and switches, or pass backend="
            raise BackendError(f"the ranks chose different backends; {advice}{_by_rank(texts)}") from failure
        if name is None:
            raise failure or AssertionError
        # Through the dispatcher, for its log line and its warnings, with a block that leads it there.
        leading = (call for call in need.calls if _choose([call], need.forced).backend == name)
        call = next(leading, None)
        return dispatch.backend_for(call or need.calls[0], need.forced if call else name)

    def _compare(self, lengths: int, device: torch.device) -> None:
        """Without waiting for a GPU. It sends as much as `_views`, which another rank may have come to."""
        own = torch.full((_MESSAGE_BYTES // 8,), lengths, dtype=torch.int64, device=device).view(torch.uint8)
        unread.check((gather(own, self._lines) == own).all(), f"{_UNLIKE}: their lengths differ")

    def _views(self, view: list[Any], device: torch.device) -> list[Any]:
        """Every rank's `view`. This is the one place where the host waits for the device."""
        message = torch.frombuffer(
            bytearray(json.dumps(view).encode().ljust(_MESSAGE_BYTES)), dtype=torch.uint8
        )
        rows = gather(message.to(device), self._lines).tolist()
        try:
            return [json.loads(bytes(row)) for row in rows]
        except ValueError:
            raise ValueError(f"{_UNLIKE}: only some of them have made this kind of call before") from None


class _ForEveryBlock:
    """A backend as selection should see it here: what it refuses in any block, it refuses."""

    def __init__(self, backend: Backend, calls: Sequence[Call]) -> None:
        self._backend, self._calls = backend, calls

    def refusals(self, _: Call) -> list[str]:
        return list(dict.fromkeys(reason for call in self._calls for reason in self._backend.refusals(call)))


def _choose(calls: Sequence[Call], forced: str | None, exhaustive: bool = False) -> Explanation:
    backends: dict[str, Any] = {name: _ForEveryBlock(backend, calls) for name, backend in BACKENDS.items()}
    return choose(calls[0], backends, _disabled(), forced, exhaustive=exhaustive)


def _disabled() -> dict[str, str]:
    return switches.Switches.parse(switches.snapshot(), BACKENDS).disabled


def _facts(need: Need) -> list[str]:
    call = need.whole
    shown = {name: value for name, value in call._asdict().items() if name not in ("device", "gpu", "extent")}
    digest = f"{need.digest % 2**32:08x}"
    sizes = f"{call.extent.batch} sequences of up to {call.extent.max_q} tokens (digest {digest})"
    return [sizes, *(f"{name}={value}" for name, value in shown.items())]


def _by_rank(texts: Sequence[str]) -> str:
    ranks: dict[str, list[str]] = {}
    for rank, text in enumerate(texts):
        ranks.setdefault(text, []).append(str(rank))
    return "".join(f"\nrank {', '.join(numbers)}: {text}" for text, numbers in ranks.items())
