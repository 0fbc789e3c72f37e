"""`attn-qa compare`: replay a recording in each environment, and judge them against one."""

import argparse
import contextlib
from pathlib import Path

from attn_qa import envs, files, masking
from attn_qa.ci.github.annotations import commands_stopped
from attn_qa.compare import chart, measure, options, pythons, report, targets, verdict
from attn_qa.compare.records import Comparison, Replay, Settings, Verdict, Workload
from attn_qa.compare.targets import Candidate, Host
from attn_qa.compare.worker import Target
from attn_qa.errors import QaError
from attn_qa.matrix import Matrix, choices, load
from attn_qa.process import say
from attn_qa.report import page

_KINDS = {
    "md": files.Kind("a comparison's page", files.holding(rb"\AOn .*: [\d,]+ calls?, "), None),
    "svg": files.Kind("a comparison's chart", files.holding(rb"\A<svg .*>Calls served</text>"), None),
    "json": files.Kind("a comparison", files.json_with("machine", "workload", "replays"), None),
}

Sides = dict[str, Candidate | Target]  # By label. A target needs no preparing.


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recording", type=Path, metavar="RECORDING", help="from `attn-qa run --record`")
    parser.add_argument(
        "-e",
        "--environment",
        action="append",
        default=[],
        metavar="NAME",
        help="NAME or NAME.VARIANT; may be repeated (default: each that this machine can run)",
    )
    parser.add_argument(
        "--python",
        action="append",
        default=[],
        metavar="PATH",
        help="an existing Python, or its environment's folder; may be repeated, and needs no matrix",
    )
    parser.add_argument(
        "--against", metavar="NAME", help="fail if another environment is slower or less accurate than this"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("attn-compare"),
        metavar="STEM",
        help="write STEM.md, STEM.svg and STEM.json (default: attn-compare)",
    )
    options.configure(parser)


def run(args: argparse.Namespace) -> int:
    workload, settings = options.read(args.recording, args)
    outputs = {suffix: Path(f"{args.output}.{suffix}") for suffix in _KINDS}
    if args.recording.resolve() in map(Path.resolve, outputs.values()):
        raise QaError(f"--output {args.output} would overwrite the recording; expected another stem")
    matrix = load(args.matrix) if args.environment or not args.python else _no_matrix(args.matrix)
    host = Host.find(workload.device)
    chosen, not_run, against = _choose(matrix, host, args)
    for suffix, path in outputs.items():
        files.check_writable(path, _KINDS[suffix])
    for suffix, path in outputs.items():  # An earlier comparison must not pass for this one.
        files.delete(path, _KINDS[suffix])
    logs = envs.home(matrix) / "compare"
    for label in chosen:
        files.delete(logs / f"{label}.log", files.LOG)
    replays, verdicts = _replay(chosen, host, workload, settings, against, logs)
    comparison = Comparison(
        machine=str(host),
        workload=workload,
        rounds=settings.rounds,
        replays=tuple(replays),
        not_run=not_run,
        against=against,
        time_margin=settings.time_margin,
        error_margin=settings.error_margin,
        verdicts=tuple(verdicts),
    )
    blocks = [*report.blocks(comparison)]
    with commands_stopped():  # Libraries wrote some of these words.
        page.show(blocks)
    texts = {
        "md": page.markdown([*blocks, *report.each_call(comparison)]),
        "svg": chart.svg(comparison),
        "json": masking.mask_record(comparison).model_dump_json() + "\n",
    }
    for suffix, path in outputs.items():
        files.write(path, texts[suffix], _KINDS[suffix])
    say(f"Wrote {', '.join(map(str, outputs.values()))}. The libraries' own output is in {logs}.")
    return int(comparison.failed)


def _no_matrix(path: Path) -> Matrix:
    """It has only the defaults, such as the folder for logs."""
    return Matrix.model_construct(environments={}, suites={}, path=path.absolute())


def _choose(matrix: Matrix, host: Host, args: argparse.Namespace) -> tuple[Sides, dict[str, str], str | None]:
    """Those to run, the baseline first; why not the others; and the baseline's label."""
    candidates = targets.candidates(matrix)
    by_path = pythons.targets(matrix, args.python, host, candidates)
    existing = {target.label: target for found in by_path.values() for target in found}
    known: Sides = {**candidates, **existing}
    against = by_path[args.against][0].label if len(by_path.get(args.against, ())) == 1 else args.against
    if against and against not in known:
        raise QaError(f"--against is {against}; {choices(against, known)}")
    labels = [*targets.named(candidates, args.environment), *existing]
    obstacles = {} if labels else {label: targets.obstacle(*each, host) for label, each in candidates.items()}
    not_run = {label: reason for label, reason in obstacles.items() if reason and label != against}
    labels = labels or [label for label in known if label not in not_run]
    chosen = {label: known[label] for label in ([against, *labels] if against else labels)}
    if len(chosen) <= bool(against):
        what = f"only {against} would run, and --against needs another" if against else "none can run here"
        reasons = (f"  {label}: {reason}" for label, reason in not_run.items())
        raise QaError("\n".join([f"of the environments, {what}; name one with -e or --python", *reasons]))
    return chosen, not_run, against


def _replay(
    chosen: Sides,
    host: Host,
    workload: Workload,
    settings: Settings,
    against: str | None,
    logs: Path,
) -> tuple[list[Replay], list[Verdict]]:
    with contextlib.ExitStack() as stack:
        ready, found = {}, {}
        for label, side in chosen.items():
            if isinstance(side, Target):
                ready[label] = side
                continue
            matrix, name = side
            try:
                venv = stack.enter_context(envs.prepare(matrix, name, capability=host.capability))
                ready[label] = targets.target(matrix, name, venv, host)
            except QaError as error:
                if label == against:
                    raise
                found[label] = Replay(environment=label, broken=str(error))
        replayer = stack.enter_context(measure.replayer(workload, settings, logs))
        found |= zip(ready, replayer.replay([*ready.values()], settings.rounds), strict=True)
        verdicts = [
            verdict.confirmed(replayer, (ready[label], ready[against]), (found[label], found[against]))
            for label in ready
            if against and label != against
        ]
    return [found[label] for label in chosen], verdicts
