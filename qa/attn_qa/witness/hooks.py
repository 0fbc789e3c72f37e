"""Wrap each kernel library's own entry points as it is imported.

They lie beneath the libraries' custom ops, so torch.compile never sees the wrappers.
"""

import functools
import glob
import os
import sys
import weakref
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from . import events
from .calls import counted, rank

_SITE_PACKAGES = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_ENTRY_POINTS = {
    "fwd": "forward",
    "varlen_fwd": "forward",
    "fwd_kvcache": "forward",
    "bwd": "backward",
    "varlen_bwd": "backward",
    "_flash_attn_fwd": "forward",
    "_flash_attn_bwd": "backward",
}


def _wrap_functions(module: Any, kernel: str) -> None:
    for name, direction in _ENTRY_POINTS.items():
        if hasattr(module, name):
            setattr(module, name, counted(getattr(module, name), kernel, direction))


def _wrap_operators(module: Any, kernel: str) -> None:
    """FA3's extension registers torch operators. They stay the same objects, which torch keeps in tables."""
    namespace = getattr(getattr(sys.modules.get("torch"), "ops", None), "flash_attn_3", None)
    for name in ("fwd", "bwd"):
        if (packet := getattr(namespace, name, None)) is not None:
            for operator in (packet.default, packet):
                operator._op = counted(operator._op, kernel, _ENTRY_POINTS[name])


def _wrap_graphs(module: Any, kernel: str) -> None:
    """A cuDNN graph is attention only if it was given an attention node."""
    directions: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def noting(method: Any, direction: str) -> Any:
        @functools.wraps(method)
        def add_node(graph: Any, *args: Any, **kwargs: Any) -> Any:
            outputs = method(graph, *args, **kwargs)
            directions[graph] = direction
            return outputs

        return add_node

    graph = module.pygraph
    for name in dir(graph):
        if name.startswith(("sdpa", "scaled_dot_product_flash_attention")):
            direction = "backward" if name.endswith("backward") else "forward"
            setattr(graph, name, noting(getattr(graph, name), direction))
        elif name in ("execute", "execute_plan_at_index"):
            setattr(graph, name, counted(getattr(graph, name), kernel, directions.get))


# Module: the kernel, the distribution that must own the module, and how to wrap it.
_WATCHED: dict[str, tuple[str, str, Callable[[Any, str], None]]] = {
    "flash_attn_2_cuda": ("fa2", "flash_attn", _wrap_functions),
    "flash_attn_3_cuda": ("fa3", "flash_attn_3", _wrap_functions),
    "flash_attn_3._C": ("fa3", "flash_attn_3", _wrap_operators),
    "flash_attn.cute.interface": ("fa4", "flash_attn_4", _wrap_functions),
    "cudnn": ("cudnn", "nvidia_cudnn_frontend", _wrap_graphs),
}


def _owns(distribution: str, file: str) -> bool:
    """Reads the venv itself: a stand-in on sys.path can bring metadata of its own."""
    folder = os.path.realpath(os.path.dirname(file))  # The file may be a link into the image.
    entry = os.path.relpath(os.path.join(folder, os.path.basename(file)), os.path.realpath(_SITE_PACKAGES))
    for record in glob.glob(f"{distribution}-*.dist-info/RECORD", root_dir=_SITE_PACKAGES):
        with open(os.path.join(_SITE_PACKAGES, record), encoding="utf-8") as lines:
            if any(line.startswith(f"{entry},") for line in lines):
                return True
    return False


class _WrappingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        spec = module.__spec__
        spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        kernel, distribution, wrap = _WATCHED[spec.name]
        if _owns(distribution, spec.origin):
            wrap(module, kernel)
        else:
            events.write("stand-in", kernel=kernel, module=spec.name, file=spec.origin)


class _Watcher:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _WATCHED:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                if spec.has_location:
                    spec.loader = _WrappingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


def install() -> None:
    sys.meta_path.insert(0, _Watcher())
    number, size = rank()
    if size:  # So that a rank which calls nothing is still known.
        events.write("rank", rank=number, world=size)
