"""Watch a module's entry points: functions, methods, Triton kernels and cuDNN graphs."""

import functools
import inspect
import weakref
from typing import Any

from . import origins
from .calls import EntryPoint, entry_point, report_fault
from .entries import Entry
from .events import SETTINGS

_graphs: weakref.WeakKeyDictionary[Any, EntryPoint] = weakref.WeakKeyDictionary()


def watch(module: Any, entries: list[Entry]) -> None:
    for entry in entries:
        try:
            _wrap(module, entry)
        except Exception as error:
            # A built-in family lists the names of all its releases, and no release has them all.
            if not (isinstance(error, AttributeError) and SETTINGS["kernels"][entry.kernel]["built_in"]):
                report_fault(f"{entry.owner}:{entry.attribute}", error)


def _wrap(module: Any, entry: Entry) -> None:
    *path, name = entry.attribute.split(".")
    holder = functools.reduce(getattr, path, module)
    function, family = getattr(holder, name), SETTINGS["kernels"][entry.kernel]
    origin = functools.partial(origins.of_module, module, entry.distributions)
    point = entry_point(entry, f"{entry.owner}:{entry.attribute}", function, origin)
    if family["arguments"] == "cudnn":
        _wrap_graph(holder, name, point)
    elif hasattr(function, "run") and hasattr(function, "__getitem__"):
        _wrap_triton(function, point)
    else:
        wrapped = point.wrap(function, traceable=not family["built_in"] and inspect.isfunction(function))
        takes_self = inspect.isfunction(inspect.getattr_static(holder, name, None))
        setattr(
            holder, name, staticmethod(wrapped) if inspect.isclass(holder) and not takes_self else wrapped
        )


def _wrap_triton(kernel: Any, point: EntryPoint) -> None:
    """`kernel[grid](...)` calls `run`, as does a warm-up, which only compiles."""
    run = kernel.run

    def witnessed(*args: Any, **kwargs: Any) -> Any:
        return run(*args, **kwargs) if kwargs.get("warmup") else point.call(run, args, kwargs)

    kernel.run = witnessed


def _wrap_graph(graph_class: Any, node: str, point: EntryPoint) -> None:
    """A cuDNN graph is attention only if it was given an attention node."""
    add_node = getattr(graph_class, node)

    @functools.wraps(add_node)
    def noted(graph: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = add_node(graph, *args, **kwargs)
        _graphs[graph] = point
        return outputs

    setattr(graph_class, node, noted)
    for name in ("execute", "execute_plan_at_index"):
        execute = getattr(graph_class, name, None)
        if execute and not hasattr(execute, "is_witnessed"):
            setattr(graph_class, name, _executing(execute))


def _executing(execute: Any) -> Any:
    @functools.wraps(execute)
    def witnessed(graph: Any, *args: Any, **kwargs: Any) -> Any:
        point = _graphs.get(graph)
        return point.call(execute, (graph, *args), kwargs) if point else execute(graph, *args, **kwargs)

    witnessed.is_witnessed = True  # type: ignore[attr-defined]
    return witnessed
