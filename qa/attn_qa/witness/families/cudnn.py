"""Graphs of the cuDNN frontend. The entry points give one its attention node. The call is its `execute`."""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any

from ..reading.errors import Unverifiable
from .family import Family, Library, entries

if TYPE_CHECKING:
    from ..calls import EntryPoint

_GRAPH = "cudnn:pygraph."
_graphs: weakref.WeakKeyDictionary[Any, EntryPoint] = weakref.WeakKeyDictionary()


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


def _gather(name: str, function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    raise Unverifiable("a cuDNN frontend graph")


FAMILY = Family(
    libraries=[
        Library(
            "cuDNN frontend graphs",
            "cudnn",
            forward=entries(_GRAPH, "sdpa sdpa_fp8 sdpa_mxfp8 scaled_dot_product_flash_attention"),
            backward=entries(
                _GRAPH,
                "sdpa_backward sdpa_fp8_backward sdpa_mxfp8_backward "
                "scaled_dot_product_flash_attention_backward",
            ),
            distributions=("nvidia-cudnn-frontend",),
        ),
    ],
    gather=_gather,
    wrap=_wrap_graph,
)
