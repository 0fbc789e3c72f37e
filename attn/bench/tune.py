"""Turn timings into rankings: the user's tuning file, and the preferences that ship."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import filelock
import pydantic

from attn import files
from attn.bench.records import Case, Machine, Results
from attn.masking import masked
from attn.selection import rankings
from attn.selection.rankings import Measurement, Profile, TuningFile, Workload

_Record = TypeVar("_Record", bound=TuningFile | Results)


def kind_of(record: type[TuningFile | Results]) -> files.Kind:
    name = "a tuning file" if record is TuningFile else "the results of attn bench"
    return files.Kind(name, lambda content: rankings.parse(content, record, Path()))


def masked_record(record: _Record) -> _Record:
    adapter = pydantic.TypeAdapter(type(record))
    return adapter.validate_python(masked(adapter.dump_python(record)))


def store(path: Path, record: TuningFile | Results) -> None:
    content = pydantic.TypeAdapter(type(record)).dump_json(masked_record(record), indent=1)
    files.write(path, content + b"\n", kind_of(type(record)))


def lock(path: Path) -> filelock.BaseFileLock:
    beside = Path(f"{path.resolve()}.lock")
    # Locking empties it. Where the file system has no locks, it holds the number of its holder's process.
    files.check_writable(beside, files.Kind("a lock", lambda content: content[:1].isdigit()))
    beside.parent.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(beside)


def load(path: Path) -> TuningFile:
    return rankings.read(path, TuningFile) if path.exists() else TuningFile(1, [])


def save(path: Path, machine: Machine, case: Case, rounds: int) -> None:
    """Replace what the file says of this workload on this GPU and stack, and keep the rest."""
    if case.workload is None or not case.forced_times:
        return
    with lock(path):
        content = load(path)
        same = (
            each for each in content.profiles if (each.gpu, each.versions) == (machine.gpu, machine.versions)
        )
        if (profile := next(same, None)) is None:
            profile = Profile(machine.gpu, machine.versions, _method(rounds), [])
            content.profiles.append(profile)
        profile.measurements[:] = [each for each in profile.measurements if each.workload != case.workload]
        profile.measurements.append(Measurement(case.shape, case.workload, _relative(case.forced_times)))
        store(path, content)


def preferences(runs: Sequence[Results]) -> TuningFile:
    """One ranking from runs on one GPU, each with a generation of its own."""
    if len(gpus := {run.machine.gpu for run in runs}) != 1 or runs[0].machine.sm is None:
        raise ValueError(f"needs results from one kind of GPU, got {', '.join(sorted(gpus))}")
    if failures := [f"{run.label}: {failure}" for run in runs for failure in run.failures]:
        raise ValueError(f"needs runs without failures, got {len(failures)}, the first being {failures[0]}")
    timings: dict[tuple[str, Workload], list[dict[str, float]]] = defaultdict(list)
    for case in (case for run in runs for case in run.cases):
        if case.workload is not None and case.forced_times:
            timings[case.shape, case.workload].append(case.forced_times)
    method = (
        f"{_method(min(run.rounds for run in runs))} Each generation ran in its own environment; runs are "
        "joined through the fastest backend that all of them have."
    )
    notes = dict.fromkeys(f"{run.label}: {note}" for run in runs for note in run.notes)
    versions = {name: version for run in runs for name, version in run.machine.versions.items()}
    measurements = [Measurement(*key, _joined(times)) for key, times in timings.items()]
    return TuningFile(1, [Profile(gpus.pop(), versions, " ".join([method, *notes]), measurements)])


def _method(rounds: int) -> str:
    return f"attn held to each backend, in bfloat16, checked; medians of up to {rounds} interleaved rounds."


def _joined(runs: list[dict[str, float]]) -> dict[str, float]:
    """Times from different runs are not comparable, but their ratios to a common backend are."""
    common = [name for name in runs[0] if all(name in times for times in runs)]
    if not common:
        raise ValueError("the runs have no backend in common")
    anchor = min(common, key=runs[0].__getitem__)
    ratios = defaultdict(list)
    for times in runs:
        for name, time in times.items():
            ratios[name].append(time / times[anchor])
    return _relative({name: statistics.median(each) for name, each in ratios.items()})


def _relative(times: dict[str, float]) -> dict[str, float]:
    fastest = min(times.values())
    return {name: round(times[name] / fastest, 4) for name in sorted(times, key=times.__getitem__)}
