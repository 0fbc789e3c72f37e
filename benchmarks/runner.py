"""What attn-qa adds to a CI run, beside a pip swap in one venv and plain nox with uv.

Run it from the repository's root on an idle machine, with the Python that has attn-qa:

    python benchmarks/runner.py

It uses this repository's real FA4 stack and needs no GPU. The contenders take turns, after one round that
warms every cache, and each figure is a median.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from attn_qa import envs, files, matrix
from attn_qa.envs.build.spec import spec_for
from attn_qa.envs.build.venvs import prepare_spec
from attn_qa.process import say

REPOSITORY = Path(__file__).parents[1]
Row = tuple[str, str, str, bool | None]  # Measure, figure, target, and whether it is met.

PLAIN_NOXFILE = """
import nox

@nox.session(venv_backend="uv", reuse_venv=True)
@nox.parametrize("name", ["base", "fa4"], ids=["base", "fa4"])
def suite(session, name):
    session.install("--no-deps", "--require-hashes", "-r", f"envs/{name}.txt")
    session.run("python", "-m", "pytest", "tests")
"""
IMPORTS = """
import time
start = time.perf_counter()
import torch
middle = time.perf_counter()
{statement}
print((time.perf_counter() - middle) / (middle - start))
"""

CALLS = """
import json, os, time, kernel, torch

def seconds(function, q=torch.ones(1)):
    started = time.perf_counter()
    for _ in range(int(os.environ["CALLS"])):
        function(q, q, q, causal=True)
    return (time.perf_counter() - started) / int(os.environ["CALLS"])

def test_calls():
    added = seconds(kernel.fwd) - seconds(kernel.fwd.__wrapped__)
    size = sum(file.stat().st_size for file in os.scandir(os.environ["ATTN_QA_RUN"]))
    with open("figures.json", "w") as file:
        json.dump([added, size], file)
