"""The pytest plugin: it reports what was collected and how each test ended, and credits calls to tests."""

import os

import pytest

from . import attempts, events, hooks, markers
from .collection import Collection
from .outcomes import Attempts, Outcomes

# At import, which is before any conftest.py can start a worker or call a kernel.
_ACTIVE = bool(events.SETTINGS) and attempts.become_pytest()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests() -> None:
    hooks.stay_first()


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "calls(*kernels): fail unless the test called each of these kernels")
    if not _ACTIVE:
        return
    config.pluginmanager.register(Attempts())
    if not events.SETTINGS.get("command"):
        config.pluginmanager.register(markers)
        config.pluginmanager.register(Collection(config))
    # pytest-xdist's workers collect, and its main process hears of every outcome, crashes included.
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Outcomes())
        if junit := events.SETTINGS.get("junit"):
            _ask_for_junit(config, junit)


def _ask_for_junit(config: pytest.Config, ours: str) -> None:
    """pytest writes one report. If the project asks for it too, attn-qa reads the project's."""
    config.option.xmlpath = getattr(config.option, "xmlpath", None) or ours
    events.write("junit", path=os.path.abspath(os.path.expanduser(os.path.expandvars(config.option.xmlpath))))
