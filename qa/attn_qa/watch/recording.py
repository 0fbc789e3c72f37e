"""Join what each process recorded, and write it as one file."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from attn_qa import files, masking
from attn_qa.model.recording import CountedCall, Recording

_SHARE_FOR_CALLS = 0.9


def join(events: Iterable[tuple[str, dict[str, Any]]]) -> Recording:
    """A forward and its backward become one entry. Counts add up over processes and ranks."""
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    left_out: Counter[str] = Counter()
    for kind, event in events:
        if kind != "recorded" or not event["count"]:
            continue
        if "left_out" in event:
            left_out[f"{event['kernel']}: {event['left_out']}"] += event["count"]
            continue
        deterministic = event["call"].pop("deterministic", False)  # Only a backward is told.
        own = counts[event["kernel"], json.dumps(event["call"])]
        own[event["direction"]] += event["count"]
        own["backward"] += event["count"] * event["with_backward"]
        own["deterministic"] |= deterministic
    calls = []
    for (kernel, text), own in sorted(counts.items()):
        try:
            calls.append(
                CountedCall.model_validate({"kernel": kernel, "forward": 0, **own, **json.loads(text)})
            )
        except ValidationError as error:  # One odd call must not cost a long job its recording.
            left_out[f"{kernel}: {error.errors()[0]['msg']}"] += own["forward"] + own["backward"]
    calls = _within_the_limit(calls, left_out)
    return Recording(version=1, left_out=left_out, calls=tuple(calls))


def write(recording: Recording, path: Path) -> None:
    """One call a line, so that the file can be read and searched."""
    left_out = json.dumps(masking.mask_record(recording.model_copy(update={"calls": ()})).left_out)
    calls = ",\n".join(map(_line, recording.calls))
    files.write(path, f'{{"version": 1, "left_out": {left_out}, "calls": [\n{calls}\n]}}\n', files.RECORDING)


def _line(call: CountedCall) -> str:
    return call.model_dump_json(exclude_defaults=True)


def _within_the_limit(calls: list[CountedCall], left_out: Counter[str]) -> list[CountedCall]:
    """Too many distinct calls are thinned evenly, so that the rest still stand for the job."""
    step = math.ceil(sum(len(_line(call)) + 2 for call in calls) / (_SHARE_FOR_CALLS * files.LIMIT))
    for number, call in enumerate(calls):
        if number % step:
            left_out[f"{call.kernel}: past the limit of a recording's size"] += call.forward + call.backward
    return calls[:: step or 1]


def notes(recording: Recording, path: Path) -> Iterator[str]:
    if calls := recording.calls:
        forward, backward = sum(call.forward for call in calls), sum(call.backward for call in calls)
        yield f"recorded in {path}: {forward} forward and {backward} backward calls, {len(calls)} distinct"
    for reason, count in recording.left_out.items():
        yield f"not recorded: {count} calls of {reason}"
