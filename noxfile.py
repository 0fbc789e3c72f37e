# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "nox>=2025.5.1", "packaging>=24.2", "pip>=24", "psutil>=6",
#     "pydantic>=2.9", "pyyaml>=6.0.2", "rich>=13", "tomlkit>=0.15", "uv>=0.13",
# ]
# ///
"""One target for each suite of matrix.yaml, and this repository's own. `nox --list` shows them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

# This checkout's attn-qa, whichever one is installed. The list above is its dependencies.
sys.path.insert(0, str(Path(__file__).parent / "qa"))
sys.path.insert(1, str(Path(__file__).parent))  # For benchmarks/.

import attn_qa
from attn_qa import envs, sessions
from benchmarks import generations

MATRIX = attn_qa.register()
# What mypy reads, by the environment that has its imports.
WITHOUT_TORCH = "qa/attn_qa noxfile.py tools benchmarks/runner.py benchmarks/compare_margin.py"
WITH_TORCH = (
    "attn compatibility examples/train_context_parallel.py qa/attn_qa/witness/verify "
    "qa/attn_qa/witness/families qa/attn_qa/witness/fuzzing qa/attn_qa/witness/reading "
    "qa/attn_qa/witness/recorder.py qa/attn_qa/witness/replay benchmarks/slowing.py "
    "examples/own_kernel/sliding.py examples/own_kernel/readers.py "
    "examples/silent_fault.py benchmarks/witness_overhead.py benchmarks/transformers_speed.py "
    "benchmarks/witness_jobs.py benchmarks/planted_faults.py "
    "benchmarks/decoding_batches.py benchmarks/decoding_contenders.py benchmarks/decoding_speed.py "
    "benchmarks/preferences.py benchmarks/cp_efficiency.py benchmarks/cp_replay.py"
)
# By suite: the folders whose tests build no venv and compile nothing.
FAST_TESTS = {
    "l0_qa": "tests/qa/matrix tests/qa/gate tests/qa/ci/github tests/qa/report tests/qa/released",
    "l0_cpu": (
        "tests/attention/api tests/attention/backends/host tests/attention/compat/host "
        "tests/attention/execution tests/attention/selection tests/attention/spec "
        "tests/qa/witness/families tests/qa/witness/verify"
    ),
}
# `tests` runs the other targets two at a time. These fill two cores, and some of their tests have deadlines.
RUN_ALONE = ("l0_cpu", "l0_qa")


@nox.session(venv_backend="none", default=False)
def lint(session: nox.Session) -> None:
    """Check style, types, the workflow, and that every generated file is up to date."""
    with (
        sessions.reporting_errors(session),
        envs.prepare(MATRIX, "qa") as qa,
        envs.prepare(MATRIX, "cpu") as cpu,
    ):
        tool = qa.path / "bin"
        session.run(tool / "ruff", "check")
        session.run(tool / "ruff", "format", "--check")
        session.run(tool / "lint-imports", "--no-cache")
        session.run(tool / "attn-qa", "check")
        session.run(tool / "attn-qa", "lock", "--check")
        session.run(tool / "attn-qa", "schema", "--check", "qa/matrix.schema.json")
        session.run(tool / "attn-qa", "generate", "--check")
        session.run(cpu.python, "-m", "attn.backends.table", "--check", "docs/reference/backends.md")
        session.run(qa.python, "tools/api_reference.py", "--check")
        session.run(qa.python, "tools/libraries_page.py", "--check")
        session.run(qa.python, "tools/known_faults_page.py", "--check")
        session.run(qa.python, "tools/bad_stacks.py", "--check")
        session.run(tool / "pytest", "-q", "tests/qa/report/test_manual.py")  # Docs alone make no suite due.
        session.run(tool / "zizmor", "--offline", ".github/workflows")
        session.run(qa.python, "tools/actionlint.py")
        for venv, sources in ((qa, WITHOUT_TORCH), (cpu, WITH_TORCH)):
            cache = f"--cache-dir=.mypy_cache/{venv.path.name}"
            session.run(tool / "mypy", cache, "--python-executable", venv.python, *sources.split())


@nox.session(venv_backend="none", default=False, requires=["lint"])
def quick(session: nox.Session) -> None:
    """Lint, then run the fast tests."""
    for suite, paths in FAST_TESTS.items():
        session.notify(suite, paths.split())


@nox.session(venv_backend="none", default=False)
def tests(session: nox.Session) -> None:
    """Lint, and run every suite that needs no GPU and guards pull requests."""
    suites = [suite for suite in MATRIX.suites.values() if not MATRIX.needs_gpu(suite)]
    names = ["lint", *(each.name for each in suites if "pull_request" in MATRIX.when(each))]
    paired = [name for name in names if name not in RUN_ALONE]
    alone = [name for name in names if name in RUN_ALONE]
    passed: dict[str, bool] = {}
    for group, at_once in ((paired, 2), (alone, 1)):
        with ThreadPoolExecutor(at_once) as pool:
            passed.update(zip(group, pool.map(lambda name: run_apart(session, name), group), strict=True))
    if failed := [name for name in names if not passed[name]]:
        session.error(f"did not pass: {', '.join(failed)}")


def run_apart(session: nox.Session, name: str) -> bool:
    """Run a target in a nox of its own. Its output comes whole at its end, so that two never mix."""
    options = ["--install-only"] if session._runner.global_config.install_only else []
    command = [sys.executable, "-m", "nox", "-f", __file__, "-s", name, *options, "--", *session.posargs]
    variables = os.environ | {
        "OMP_NUM_THREADS": "1",  # On shared cores, torch's threads spin while they wait for each other.
        "PYTHONDONTWRITEBYTECODE": "",  # Or each of lint's programs compiles its imports anew.
    }
    session.log(f"Starting {name}")
    done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    sys.stdout.buffer.write(done.stdout)
    sys.stdout.buffer.flush()
    return done.returncode == 0


@nox.session(venv_backend="none", default=False)
def bench(session: nox.Session) -> None:
    """Benchmark attn with each generation that this GPU supports, and draw one chart."""
    with sessions.reporting_errors(session):
        generations.run(MATRIX, session.posargs)


@nox.session(venv_backend="none", default=False)
def compatibility(session: nox.Session) -> None:
    """Measure which FA4, CUTLASS DSL and quack releases work together, and check the guard against that."""
    with sessions.reporting_errors(session), envs.prepare(MATRIX, "qa") as qa:
        session.run(qa.python, "-m", "compatibility", *session.posargs)
