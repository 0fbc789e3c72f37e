"""Act on torch, pytest and each kernel's module as soon as it has been imported."""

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
    def __init__(self, actions: dict[str, list[Action]]) -> None:
        self._actions = actions

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.has_location:
                    spec.loader = _NotifyingLoader(spec.loader, self._actions[name])  # type: ignore[assignment]
                return spec
        return None


def install() -> None:
    watched = entries.watched()
    actions: dict[str, list[Action]] = defaultdict(list)
    actions["torch"].append(functools.partial(_watch_torch, [each for each in watched if each.is_operator]))
    for name in {each.owner for each in watched if not each.is_operator}:
        own = [each for each in watched if each.owner == name and not each.is_operator]
        actions[name].append(functools.partial(_watch_module, own))
    if SETTINGS.get("command"):
        actions["_pytest.config"].append(_join_pytest)
    if "python_path" in SETTINGS:
        actions["subprocess"].append(children.follow)
    sys.meta_path.insert(0, _Finder(dict(actions)))
    for name in actions.keys() & sys.modules.keys():  # Another .pth file came first.
        for action in actions[name]:
            action(sys.modules[name])


def stay_first() -> None:
    """pytest and some editable installs put a finder first, which could import a kernel unseen."""
    sys.meta_path.sort(key=lambda finder: not isinstance(finder, _Finder))


def _watch_torch(watched: list[entries.Entry], torch: Any) -> None:
    from . import operators

    stay_first()
    operators.watch_extensions(torch, [each for each in watched if each.owner != "aten"])
    tensors.torch = torch
    ranks.distributed = torch.distributed if torch.distributed.is_available() else None
    if ranks.distributed:
        _watch_process_groups(torch.distributed.distributed_c10d)
    if own := [each for each in watched if each.owner == "aten"]:
        operators.watch_pytorch(torch, own)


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


def _watch_module(watched: list[entries.Entry], module: Any) -> None:
    from . import functions

    functions.watch(module, watched)


def _join_pytest(config: Any) -> None:
    """Not through PYTEST_PLUGINS: a pytest that lost our path would then fail to start."""
    config.default_plugins += (f"{__package__}.pytest_plugin",)
