"""The nox targets. attn-qa builds the venvs itself: nox would make one for each target."""

import atexit
import contextlib
import gc
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import nox

from attn_qa import cli, masking
from attn_qa.errors import QaError
from attn_qa.matrix import Matrix, Suite, load
from attn_qa.process import guarded_output, say
from attn_qa.report.text import printable
from attn_qa.run import hardware

_INSTALLED = "installed, with no test run"
_SUCCESSES = ("passed", _INSTALLED)


def register_sessions(path: Path) -> Matrix:
    atexit.register(gc.freeze)  # Or Python's last collections add a tenth to what a warm suite costs.
    masking.learn_variables(os.environ)
    masking.learn_command(sys.argv)
    logging.getLogger("nox").addFilter(_mask_log)
    try:
        matrix = load(path)
    except QaError as error:
        raise SystemExit(printable(f"attn-qa: {error}")) from None
    for suite in matrix.suites.values():
        _register_suite(matrix, suite)

    @nox.session(venv_backend="none")
    def here(session: nox.Session) -> None:
        """Run every suite that this machine can, then list the rest."""
        machine = hardware.detect()
        run_suites(
            session,
            matrix,
            [
                name
                for name in hardware.runnable(matrix, machine)
                if not _driver_needed(matrix, matrix.suites[name], machine)
            ],
            machine,
        )

    @nox.session(venv_backend="none", default=False)
    def table(session: nox.Session) -> None:
        """Write the suite ownership table."""
        if cli.main(["table", "--matrix", str(matrix.path), *session.posargs]):
            session.error()

    return matrix


def _mask_log(record: logging.LogRecord) -> bool:
    """nox logs commands, and the traceback of a target that raises."""
    record.msg, record.args = masking.mask(record.getMessage()), ()
    if record.exc_info:
        record.exc_text = printable("".join(traceback.format_exception(*record.exc_info)).rstrip())
    return True


def _register_suite(matrix: Matrix, suite: Suite) -> None:
    def target(session: nox.Session) -> None:
        status = _status(session, matrix, suite)
        if status not in _SUCCESSES:
            session.error(status)

    generation = matrix.generation(suite)
    target.__doc__ = f"{suite.level}, generation {generation}, on {' and '.join(suite.architectures)}."
    tags = [suite.level, generation, "gpu" if matrix.needs_gpu(suite) else "cpu"]
    nox.session(name=suite.name, venv_backend="none", default=False, tags=tags)(target)


def run_suites(
    session: nox.Session, matrix: Matrix, names: list[str], machine: hardware.Machine | None = None
) -> None:
    """Run them all, whatever fails. With `machine`, also say why it cannot run the others."""
    lines = {name: _status(session, matrix, matrix.suites[name]) for name in names}
    failed = [name for name, status in lines.items() if status not in _SUCCESSES]
    if machine:
        say(f"\nThis machine has {machine}.")
        for name, suite in matrix.suites.items():
            if name not in lines:
                gpu = hardware.needs(suite, hardware.architectures_of(matrix, suite))
                lines[name] = f"not run: needs {_driver_needed(matrix, suite, machine) or gpu}"
    width = max(map(len, lines), default=0)
    say("\n".join(f"{name:{width}}  {status}" for name, status in lines.items()))
    if failed or not names:
        session.error(f"did not pass: {', '.join(failed)}" if failed else "no suite can run here")


def _driver_needed(matrix: Matrix, suite: Suite, machine: hardware.Machine) -> str | None:
    """Only if the driver is too old for every variant."""
    from attn_qa.run.driver import too_old

    placement = hardware.place(suite, hardware.architectures_of(matrix, suite), machine)
    driver = placement.machine.driver if placement else None
    needs = [too_old(matrix.for_variant(variant), suite, driver) for variant in matrix.variants(suite)]
    return needs[0] if all(needs) else None


def _status(session: nox.Session, matrix: Matrix, suite: Suite) -> str:
    # Late, so that `nox --list` is quick.
    from attn_qa.ci.github.annotations import checked_out_commit, commands_stopped
    from attn_qa.run.jobs import install_suite, run_jobs

    options = session._runner.global_config
    # nox only warns when it is told to use another Python for a target that has no venv of nox's making.
    if wanted := options.extra_pythons:
        session.error(f"cannot use Python {', '.join(wanted)}: set the environment's `python` in the matrix")
    with reporting_errors(session), guarded_output(), commands_stopped():
        if options.install_only:
            install_suite(matrix, suite)
            return _INSTALLED
        return run_jobs(matrix, suite, session.posargs, checked_out_commit())


@contextlib.contextmanager
def reporting_errors(session: nox.Session) -> Iterator[None]:
    """Fail `session` with the message alone, where nox would print a traceback."""
    try:
        yield
    except (QaError, OSError) as error:
        session.error(printable(str(error)))
