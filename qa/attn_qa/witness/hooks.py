"""Act on torch, pytest and each kernel's module as soon as it has been imported."""

import fnmatch
import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from . import children, entries, events, ranks, tensors
from .events import SETTINGS

Action = Callable[[Any], None]


class _NotifyingLoader:
    def __init__(self, loader: Any, actions: list[Action]) -> None:
        self._loader, self._actions = loader, actions

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for action in self._actions:
            try:
                action(module)
            except Exception as error:  # Such as a stub that only calls itself torch.
                from .calls import report_fault

                report_fault(module.__name__, error)


class _Finder:
    """A name with a `*` is a pattern."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Action]] = defaultdict(list)
        self.patterns: dict[str, list[Action]] = defaultdict(list)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        actions = self.actions.get(name, [])
        for pattern, its_actions in self.patterns.items():
            if fnmatch.fnmatchcase(name, pattern):
                actions = actions + its_actions
        if not actions:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.has_location:
                    spec.loader = _NotifyingLoader(spec.loader, actions)  # type: ignore[assignment]
                return spec
        return None


_finder = _Finder()


def install() -> None:
    watched = entries.watched()
    sys.meta_path.insert(0, _finder)
    after_import("torch", functools.partial(_watch_torch, [each for each in watched if each.is_operator]))
    for entry in watched:
        if not entry.is_operator:
            after_import(entry.loaded_by or entry.owner, functools.partial(_watch_entry, entry))
    if SETTINGS.get("command"):
        after_import("_pytest.config", _join_pytest)
    if "python_path" in SETTINGS:
        after_import("subprocess", children.follow)


def after_import(name: str, action: Action) -> None:
    (_finder.patterns if "*" in name else _finder.actions)[name].append(action)
    if name in sys.modules:  # Another .pth file came first.
        action(sys.modules[name])


def stay_first() -> None:
    """pytest and some editable installs put a finder first, which could import a kernel unseen."""
    sys.meta_path.sort(key=lambda finder: not isinstance(finder, _Finder))


def _watch_torch(watched: list[entries.Entry], torch: Any) -> None:
    from . import graphs, operators, untraced

    stay_first()
    untraced.begin(torch)
    operators.watch_extensions(torch, [each for each in watched if each.owner != "aten"])
    tensors.torch = torch
    ranks.distributed = torch.distributed if torch.distributed.is_available() else None
    if ranks.distributed:
        _watch_process_groups(torch.distributed.distributed_c10d)
    if own := [each for each in watched if each.owner == "aten"]:
        operators.watch_pytorch(torch, own)
    graphs.watch(torch)


def _watch_process_groups(c10d: Any) -> None:
    """A spawned process becomes a rank after it has started, and may then call nothing."""
    set_default = c10d._update_default_pg

    @functools.wraps(set_default)
    def set_and_report(group: Any) -> None:
        set_default(group)
        number, size = ranks.rank()
        if size:
            events.write("joined", rank=number, world=size)

    c10d._update_default_pg = set_and_report


def _watch_entry(entry: entries.Entry, module: Any) -> None:
    from . import functions

    functions.watch(sys.modules[entry.owner] if entry.loaded_by else module, entry)


def _join_pytest(config: Any) -> None:
    """Not through PYTEST_PLUGINS: a pytest that lost our path would then fail to start."""
    config.default_plugins += (f"{__package__}.pytest_plugin",)
