"""Watch a module's entry points: functions, methods and Triton kernels."""

import functools
import inspect
from types import FunctionType
from typing import Any

from . import origins, untraced
from .calls import EntryPoint, entry_point, report_fault
from .entries import Entry


def watch(module: Any, entry: Entry) -> None:
    try:
        _wrap(module, entry)
    except Exception as error:
        # A built-in family lists the names of all its releases, and no release has them all.
        if not (isinstance(error, AttributeError) and entry.built_in):
            report_fault(f"{entry.owner}:{entry.attribute}", error)


def _wrap(module: Any, entry: Entry) -> None:
    *path, name = entry.attribute.split(".")
    holder = functools.reduce(getattr, path, module)
    function = getattr(holder, name)
    origin = functools.partial(origins.of_module, module, entry.distributions)
    point = entry_point(entry, f"{module.__name__}:{entry.attribute}", function, origin)
    if point.family and point.family.wrap:
        point.family.wrap(holder, name, point)
    elif hasattr(function, "run") and hasattr(function, "__getitem__"):
        _wrap_triton(function, point)
    else:
        setattr(holder, name, _wrapped(holder, name, point, traceable=not entry.built_in))


def _wrapped(holder: Any, name: str, point: EntryPoint, *, traceable: bool) -> Any:
    """A method is bound as it was before."""
    function, declared = getattr(holder, name), inspect.getattr_static(holder, name, None)
    if isinstance(declared, classmethod):
        point.function = declared.__func__
        return classmethod(point.wrap(declared.__func__, traceable=traceable))
    wrapped = point.wrap(function, traceable=traceable and inspect.isfunction(function))
    takes_self = isinstance(declared, (FunctionType, functools.partialmethod))
    return staticmethod(wrapped) if inspect.isclass(holder) and not takes_self else wrapped


def _wrap_triton(kernel: Any, point: EntryPoint) -> None:
    """`kernel[grid](...)` calls `run`, as does a warm-up, which only compiles."""
    run = kernel.run

    def witnessed(*args: Any, **kwargs: Any) -> Any:
        return run(*args, **kwargs) if kwargs.get("warmup") else point.call(run, args, kwargs)

    untraced.hide(witnessed)
    kernel.run = witnessed
