"""Whether an environment is slower or less accurate than the baseline, beyond a margin and beyond noise."""

import random
from collections.abc import Iterator, Sequence
from statistics import median

from attn_qa.compare.measure import Replayer
from attn_qa.compare.records import Ratio, Replay, Settings, Status, Verdict, Workload
from attn_qa.compare.worker import Target
from attn_qa.process import say

_RESAMPLES, _TAIL = 1000, 5  # A 99% interval.
_MOST_MEASUREMENTS = 3
# Errors below these are rounding's luck, or the order of a sum.
_LEAST_ERROR = {"bfloat16": 2**-10, "float16": 2**-13, "float32": 2**-19, "float64": 2**-48}


def time_ratio(workload: Workload, replay: Replay, baseline: Replay) -> Ratio | None:
    """Over the calls that both serve. Ratios are taken within each round, so that drift cancels."""
    ours, theirs = replay.served, baseline.served
    calls = [
        (
            workload.sample[place].weight * median(theirs[place].seconds),
            [one / other for one, other in zip(ours[place].seconds, theirs[place].seconds, strict=True)],
        )
        for place in sorted(ours.keys() & theirs.keys())
    ]
    if not calls:
        return None
    total, lot = sum(share for share, _ in calls), random.Random(0)
    resampled = sorted(
        sum(share * median(lot.choices(ratios, k=len(ratios))) for share, ratios in calls) / total
        for _ in range(_RESAMPLES)
    )
    value = sum(share * median(ratios) for share, ratios in calls) / total
    return Ratio(value, resampled[_TAIL], resampled[-1 - _TAIL])


def judge(workload: Workload, settings: Settings, replay: Replay, baseline: Replay) -> Verdict:
    """From one measurement."""
    findings = [*_findings(workload, settings, replay, baseline)]
    worst: Status = max((status for status, _ in findings), key=["passed", "undecided", "regressed"].index)
    reasons = tuple(reason for status, reason in findings if status == worst)
    return Verdict(environment=replay.environment, status=worst, reasons=reasons)


def confirmed(replayer: Replayer, targets: Sequence[Target], replays: Sequence[Replay]) -> Verdict:
    """Each pair is an environment and the baseline.

    A whole process can be unlucky, as in where its memory lies, and its own rounds cannot show that. So a
    regression must be found in two of three measurements, each in fresh processes, with none passing.
    """
    workload, settings = replayer.workload, replayer.settings
    verdicts = [judge(workload, settings, *replays)]
    if replays[0].broken or not replays[1].served:
        return verdicts[0]
    while verdicts[-1].status != "passed" and len(verdicts) < _MOST_MEASUREMENTS:
        say(f"Measuring {targets[0].label} and {targets[1].label} again, to tell a loss from noise.")
        verdicts.append(judge(workload, settings, *replayer.replay(targets, 2 * settings.rounds)))
    losses = [number for number, each in enumerate(verdicts, 1) if each.status == "regressed"]
    if not losses or (len(losses) > 1 and verdicts[-1].status != "passed"):
        number = max(losses, default=len(verdicts))
        deciding, which = verdicts[number - 1], [f"in measurement {number}"] * (number > 1)
        return deciding.model_copy(update={"reasons": (*deciding.reasons, *which)})
    reasons = (f"measurement {number}: {'; '.join(each.reasons)}" for number, each in enumerate(verdicts, 1))
    return Verdict(environment=replays[0].environment, status="undecided", reasons=tuple(reasons))


def _findings(
    workload: Workload, settings: Settings, replay: Replay, baseline: Replay
) -> Iterator[tuple[Status, str]]:
    if not baseline.served:
        yield "undecided", f"{baseline.environment} serves no call, so there is nothing to compare with"
        return
    if replay.broken:
        yield "regressed", replay.broken
        return
    lost = {
        replay.outcomes[place].not_served or "" for place in baseline.served.keys() - replay.served.keys()
    }
    for reason in sorted(lost):
        crowded = reason.startswith("OutOfMemoryError")  # The other side held memory too.
        yield "undecided" if crowded else "regressed", f"it loses calls: {reason}"
    if ratio := time_ratio(workload, replay, baseline):
        limit = 1 + settings.time_margin
        figures = f"time {ratio.value:.3f} ({ratio.low:.3f} to {ratio.high:.3f}) against a limit of {limit:g}"
        yield "regressed" if ratio.low > limit else "passed" if ratio.high <= limit else "undecided", figures
    if errors := [*_error_ratios(workload, replay, baseline)]:
        (worst, where), limit = max(errors), 1 + settings.error_margin
        figures = f"error {worst:.2f} ({where}) against a limit of {limit:g}"
        yield "regressed" if worst > limit else "passed", figures
    elif ratio:
        yield "passed", "no answer could be checked"


def _error_ratios(workload: Workload, replay: Replay, baseline: Replay) -> Iterator[tuple[float, str]]:
    for place, theirs in baseline.served.items():
        ours, least = replay.outcomes[place].errors, _LEAST_ERROR[workload.sample[place].call.dtype]
        for name in ours.keys() & theirs.errors.keys():
            yield max(ours[name], least) / max(theirs.errors[name], least), f"{name} of call {place + 1}"
