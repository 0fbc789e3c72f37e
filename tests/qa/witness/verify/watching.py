"""Calls kernels through the verifier, as the witness does."""

from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from attn_qa.witness import verify
from attn_qa.witness.families import FAMILIES


class Clock:
    """It stands still unless a test moves it."""

    now = 1000.0

    def __call__(self):
        return self.now


def job(percent=2, clock=None, seed=0, **options):
    """A session outside pytest, where not every call is checked."""
    return verify.Session(verify.Budget(percent, seed, clock or Clock()), seed, **options)


class Watched:
    """Calls `function`, and keeps each verdict. `spoil` may change the result in place first."""

    def __init__(self, family, entry, function, spoil=None, save_to=None, session=None, reruns=False):
        self.function, self.spoil, self.verdicts, self.checks = function, spoil, [], []
        self._reruns = reruns
        direction = "backward" if "backward" in entry or "bwd" in entry else "forward"
        session = session or verify.Session(verify.Budget(2, 0), 0, save_to=save_to, current_test=lambda: 1)
        self._begin = verify.watch(FAMILIES.get(family, family or None), entry, direction, function, session)

    def __call__(self, *args, **kwargs):
        def run():
            result = self.function(*args, **kwargs)
            if self.spoil:
                self.spoil(result)
            return result

        occasion = SimpleNamespace(checks="", graph=None)
        self.kind, step = self._begin(args, kwargs, occasion, run if self._reruns else None)
        if isinstance(step, verify.Verdict) and step.status == "wrong":
            self.verdicts.append(step)
            return None
        result = run()
        if not isinstance(step, verify.Verdict):
            self.kind, step = step(result)
        self.verdicts.append(step)
        self.checks.append(occasion.checks)
        return result

    @property
    def verdict(self):
        return self.verdicts[-1]

    @property
    def statuses(self):
        return [verdict.status for verdict in self.verdicts]


def operator(name, **options):
    return Watched("aten", f"aten::{name}", getattr(torch.ops.aten, name).default, **options)


class WatchedOperators(TorchDispatchMode):
    """Every attention operator that PyTorch picks, forward and backward."""

    def __init__(self):
        super().__init__()
        self.verdicts = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "attention" not in function.name():
            return function(*args, **kwargs or {})
        watched = Watched("aten", function.name(), function)
        result = watched(*args, **kwargs or {})
        self.verdicts += watched.verdicts
        return result


def random(*shapes, dtype=torch.bfloat16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)
