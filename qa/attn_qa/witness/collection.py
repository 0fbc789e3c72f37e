"""Report what pytest collected and what it left out, and keep this shard's tests."""

import os
import re
import sys
import traceback
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from . import events, scripts, shards
from .definitions import Definitions
from .events import SETTINGS
from .outcomes import write_report

# pytest does not say who deselects, so its functions are known by name. Others get the bare reason.
_DESELECTORS = {"deselect_by_mark": ("-m", "markexpr"), "deselect_by_keyword": ("-k", "keyword")}
# The options for the group and for the number of groups: pytest-split, pytest-shard, pytest-test-groups.
_SPLITTERS = (("group", "splits"), ("shard_id", "num_shards"), ("test-group", "test-group-count"))
_USUAL_FILES = ("test_*.py", "*_test.py")
_DEFINES_A_TEST = re.compile(rb"^\s*(async +)?def +test", re.MULTILINE)


class Collection:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._items: list[pytest.Item] = []
        self._modules: dict[str, pytest.Module] = {}
        self._not_read: set[str] = set()  # The files that were skipped, or failed, at collection.
        self._reasons: dict[pytest.Item, str] = {}
        self._other_shards: set[pytest.Item] = set()

    def _asked_for(self, *, whole: bool = False) -> list[Path]:
        """The paths among pytest's arguments. With `whole`, not those that only a test id names."""
        folder = self._config.invocation_params.dir
        paths = (word.partition("::")[0] for word in self._config.args if not (whole and "::" in word))
        return [Path(os.path.abspath(folder / path)) for path in paths]

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items.append(item)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_ignore_collect(self, collection_path: Path) -> Generator[None, Any, None]:
        ignored = (yield).get_result()
        owned = self._asked_for()
        if not any(map(collection_path.is_relative_to, owned)) or not (ignored or collection_path.is_file()):
            return
        patterns = self._config.getini("python_files")
        for file in _python_files(collection_path):
            if any(map(file.match, patterns)):
                reason = "ignored at collection" if ignored else None
            else:
                usual = any(map(file.match, _USUAL_FILES)) and _DEFINES_A_TEST.search(file.read_bytes())
                reason = "ignored at collection by python_files" if usual and file not in owned else None
            if reason:
                events.write("deselected", tests=[os.path.relpath(file, SETTINGS["root"])], reason=reason)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Module):
            self._modules[collector.nodeid] = collector

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            write_report(report)
            self._not_read.add(report.nodeid.partition("::")[0])

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code.co_name in _DESELECTORS:
                flag, option = _DESELECTORS[frame.f_code.co_name]
                reason = f"deselected by {flag} {self._config.getoption(option)}"
                self._reasons.update(dict.fromkeys(items, reason))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, None]:
        yield
        if shard := SETTINGS.get("shard"):
            ids = {item.nodeid for item in items}
            own = shards.share(ids, SETTINGS["durations"], *shard)
            self._other_shards = {item for item in items if item.nodeid not in own}
            items[:] = [item for item in items if item.nodeid in own]
            events.write("shard", collection=shards.fingerprint(ids), collected=len(ids))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        files = [str(module.path) for module in self._whole_modules()]
        events.write("collected", tests=[item.nodeid for item in session.items], files=files)
        # A conftest.py can drop tests without telling pytest, so compare the lists.
        kept = set(session.items) | self._other_shards
        dropped: dict[str, list[str]] = {}
        for item in self._items:
            if item not in kept:
                dropped.setdefault(self._reasons.get(item, "deselected"), []).append(item.nodeid)
        if self._config.getoption("lf", False):  # It leaves tests out before any hook hears of them.
            dropped["deselected by --last-failed"] = ["(those that passed before)"]
        else:
            for test, reason in self._never_collected():
                dropped.setdefault(reason, []).append(test)
        for reason, tests in dropped.items():
            events.write("deselected", tests=tests, reason=reason)
        self._note_split()

    def _whole_modules(self) -> list[pytest.Module]:
        whole = self._asked_for(whole=True)
        return [module for module in self._modules.values() if any(map(module.path.is_relative_to, whole))]

    def _never_collected(self) -> Iterator[tuple[str, str]]:
        definitions = Definitions(self._items)
        for module in self._whole_modules():
            # A plugin's own kind of module, such as one of doctests, collects other things.
            if type(module) is pytest.Module and module.nodeid not in self._not_read:
                yield from definitions.left_out(module)

    def _note_split(self) -> None:
        options = vars(self._config.option)
        for group, groups in ((options.get(one), options.get(other)) for one, other in _SPLITTERS):
            if type(group) is int and type(groups) is int and groups > 1:
                whole = [options["markexpr"], options["keyword"], *(item.nodeid for item in self._items)]
                events.write("split", collection=shards.fingerprint(whole), group=group, groups=groups)

    def pytest_sessionfinish(self) -> None:
        """The files that decided this run, which the commit must hold."""
        plugins = (
            getattr(plugin, "__dict__", {}).get("__file__")
            for plugin in self._config.pluginmanager.get_plugins()
        )
        settings = [file for file in plugins if file and file.endswith("conftest.py")]
        settings += [str(self._config.inipath)] if self._config.inipath else []
        events.write(
            "files",
            settings=[file for file in settings if not file.startswith(sys.prefix)],
            modules=scripts.imported_files(),
        )


def _python_files(path: Path) -> Iterator[Path]:
    """Hidden folders and venvs hold other people's tests."""
    if path.suffix == ".py":
        yield path
    for folder, children, files in os.walk(path):
        if os.path.basename(folder).startswith(".") or "pyvenv.cfg" in files:
            children.clear()
        else:
            yield from (Path(folder, name) for name in files if name.endswith(".py"))
