"""Report what pytest collected and how each test ended, as it happens."""

import os
import re
import traceback
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from . import events

_MESSAGE_LENGTH = 2000
# pytest does not say who deselects, so its functions are known by name. Others get the bare reason.
_DESELECTORS = {"deselect_by_mark": ("-m", "markexpr"), "deselect_by_keyword": ("-k", "keyword")}


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Collection(config))
    # pytest-xdist's workers collect, and its main process hears of every outcome, crashes included.
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Outcomes())


class _Collection:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._items: list[pytest.Item] = []
        self._reasons: dict[pytest.Item, str] = {}

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items.append(item)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_ignore_collect(self, collection_path: Path) -> Generator[None, Any, None]:
        ignored = (yield).get_result()
        if not ignored or not any(map(collection_path.is_relative_to, events.SETTINGS["test_paths"])):
            return
        patterns = self._config.getini("python_files")
        for file in _python_files(collection_path):
            if any(map(file.match, patterns)):
                name = file.relative_to(events.SETTINGS["root"]).as_posix()
                events.write("deselected", tests=[name], reason="ignored at collection")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            _write_report(report)

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code.co_name in _DESELECTORS:
                flag, option = _DESELECTORS[frame.f_code.co_name]
                reason = f"deselected by {flag} {self._config.getoption(option)}"
                self._reasons.update(dict.fromkeys(items, reason))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        events.write("collected", tests=[item.nodeid for item in session.items])
        # A conftest.py can drop tests without telling pytest, so compare the lists.
        kept = set(session.items)
        dropped: dict[str, list[str]] = {}
        for item in self._items:
            if item not in kept:
                dropped.setdefault(self._reasons.get(item, "deselected"), []).append(item.nodeid)
        if self._config.getoption("lf", False):  # It leaves tests out before any hook hears of them.
            dropped["deselected by --last-failed"] = ["(those that passed before)"]
        for reason, tests in dropped.items():
            events.write("deselected", tests=tests, reason=reason)


def _python_files(path: Path) -> Iterator[Path]:
    """Hidden folders and venvs hold other people's tests."""
    if path.suffix == ".py":
        yield path
    for folder, children, files in os.walk(path):
        if os.path.basename(folder).startswith(".") or "pyvenv.cfg" in files:
            children.clear()
        else:
            yield from (Path(folder, name) for name in files if name.endswith(".py"))


class _Outcomes:
    def pytest_runtest_logstart(self, nodeid: str) -> None:
        events.write("started", test=nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        _write_report(report)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(excinfo.value, pytest.exit.Exception):
            events.write("exit", reason=str(excinfo.value))

    def pytest_unconfigure(self) -> None:
        events.write("finished")


def _write_report(report: pytest.TestReport | pytest.CollectReport) -> None:
    fields: dict[str, Any] = {"outcome": report.outcome}
    if report.failed:
        fields |= _failure(report)
    elif report.skipped and hasattr(report, "wasxfail"):
        fields |= {"outcome": "xfailed", "reason": f"xfail: {report.wasxfail}".strip()}
    elif report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        fields["reason"] = reason.removeprefix("Skipped: ")
    events.write("report", test=report.nodeid, phase=report.when, **fields)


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
