"""The pytest plugin: it reports what was collected and how each test ended, and credits calls to tests."""

import os
from collections.abc import Generator
from typing import Any

import pytest

from . import attempts, events, hooks, markers
from .collection import Collection
from .outcomes import Attempts, Observer, Outcomes

_SESSION_VARIABLE = "ATTN_QA_PYTEST_SESSION"
# pytest-xdist's workers collect, and its main process hears of every outcome, crashes included.
_IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ and attempts.label(0) is not None
# At import, which is before any conftest.py can start a worker or call a kernel.
_MAY_REPORT = bool(events.SETTINGS) and attempts.become_pytest()


def _reports() -> bool:
    """A pytest that a test has started is part of that test."""
    return _MAY_REPORT and not attempts.current[0]


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests() -> None:
    """The session begins this early, so that one which a conftest.py stops is known to have begun."""
    hooks.stay_first()
    if _reports():
        if not _IS_WORKER:
            os.environ[_SESSION_VARIABLE] = os.urandom(8).hex()
        events.session = os.environ[_SESSION_VARIABLE]
        events.write("pytest")


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_cmdline_main() -> Generator[None, Any, None]:
    """A script that runs pytest may drop its exit status."""
    reports = _reports() and not _IS_WORKER
    outcome = yield
    if reports and not outcome.excinfo:
        events.write("finished", status=int(outcome.get_result() or 0))


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "calls(*kernels): fail unless the test called each of these kernels")
    if not _reports():
        return
    config.pluginmanager.register(Attempts())
    if not _IS_WORKER:
        config.pluginmanager.register(Outcomes())
    if events.SETTINGS.get("suite"):
        config.pluginmanager.register(markers)
        config.pluginmanager.register(Collection(config))
        if not _IS_WORKER:
            _ask_for_junit(config)
    elif events.SETTINGS.get("observe"):
        config.pluginmanager.register(Collection(config))
        config.pluginmanager.register(Observer())


def _ask_for_junit(config: pytest.Config) -> None:
    """pytest writes one report. If the project asks for it too, attn-qa reads the project's."""
    ours = os.path.join(events.FOLDER, f"{events.session}.xml")
    config.option.xmlpath = getattr(config.option, "xmlpath", None) or ours
    events.write("junit", path=os.path.abspath(os.path.expanduser(os.path.expandvars(config.option.xmlpath))))
