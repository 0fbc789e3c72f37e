"""`attn-qa fuzz`: search kernels for calls that they get wrong."""

import argparse
import contextlib
import functools
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from attn_qa import files
from attn_qa.ci.github.annotations import commands_stopped
from attn_qa.compare import workload
from attn_qa.errors import QaError
from attn_qa.fuzz import known, records, report
from attn_qa.fuzz.search import Plan
from attn_qa.fuzz.session import Request, Session, default_workers
from attn_qa.fuzz.worker import Target
from attn_qa.fuzz.workload import as_case
from attn_qa.matrix import choices, load
from attn_qa.model.kernel import BUILT_IN
from attn_qa.process import say
from attn_qa.report import page
from attn_qa.run import hardware, witnessing
from attn_qa.witness.families import SUBJECTS

_MOST_SECONDS = 7 * 24 * 3600
_MOST_WORKERS = 256
_RECORDED_CALLS = 200


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "kernels",
        nargs="*",
        metavar="KERNEL",
        help=f"{', '.join(SUBJECTS)} (default: each that is installed)",
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--python", metavar="PATH", help="the Python that has the kernels (default: python)")
    where.add_argument("-e", "--environment", metavar="NAME", help="or an environment of the matrix")
    parser.add_argument("--seconds", type=float, default=60, metavar="N", help="in all (default: 60)")
    parser.add_argument("--seed", type=int, metavar="S", help="repeats a search (default: a new one)")
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: cuda if there is a GPU")
    parser.add_argument("--workers", type=int, metavar="N", help="processes (default: one a core, up to 8)")
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "--workload",
        type=Path,
        metavar="FILE",
        help="search near the calls that `attn-qa run --record` wrote",
    )
    what.add_argument("--known", action="store_true", help="only try the known faults")
    parser.add_argument(
        "--save-faults", type=Path, metavar="DIR", help="write a script for each finding there"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report there")


def run(args: argparse.Namespace) -> int:
    _check(args)
    recording = workload.read(args.workload) if args.workload else None
    sample = workload.sample(recording, _RECORDED_CALLS, args.device) if recording else None
    device = args.device or (sample.device if sample else "cuda" if hardware.detect().visible else "cpu")
    recorded = [call.kernel for call in recording.calls if call.kernel in SUBJECTS] if recording else []
    kernels = _kernels(args.kernels, recorded, device, args.known)
    near = [as_case(each.call, each.training) for each in sample.sample] if sample else []
    seed = secrets.randbelow(10**6) if args.seed is None else args.seed
    with _target(args, kernels, device) as target:
        request = Request(
            kernels,
            target,
            Plan(seed, args.seconds, near),
            args.workers or default_workers(),
            only_known=args.known,
            if_installed=not args.kernels,
            scripts=args.save_faults,
        )
        say(f"{'Trying the known faults of' if args.known else 'Searching'} {', '.join(kernels)} on {device}")
        session = Session(request)
        try:
            session.run(
                functools.partial(_save, args.json) if args.json and not files.is_stream(args.json) else None
            )
        finally:
            found = session.report()
            with commands_stopped():  # Libraries wrote some of these words.
                page.show(report.blocks(found))
            if args.json:
                _save(args.json, found)
    return int(not found.passed)


def _save(path: Path, found: records.Report) -> None:
    files.write(path, found, records.REPORT)


def _check(args: argparse.Namespace) -> None:
    if not 0 < args.seconds <= _MOST_SECONDS:
        raise QaError(f"--seconds is {args.seconds:g}; expected more than 0, and at most {_MOST_SECONDS:,}")
    if args.workers is not None and not 0 < args.workers <= _MOST_WORKERS:
        raise QaError(f"--workers is {args.workers}; expected 1 to {_MOST_WORKERS}")
    for kernel in args.kernels:
        if kernel not in SUBJECTS:
            raise QaError(f"{kernel} cannot be searched; {choices(kernel, SUBJECTS)}")
    if args.save_faults:
        if args.save_faults.exists() and not args.save_faults.is_dir():
            raise QaError(f"--save-faults names {args.save_faults}, which is a file; expected a folder")
        files.check_writable(args.save_faults / f"{secrets.token_hex(8)}.py", files.OWN)
    if args.json:
        files.check_writable(args.json, records.REPORT)
        files.delete(args.json, records.REPORT)


def _kernels(named: list[str], recorded: list[str], device: str, only_known: bool) -> list[str]:
    for kernel in named:
        if device not in SUBJECTS[kernel].devices:
            raise QaError(f"{kernel} needs a GPU, and the device is {device}")
    kernels = [
        name for name in dict.fromkeys(named or recorded or SUBJECTS) if device in SUBJECTS[name].devices
    ]
    chosen = [name for name in kernels if not only_known or known.of(name, device)]
    if not chosen:
        what = "has a known fault" if only_known else "runs"
        raise QaError(
            f"none of {', '.join(dict.fromkeys(named or recorded))} {what} on {device}; name another kernel"
        )
    return chosen


@contextlib.contextmanager
def _target(args: argparse.Namespace, kernels: list[str], device: str) -> Iterator[Target]:
    with contextlib.ExitStack() as stack:
        python, variables = _environment(args, device, stack) if args.environment else _python(args.python)
        name = stack.enter_context(tempfile.TemporaryDirectory(prefix="attn-qa-", ignore_cleanup_errors=True))
        folder = Path(name)
        # A new process then need not compile again.
        cache = {
            "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1",
            "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": f"{name}/kernels",
        }
        # The workers run in a folder of their own.
        path = map(os.path.abspath, filter(None, variables.get("PYTHONPATH", "").split(os.pathsep)))
        settings = {"kernels": witnessing.describe_kernels(BUILT_IN, kernels, pytorch=True, verify=False)}
        variables = witnessing.through_path(
            folder, settings, cache | variables | {"PYTHONPATH": os.pathsep.join(path)}
        )
        yield Target(python, witnessing.begin(folder, settings, variables), witnessing.PACKAGE, device)


def _python(given: str | None) -> tuple[Path, dict[str, str]]:
    found = shutil.which(given) if given else shutil.which("python") or shutil.which("python3")
    if not found:
        raise QaError(
            f"{given or 'python'} is no executable file; expected --python with a Python that has torch"
        )
    return Path(found).absolute(), dict(os.environ)


def _environment(
    args: argparse.Namespace, device: str, stack: contextlib.ExitStack
) -> tuple[Path, dict[str, str]]:
    from attn_qa import envs  # It needs uv, which a search in an existing Python does not.
    from attn_qa.compare import targets

    candidates = targets.candidates(load(args.matrix))
    labels = targets.named(candidates, [args.environment])
    if len(labels) > 1:
        raise QaError(f"{args.environment} has several variants; expected one of {', '.join(labels)}")
    (matrix, name), host = candidates[labels[0]], targets.Host.find(device)
    venv = stack.enter_context(envs.prepare(matrix, name, capability=host.capability))
    target = targets.target(matrix, name, venv, host)
    return target.python, dict(target.variables)
