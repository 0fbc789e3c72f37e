"""`nox -s bench`: run `attn bench` in each generation's own environment, and join the results."""

import argparse
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from attn_qa import envs, files
from attn_qa.errors import QaError
from attn_qa.matrix import Matrix
from attn_qa.process import say
from attn_qa.run import hardware, variables

GENERATIONS = ("fa2", "fa3", "fa4")  # each has an environment of its name
_RESULTS = files.Kind("a result of `attn bench`", files.json_with("command", "rounds", "machine"))
_TUNING = files.Kind("a tuning file", files.json_with("profiles"))


def run(matrix: Matrix, arguments: Sequence[str]) -> None:
    """Run them all, whatever fails, and raise QaError at the end if anything did."""
    parser = argparse.ArgumentParser("nox -s bench --", epilog="Other arguments go to `attn bench`.")
    parser.add_argument("--environment", action="append", choices=matrix.environments, help="may be repeated")
    parser.add_argument("--output", type=Path, default=matrix.root / "build" / "bench", metavar="FOLDER")
    args, passed_on = parser.parse_known_args(arguments)
    machine = hardware.detect()
    supported = {matrix.generation(matrix.suites[name]) for name in _gpu_suites(matrix, machine)}
    names = args.environment or [name for name in GENERATIONS if name in supported]
    if not names:
        raise QaError(f"no generation runs on this machine, which has {machine}")

    folder, failed, measured = args.output.resolve(), [], []
    for name in names:
        # A tuning file of the run's own: the caller's neither steers it nor is changed by it.
        results, tuned = folder / f"{name}.json", folder / "tuning" / f"{name}.json"
        for path, kind in ((results, _RESULTS), (tuned, _TUNING)):
            files.check_writable(path, kind)
            files.delete(path, kind)
        if not _bench(matrix, machine, name, tuned, [f"--output={folder / name}", *passed_on]):
            failed.append(name)
        if results.exists():
            measured.append((name, str(results)))
    if measured:
        joining = [f"--output={folder / 'all'}", "--report", *(path for _, path in measured)]
        if _bench(matrix, machine, measured[-1][0], tuned, joining, quiet=True):
            say(f"Joined in {folder / 'all.md'} and {folder / 'all.svg'}")
        else:
            failed.append("joining the results")
    if failed:
        raise QaError(f"the benchmark met failures in: {', '.join(failed)}")


def _gpu_suites(matrix: Matrix, machine: hardware.Machine) -> list[str]:
    return [name for name in hardware.runnable(matrix, machine) if matrix.needs_gpu(matrix.suites[name])]


def _bench(
    matrix: Matrix,
    machine: hardware.Machine,
    name: str,
    tuned: Path,
    arguments: list[str],
    quiet: bool = False,
) -> bool:
    gpu = machine.visible[0] if machine.visible else None
    major, _, minor = gpu.capability.partition(".") if gpu else ("", "", "")
    try:
        with envs.prepare(matrix, name, capability=(int(major), int(minor)) if gpu else None) as venv:
            environment = variables.inherited(matrix) | variables.activated(venv.path)
            environment |= variables.fa4_kernel_cache(envs.home(matrix), venv.versions)
            environment["ATTN_TUNING_FILE"] = os.fspath(tuned)
            if gpu and machine.mixed:
                environment["CUDA_VISIBLE_DEVICES"] = gpu.uuid
            cut_down = venv.concessions.get("cut_down_wheel")
            notes = [f"--note=A cut-down build: {cut_down}."] if cut_down else []
            command = [str(venv.python), "-m", "attn", "bench", *notes, *arguments]
            return not subprocess.call(command, env=environment, stdout=subprocess.DEVNULL if quiet else None)
    except QaError as error:
        say(f"{name}: {error}")
        return False
