"""Report how each test ended, as it happens, and say which attempt at it is under way."""

import os
import re
from collections.abc import Generator
from typing import Any

import pytest

from . import attempts, cuda, events, surroundings

_MESSAGE_LENGTH = 2000


class Attempts:
    """Runs where the tests do. It sees each failure before a plugin that reruns tests can hide it."""

    def __init__(self) -> None:
        self._number = 0

    def _begin(self, test: str) -> None:
        self._number = next(attempts.numbers)
        events.write("attempt", attempt=attempts.label(self._number), test=test)
        attempts.current[0] = self._number

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, Any, None]:
        attempts.current[1] = attempts.BODY
        self._begin(item.nodeid)
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, None]:
        """A fixture that every test gets is where projects probe for a kernel. It is no test's own work."""
        phase, scope = attempts.current[1], fixturedef.scope
        if scope in ("session", "package") or (scope == "module" and getattr(fixturedef, "_autouse", False)):
            attempts.current[1] = attempts.SHARED_FIXTURE
        yield
        attempts.current[1] = phase

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, Any, None]:
        attempts.current[1] = attempts.TEARDOWN
        if kernels := [str(name) for marker in item.iter_markers("calls") for name in marker.args or [""]]:
            events.write("requires", test=item.nodeid, kernels=kernels)
        cuda.report_contexts()
        yield
        attempts.current[0] = 0

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, None]:
        if not (yield).get_result().failed:
            return
        xfail = isinstance(getattr(call.excinfo, "value", None), pytest.xfail.Exception)
        expected = xfail or item.get_closest_marker("xfail") is not None
        events.write("attempt failed", attempt=attempts.label(self._number), expected=expected)
        if attempts.current[0]:  # The next subtest, or a rerun, goes on from here.
            self._begin(item.nodeid)


class Observer:
    """Runs where the tests do, for a report that `attn-qa init --from` can read."""

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, None]:
        before = cuda.allocations()
        yield
        if cuda.allocations() != before:
            events.write("used gpu", attempt=attempts.label(attempts.current[0]))

    def pytest_sessionfinish(self) -> None:
        surroundings.report()


class Outcomes:
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config = session.config
        folder = config.invocation_params.dir
        events.write(
            "testing",
            root=str(config.rootpath),
            arguments=list(map(str, config.invocation_params.args)),
            named=list(map(str, config.option.file_or_dir)),
            paths=[os.path.join(folder, path) for path in config.args],
        )

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        events.write("started", test=nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        write_report(report)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(excinfo.value, pytest.exit.Exception):
            events.write("exit", reason=str(excinfo.value))


def write_report(report: pytest.TestReport | pytest.CollectReport) -> None:
    fields: dict[str, Any] = {"outcome": report.outcome, "seconds": getattr(report, "duration", 0)}
    if report.failed:
        fields |= _failure(report)
    elif report.skipped and hasattr(report, "wasxfail"):
        fields |= {"outcome": "xfailed", "reason": f"xfail: {report.wasxfail}".strip()}
    elif report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        fields["reason"] = reason.removeprefix("Skipped: ")
    phase = "subtest" if type(report).__name__.lower() == "subtestreport" else report.when
    events.write("report", test=report.nodeid, phase=phase, **fields)


def _failure(report: pytest.TestReport | pytest.CollectReport) -> dict[str, Any]:
    text, file = report.longreprtext, report.nodeid.partition("::")[0]
    # The traceback's last line in the test's own file: deeper ones are in libraries or shared helpers.
    lines = re.findall(re.escape(file) + r'(?::|", line )(\d+)', text) if file else []
    defined = report.location[1] if isinstance(report, pytest.TestReport) else None
    line = int(lines[-1]) if lines else None if defined is None else defined + 1
    crash = getattr(report.longrepr, "reprcrash", None)
    errors = "\n".join(re.findall(r"^E {3}(.*)", text, re.MULTILINE))
    message = crash.message[:_MESSAGE_LENGTH] if crash else (errors or text)[-_MESSAGE_LENGTH:]
    return {"file": file or None, "line": line, "message": message}
