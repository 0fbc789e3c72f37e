"""Run a call that was wrong again, to tell a fault of the code from a race or a failing GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .. import interruptions
from ..reading.errors import short_message
from .checksums import without_repeats
from .judge import Row

RUNS = 3
Answers = dict[str, Tensor]


def run_again(
    answers: Answers,
    rows: list[Row],
    buffers: Iterable[Tensor],
    compute: Callable[[], Answers],
    is_wrong: Callable[[Answers], bool],
) -> str:
    """The job gets its first answers back, with its `buffers` and its generators as they were."""
    first = _bits(answers, rows)
    views = [without_repeats(x.data) for x in (*answers.values(), *buffers)]
    copies = [x.to("cpu", copy=True) for x in views]
    gpus = {x.device for x in views if x.is_cuda}
    same = wrong = 0
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            for _ in range(RUNS):
                again = compute()
                is_same = first is not None and _bits(again, rows) == first
                same, wrong = same + is_same, wrong + (is_same or is_wrong(again))
                del again
    except Exception as error:  # It must not turn a wrong answer into an unverified one.
        interruptions.pass_on(error)
        return f"it could not be run again: {type(error).__name__}: {short_message(error)}"
    finally:
        with torch.inference_mode():
            for view, copy in zip(views, copies, strict=True):
                view.copy_(copy)
    return f"run {RUNS} times more, {_outcome(same, wrong, has_bits=first is not None)}"


def _outcome(same: int, wrong: int, *, has_bits: bool) -> str:
    if same == RUNS:
        return "the fault repeats bit for bit"
    if wrong == RUNS:
        return "the fault repeats" + ", in other bits" * has_bits
    if wrong:
        return f"the fault comes and goes ({wrong} wrong): a race, or a failing GPU"
    return "the fault is gone: a rare race, a failing GPU, or something that only a first call does"


def _bits(answers: Answers, rows: list[Row]) -> list[list[int]] | None:
    """Of the rows that were wrong. Others may differ rightly, as sums by atomics do."""
    found = [answers[row.name][row.place] for row in rows if row.name in answers]
    return [x.double().flatten().view(torch.int64).tolist() for x in found] or None