"""
PEAK_MEMORY = """
import atexit, resource, runpy, sys
atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
sys.argv[1:] = ["-s", "calls"]
runpy.run_module("nox", run_name="__main__")
"""


def run(*command: str | Path, cwd: Path) -> str:
    finished = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{finished.stdout}{finished.stderr}")
    return finished.stdout


def medians(rounds: int, steps: dict[str, Callable[[], object]]) -> dict[str, float]:
    seconds = defaultdict(list)
    for number in range(rounds + 1):
        say(f"Round {number} of {rounds}: {', '.join(steps)}")
        for name, step in steps.items():
            started = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def write_project(
    folder: Path, environments: dict[str, object], suites: dict[str, object], kernels: object = None
) -> None:
    files.write(folder / "tests/test_nothing.py", "def test_sum():\n    assert 1 + 1 == 2\n", files.OWN)
    files.write(folder / "noxfile.py", "import attn_qa\nattn_qa.register()\n", files.OWN)
    files.write(folder / "README.md", "", files.OWN)
    shutil.copytree(REPOSITORY / "envs", folder / "envs")
    document = {"version": 1, "architectures": {"cpu": {}}, "environments": environments, "suites": suites}
    document |= {"kernels": kernels} if kernels else {}
    files.write(folder / "matrix.yaml", json.dumps(document, indent=1), files.OWN)


def suite_in(environment: str) -> dict[str, object]:
    place = {"level": "L3", "environment": environment, "architectures": ["cpu"]}
    return {**place, "tests": ["tests"], "launches_nothing": True}


def overheads(ours: matrix.Matrix, folder: Path, rounds: int) -> Iterator[Row]:
    """A one-test suite in `fa4`, and in `base`: the same lock without FA4, its DSL and quack."""
    fa4 = {"generation": "fa4", "exclude": ours.environments["fa4"].exclude}
    names = ("base", "fa4")
    write_project(
        folder, {"base": {"generation": "none"}, "fa4": fa4}, {name: suite_in(name) for name in names}
    )
    files.write(folder / "envs/base.in", "-r common.in\n-r cudnn.in\n", files.OWN)
    files.write(folder / "envs/base.txt", folder / "envs/fa4.txt", files.OWN)
    files.write(folder / "plain.py", PLAIN_NOXFILE, files.OWN)
    small = matrix.load(folder / "matrix.yaml")
    envs.write_locks(small, ["base"])
    with envs.prepare(small, "base") as base, envs.prepare(small, "fa4") as venv:
        stack = {name: version for name, version in venv.versions.items() if name not in base.versions}

    # pip gets every advantage: only the packages that differ, from wheels on disk, with no resolving.
    pins = [f"{name}=={version}" for name, version in stack.items()]
    uv, nox = (sys.executable, "-m", "uv"), (sys.executable, "-m", "nox")
    pip = (sys.executable, "-m", "pip", "--python", "shared")
    run(*uv, "venv", "--python", sys.executable, "shared", cwd=folder)
    run(*uv, "pip", "install", "--python", "shared", "--no-deps", "-r", "envs/base.txt", cwd=folder)
    run(*pip, "download", "--no-deps", "--dest", "wheels", *pins, cwd=folder)
    install = (*pip, "install", "--no-deps", "--no-index", "--find-links", "wheels", *pins)
    time_of = medians(
        rounds,
        {
            "pytest base": lambda: run(base.python, "-m", "pytest", "tests", cwd=folder),
            "pytest fa4": lambda: run(venv.python, "-m", "pytest", "tests", cwd=folder),
            "attn-qa base": lambda: run(*nox, "-s", "base", cwd=folder),
            "attn-qa fa4": lambda: run(*nox, "-s", "fa4", cwd=folder),
            "attn-qa both": lambda: run(*nox, "-s", *names, cwd=folder),
            "attn-qa list": lambda: run(*nox, "--list", cwd=folder),
            "nox list": lambda: run(*nox, "-f", "plain.py", "--list", cwd=folder),
            "nox base": lambda: run(*nox, "-f", "plain.py", "-s", "suite(base)", cwd=folder),
            "nox fa4": lambda: run(*nox, "-f", "plain.py", "-s", "suite(fa4)", cwd=folder),
            "pip in": lambda: run(*install, cwd=folder),
            "pip out": lambda: run(*pip, "uninstall", "--yes", *stack, cwd=folder),
            "audit": lambda: prepared(small, "fa4"),
        },
    )

    def added(runner: str, name: str) -> float:
        return time_of[f"{runner} {name}"] - time_of[f"pytest {name}"]

    warm = added("attn-qa", "fa4")
    yield "warm FA4 suite, over bare pytest", f"{warm:+.2f} s", "at most 1 s", warm <= 1
    for part, seconds in {
        "starting Python and nox": time_of["nox list"],
        "importing attn-qa and reading the matrix": time_of["attn-qa list"] - time_of["nox list"],
        "reading the lock, and the audit": time_of["audit"],
        "the rest: the runner's imports, plugin and result": warm
        - time_of["attn-qa list"]
        - time_of["audit"],
    }.items():
        yield f"of which {part}", f"{seconds:.2f} s", "", None
    yield "plain nox with uv and no audit, over bare pytest", f"{added('nox', 'fa4'):+.2f} s", "", None
    swap = time_of["pip in"] + time_of["pip out"]
    for how, switch in {
        "two nox commands": sum(added("attn-qa", name) for name in names),
        "one nox command": time_of["attn-qa both"] - sum(time_of[f"pytest {name}"] for name in names),
    }.items():
        figure = f"{swap / switch:.1f} times faster ({switch:.2f} s against {swap:.2f} s)"
        yield f"into the FA4 stack and out in {how}, against pip", figure, "at least 10", swap / switch >= 10


def calls(folder: Path) -> Iterator[Row]:
    """One test calls a kernel that does nothing, on real tensors."""
    peaks, sizes = [], []
    for count in (100_000, 4_000_000):
        project = folder / str(count)
        suite = suite_in("cpu") | {
            "launches_nothing": False,
            "witness": ["empty"],
            "variables": {"CALLS": count},
        }
        write_project(
            project, {"cpu": {"generation": "none"}}, {"calls": suite}, {"empty": {"forward": ["kernel:fwd"]}}
        )
        files.write(project / "kernel.py", "def fwd(q, k, v, causal=False): pass\n", files.OWN)
        files.write(project / "tests/test_nothing.py", CALLS, files.OWN)
        prepared(matrix.load(project / "matrix.yaml"), "cpu")
        peaks.append(int(run(sys.executable, "-c", PEAK_MEMORY, cwd=project).split()[-1]) / 1024)
        seconds, size = json.loads((project / "figures.json").read_text())
        sizes.append(size / 1024)
    for what, unit, (few, many) in (("peak memory", "MiB", peaks), ("temporary files", "KiB", sizes)):
        figure = f"{many / few:.2f} times ({many:.0f} {unit} against {few:.0f} {unit})"
        yield f"the runner's {what} at 4 million calls, over 100,000", figure, "flat", many / few <= 1.05
    yield "the witness, for each call", f"{seconds * 1e6:.1f} µs", "at most 10 µs", seconds <= 10e-6


def prepared(ours: matrix.Matrix, name: str) -> envs.Venv:
    with envs.prepare(ours, name) as venv:
        return venv


def disk(ours: matrix.Matrix, folder: Path) -> Iterator[Row]:
    """This repository's environments. FA2 takes hours to build, so external wheels are left out."""
    venvs = []
    for name, environment in ours.environments.items():
        if environment.vary:  # Each release of PyTorch is a copy of its own, whatever the runner does.
            continue
        spec = spec_for(ours, name)
        if environment.external:
            bare = environment.model_copy(update={"external": (), "generation": "none"})
            spec = replace(spec, environment=bare, folder=folder / name)
        with prepare_spec(spec) as venv:
            venvs.append(venv.path)
    together, largest = gigabytes(venvs), max(gigabytes([venv]) for venv in venvs)
    figure = f"{together / largest:.2f} times ({together:.2f} GB against {largest:.2f} GB)"
    measure = f"disk for {len(venvs)} environments over the largest, without FA2's and FA3's wheels"
    yield measure, figure, "at most 1.3", together / largest <= 1.3


