"""Watch torch operators: PyTorch's own attention, and those that extensions register."""

import fnmatch
import functools
import sys
from typing import Any

from . import origins, untraced
from .calls import entry_point, local, report_compiled, report_fault
from .entries import Entry

_libraries: list[Any] = []  # A registration lasts as long as its library object.


def watch_extensions(torch: Any, entries: list[Entry]) -> None:
    """Wrap each operator when Python first asks for it. It stays the object that torch keeps in tables."""
    look_up = torch._ops._OpNamespace.__getattr__

    @functools.wraps(look_up)
    def look_up_and_wrap(namespace: Any, name: str) -> Any:
        packet = look_up(namespace, name)
        for entry in entries:
            if entry.attribute == name and fnmatch.fnmatchcase(namespace.name, entry.owner):
                try:
                    _wrap(packet, namespace.name, entry)
                except Exception as error:
                    report_fault(f"{namespace.name}::{name}", error)
        return packet

    untraced.hide(look_up_and_wrap)
    torch._ops._OpNamespace.__getattr__ = look_up_and_wrap


def _wrap(packet: Any, namespace: str, entry: Entry) -> None:
    overloads = [getattr(packet, name) for name in packet.overloads()]
    origin = functools.partial(origins.of_namespace, namespace, entry.distributions)
    for operator, overload in [(packet, overloads[0]), *zip(overloads, overloads, strict=True)]:
        point = entry_point(entry, f"{namespace}::{entry.attribute}", overload, origin)
        operator._op = point.wrap(operator._op, traceable=True)


def watch_pytorch(torch: Any, entries: list[Entry]) -> None:
    """C++ calls these, so only the dispatcher can show them."""
    _libraries.append(torch.library.Library("aten", "IMPL"))
    for entry in entries:
        name, _, overload = entry.attribute.partition(".")
        packet = getattr(torch.ops.aten, name, None)
        if operator := getattr(packet, overload or "default", None):  # Older releases lack some.
            try:
                _register(torch, operator, entry)
            except Exception as error:
                report_fault(f"aten::{entry.attribute}", error)


def _register(torch: Any, operator: Any, entry: Entry) -> None:
    keys = torch._C.DispatchKey
    origin = {
        "file": torch.__file__,
        "package": "torch",
        "version": str(torch.__version__),
        "installed": True,
    }
    point = entry_point(entry, f"aten::{entry.attribute}", operator, lambda: origin)
    kernel, redispatch = entry.kernel, operator._handle.redispatch_boxed
    below = torch._C._dispatch_keyset_full_after(keys.BackendSelect)

    # Every call passes BackendSelect, where these operators have no kernel that ours would replace.
    def before_the_backend(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if local.thread.inside == kernel:  # PyTorch's attention operators call each other.
            return redispatch(keyset & below, *args, **kwargs)
        return point.call(functools.partial(redispatch, keyset & below), args, kwargs)

    untraced.hide(before_the_backend)
    _libraries[-1].impl(operator, before_the_backend, "BackendSelect", with_keyset=True)
    if operator.has_kernel_for_dispatch_key(keys.CompositeImplicitAutograd):
        # Outside inference mode it is taken apart at autograd's level, and never gets that far.
        parts = functools.partial(operator._op_dk, keys.CompositeImplicitAutograd)

        def before_it_is_taken_apart(*args: Any, **kwargs: Any) -> Any:
            if _is_joining_a_graph():
                report_compiled(entry.kernel)
            return point.call(parts, args, kwargs)

        untraced.hide(before_it_is_taken_apart, _is_joining_a_graph)
        for key in ("AutogradCPU", "AutogradCUDA"):
            _libraries[-1].impl(operator, before_it_is_taken_apart, key)


def _is_joining_a_graph() -> bool:
    """Dynamo tries each of the user's operations on fake tensors, and none of Inductor's own patterns."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities is not None and utilities.get_current_node() is not None
