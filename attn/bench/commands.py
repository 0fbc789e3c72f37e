"""The arguments of `attn bench` and `attn tune`, and what each does with the measurements."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from attn import files
from attn.bench import imports, recording, report, shapes
from attn.bench import tune as tuning_files
from attn.bench.records import LOOP_NAMES, Results, Sample, Settings, Trial
from attn.bench.supervisor import STEP_TIMEOUT, CannotRun, Progress, Send, Step, supervise
from attn.masking import masked
from attn.selection import rankings

_Command = Callable[[argparse.Namespace], int]
_OUTPUTS = {
    "json": tuning_files.kind_of(Results),
    "md": files.Kind(
        "a report of attn bench", re.compile(rb"((\| .*\r?\n)+\s+)?### With .*\s+.*\. Command: ").match
    ),
    "svg": files.Kind("a chart of attn bench", re.compile(rb"; labels are TFLOP/s</text>").search),
}


def configure_tune(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape",
        action="append",
        type=_shape,
        help=f"one of {', '.join(shapes.NAMED)} (default: all), or your own, "
        "such as batch=4,length=2048,heads=32,kv_heads=8,dim=128,causal=true; may be repeated",
    )
    parser.add_argument(
        "--workload", type=Path, metavar="FILE", help="the calls that `attn-qa run --record` wrote there"
    )
    parser.add_argument(
        "--sample",
        type=_two_or_more,
        default=recording.SAMPLE_SIZE,
        metavar="N",
        help=f"replay at most this many of its distinct calls (default: {recording.SAMPLE_SIZE})",
    )
    parser.add_argument(
        "--rounds", type=_two_or_more, default=31, help="turns for each of the fastest (default: 31)"
    )
    parser.add_argument(
        "--step-timeout",
        type=_two_or_more,
        default=STEP_TIMEOUT,
        metavar="SECONDS",
        help=f"take a longer step for hung, and go on without it (default: {STEP_TIMEOUT})",
    )


def configure_bench(parser: argparse.ArgumentParser) -> None:
    configure_tune(parser)
    parser.add_argument(
        "--loop",
        action="append",
        choices=(*LOOP_NAMES, "all"),
        help="may be repeated; without --loop, --shape or --workload, every shape and loop is run",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the loops' lengths (default: 0)")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="STEM",
        help="write STEM.json, STEM.md and STEM.svg (default: attn-bench, or nothing with --report)",
    )
    parser.add_argument("--tune", action="store_true", help="do what `attn tune` does first")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="default: cuda")
    parser.add_argument("--note", action="append", default=[], help="keep this remark with the results")
    parser.add_argument(
        "--report", nargs="+", type=Path, metavar="JSON", help="measure nothing: join these results"
    )


def _reporting_errors(command: _Command) -> _Command:
    @functools.wraps(command)
    def run(args: argparse.Namespace) -> int:
        try:
            return command(args)
        except (CannotRun, files.BadFile, OSError) as error:
            print(masked(f"error: {error}"), file=sys.stderr)
            return 2

    return run


@_reporting_errors
def bench(args: argparse.Namespace) -> int:
    if args.report:
        if args.output:
            _check_outputs(args.output, "md", "svg")
        _publish([rankings.read(path, Results) for path in args.report], args.output)
        return 0
    if args.tune and args.device == "cpu":
        raise CannotRun("--tune ranks GPU backends, so it cannot go with --device cpu")
    stem = args.output or Path("attn-bench")
    recorded, sample = _recorded(args, args.device)
    if args.workload and args.workload.resolve() == Path(f"{stem}.json").resolve():
        raise CannotRun(f"--output {stem} would overwrite the recording; give another stem")
    _check_outputs(stem, *_OUTPUTS)
    everything = not (args.shape or args.loop or args.workload)
    chosen = [*shapes.NAMED.values()] if everything else args.shape
    overheads = not (args.loop or args.workload)  # the host's time for a call, and for the import
    trials = [*recorded, *_trials([*(chosen or ()), *(shapes.TINY if overheads else ())])]
    loops = LOOP_NAMES if everything or "all" in (args.loop or ()) else tuple(dict.fromkeys(args.loop or ()))
    settings = Settings(trials, args.device, args.rounds, args.tune, True, loops, args.seed)
    options = ["--tune"] * args.tune + ["--device", "cpu"] * (args.device == "cpu")
    options += [f"--loop={name}" for name in args.loop or ()] + [f"--seed={args.seed}"] * bool(loops)

    def keep(results: Results) -> None:
        results.notes, results.sample = args.note, sample
        tuning_files.store(Path(f"{stem}.json"), results)

    results = _run(
        settings, shlex.join(["attn", "bench", *options, *_common_options(args)]), args.step_timeout, keep
    )
    keep(results)
    try:
        results.imports = imports.measure() if overheads else None
    except (subprocess.CalledProcessError, KeyboardInterrupt) as error:
        results.errors.append(f"timing the import: {error!r}")
    keep(results)
    _publish([tuning_files.masked_record(results)], stem)
    return 1 if results.failures else 0


@_reporting_errors
def tune(args: argparse.Namespace) -> int:
    recorded, sample = _recorded(args, "cuda")
    print(*(masked(line) + "\n" for line in (sample.lines if sample else ())), sep="", end="")
    trials = []
    for trial in [*recorded, *_trials(args.shape or ([] if sample else [*shapes.NAMED.values()]))]:
        if trial.shape.is_rankable and not (trial.shape.deterministic and trial.training):
            trials.append(trial)
        else:
            print(f"{masked(trial.name)}: no ranking covers such a call, so it keeps the default order")
    if not trials:
        raise CannotRun("there is no call to tune for")
    settings = Settings(trials, "cuda", args.rounds, tunes=True, compares=False)
    results = _run(settings, "attn tune", args.step_timeout)
    for case in results.cases:
        times = sorted(case.forced_times.items(), key=lambda each: each[1])
        ranked = ", ".join(f"{name} {microseconds:.0f} µs" for name, microseconds in times)
        print(f"{masked(case.name)}: {ranked or 'no fused backend ran'}")
    if any(case.forced_times for case in results.cases):
        print(f"Saved in {rankings.user_file()}, for {results.machine.gpu} with the versions now installed.")
    for failure in results.failures:
        print(masked(f"error: {failure}"), file=sys.stderr)
    return 1 if results.failures else 0


def _recorded(args: argparse.Namespace, device: str) -> tuple[list[Trial], Sample | None]:
    return recording.trials(args.workload, device, args.sample) if args.workload else ([], None)


def _trials(chosen: Sequence[shapes.Shape]) -> list[Trial]:
    return [
        Trial(shape, training, on_host=shape in shapes.TINY, small=shape in shapes.SMALL)
        for shape in dict.fromkeys(chosen)
        for training in (False, True)
        if (shape.backward and not shape.is_cache) or not training
    ]


def _common_options(args: argparse.Namespace) -> list[str]:
    workload = [f"--workload={args.workload}", f"--sample={args.sample}"] if args.workload else []
    return [f"--rounds={args.rounds}", *workload, *(f"--shape={shape.name}" for shape in args.shape or ())]


def _run(
    settings: Settings, command: str, timeout: int, keep: Callable[[Results], None] | None = None
) -> Results:
    """`keep` is given the results so far as each task begins, since the run may be killed."""
    names = [*(trial.name for trial in settings.trials), *settings.loops]
    if len(set(names)) < len(names):
        raise CannotRun("two different shapes have one name")
    if settings.tunes:  # fail now, and not after the measuring
        with tuning_files.lock(rankings.user_file()):
            tuning_files.load(rankings.user_file())
            files.check_writable(rankings.user_file(), tuning_files.kind_of(rankings.TuningFile))
    progress, start, announced = Progress(), time.monotonic(), set()

    def work(progress: Progress, send: Send) -> None:
        from attn.bench.measure import measure  # in the child, with torch

        measure(settings, progress, send)

    def announce(step: Step) -> None:
        if step.task not in announced:
            announced.add(step.task)
            place = f"{names.index(step.task) + 1}/{len(names)} " if step.task in names else ""
            print(
                f"[{time.monotonic() - start:5.1f} s] {place}{masked(step.task)}", file=sys.stderr, flush=True
            )
            if keep and progress.cases:
                keep(_results(settings, command, progress, f"stopped early: killed in {step.task}"))

    try:
        supervise(work, progress, announce, timeout)
    except (CannotRun, KeyboardInterrupt) as error:
        if not progress.cases:
            raise
        return _results(settings, command, progress, f"stopped early: {str(error) or 'interrupted'}")
    return _results(settings, command, progress)


def _results(settings: Settings, command: str, progress: Progress, *stops: str) -> Results:
    assert progress.machine is not None
    errors = list(stops)
    for step, crash in progress.crashes.items():
        if step.contender is None or step.task not in progress.cases:
            errors.append(": ".join(filter(None, (*step, crash))))
    return Results(
        1, command, settings.rounds, progress.machine, [], [*progress.cases.values()], None, errors
    )


def _check_outputs(stem: Path, *endings: str) -> None:
    for ending in endings:
        files.check_writable(Path(f"{stem}.{ending}"), _OUTPUTS[ending])


def _publish(runs: list[Results], stem: Path | None) -> None:
    report.show(runs)
    if stem is None:
        return
    files.write(Path(f"{stem}.md"), report.markdown(runs).encode(), _OUTPUTS["md"])
    if not any(case.is_large for run in runs for case in run.cases):
        return
    if importlib.util.find_spec("matplotlib") is None:
        print("No chart, as matplotlib is not installed (pip install 'attn[bench]').", file=sys.stderr)
        return
    from attn.bench import chart

    files.write(Path(f"{stem}.svg"), chart.draw(runs), _OUTPUTS["svg"])


def _shape(text: str) -> shapes.Shape:
    try:
        return shapes.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _two_or_more(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a whole number from 2 up")
    return int(text)