def gigabytes(folders: Iterable[Path]) -> float:
    """Hard links count once."""
    stats = (path.lstat() for folder in folders for path in folder.rglob("*"))
    return sum({file.st_ino: file.st_blocks for file in stats}.values()) * 512 / 1e9


def scaling(folder: Path, rounds: int) -> Iterator[Row]:
    for count in (100, 1000):
        suites: dict[str, object] = {f"suite_{number}": suite_in("cpu") for number in range(count)}
        write_project(folder / str(count), {"cpu": {"generation": "none"}}, suites)
    for command in ("check", "plan", "table"):
        attn_qa = (sys.executable, "-m", "attn_qa", command)
        time_of = medians(
            rounds, {f"{command} {n}": partial(run, *attn_qa, cwd=folder / n) for n in ("100", "1000")}
        )
        few, many = time_of.values()
        figure = f"{many / few:.1f} times ({many:.2f} s against {few:.2f} s)"
        yield f"`attn-qa {command}` on 1,000 suites over 100", figure, "at most 12", many / few <= 12


def imports(ours: matrix.Matrix, rounds: int) -> Iterator[Row]:
    """`import attn` loads its modules on first use, so the second statement shows what that costs."""
    for statement in ("import attn", "from attn import attention"):
        code = IMPORTS.format(statement=statement)
        with envs.prepare(ours, "fa4") as venv:
            shares = [float(run(venv.python, "-c", code, cwd=REPOSITORY)) for _ in range(rounds + 1)]
        share = statistics.median(shares[1:])
        yield f"`{statement}` over `import torch`", f"{share:+.1%}", "at most 5%", share <= 0.05


def main() -> None:
    parts = ("overheads", "calls", "disk", "scaling", "imports")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=parts, action="append", help="may be repeated")
    args = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Warm caches include bytecode.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    ours = matrix.load(REPOSITORY / "matrix.yaml")
    envs.home(ours).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=envs.home(ours), prefix="benchmark-") as name:
        folder = Path(name)
        measures = (
            overheads(ours, folder / "overheads", args.rounds),
            calls(folder / "calls"),
            disk(ours, folder / "disk"),
            scaling(folder / "scaling", args.rounds),
            imports(ours, args.rounds),
        )
        rows = [
            row
            for part, found in zip(parts, measures, strict=True)
            if part in (args.only or parts)
            for row in found
        ]
    print("| Measure | Figure | Target | Met |\n| --- | --- | --- | --- |")
    for measure, figure, target, met in rows:
        print(f"| {measure} | {figure} | {target} | {'' if met is None else 'yes' if met else 'no'} |")


if __name__ == "__main__":
    main()
