"""Watch a higher-order operator inside the graphs that Inductor compiles.

After Inductor's own passes and the user's, an opaque operator goes in behind each of its nodes. That
operator is given the node's arguments and results, and hands them to the witness.
"""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from .lazy import torch

if TYPE_CHECKING:
    from .calls import EntryPoint

IS_COMPILED = "is_compiled"
"""The keyword that such a call comes with."""
_NAMESPACE = "attn_qa_witness"


class _Watched(NamedTuple):
    point: EntryPoint
    needed_arguments: Callable[[tuple[Any, ...]], tuple[Any, ...]]
    needed_results: Callable[[tuple[Any, ...]], int]


class _Input(NamedTuple):
    """Stands for a value that only the running graph has."""

    is_tensor: bool
    place: int


_watched: dict[Any, _Watched] = {}
_sites: dict[str, tuple[EntryPoint, Any]] = {}  # Each with its arguments and results, as a template.
_libraries: list[Any] = []  # A registration lasts as long as its library object.


def watch(
    target: Any,
    point: EntryPoint,
    needed_arguments: Callable[[tuple[Any, ...]], tuple[Any, ...]],
    needed_results: Callable[[tuple[Any, ...]], int],
) -> None:
    """Both functions take a node's arguments. What they leave out is not kept alive for the witness."""
    from .hooks import after_import

    if not _watched:
        after_import("torch._inductor.fx_passes.post_grad", _follow_the_passes)
        after_import("torch._functorch._aot_autograd.autograd_cache", _bypass_the_cache)
    _watched[target] = _Watched(point, needed_arguments, needed_results)
    # No graph with this operator is then loaded from the compile cache, or left there for a later run.
    target._cacheable = False


def _bypass_the_cache(module: Any) -> None:
    """Autograd's cache asks only a graph's own nodes, and not those under a checkpoint."""
    check = module.check_cacheable

    @functools.wraps(check)
    def check_all(graph: Any) -> None:
        for part in graph.modules():
            if isinstance(part, torch.fx.GraphModule) and any(map(_is_watched, part.graph.nodes)):
                raise module.BypassAOTAutogradCache("attn-qa watches this graph")
        check(graph)

    module.check_cacheable = check_all


def _is_watched(node: Any) -> bool:
    return node.op == "call_function" and any(node.target is each for each in _watched)


def _follow_the_passes(module: Any) -> None:
    library = torch.library.Library(_NAMESPACE, "DEF")
    library.define(
        "seen(Tensor[] tensors, SymInt[] numbers, str site) -> ()", tags=[torch.Tag.flexible_layout]
    )
    library.impl("seen", _seen, "CompositeExplicitAutograd")
    library.impl("seen", lambda *args: None, "Meta")
    _libraries.append(library)
    torch.fx.node.has_side_effect(getattr(torch.ops, _NAMESPACE).seen.default)
    passes = module.post_grad_passes

    @functools.wraps(passes)
    def passes_and_ours(graph: Any, *args: Any, **kwargs: Any) -> None:
        passes(graph, *args, **kwargs)
        if nodes := list(filter(_is_watched, graph.graph.nodes)):
            for node in nodes:
                _watch_node(graph, node)
            graph.recompile()

    module.post_grad_passes = passes_and_ours


def _watch_node(module: Any, node: Any) -> None:
    from torch._inductor.virtualized import V

    from .calls import report_compiled

    point, needed_arguments, needed_results = _watched[node.target]
    values = [each.meta.get("val") for each in node.all_input_nodes if each.op != "get_attr"]
    # A program that is compiled ahead of time must run where there is no witness.
    is_exported = V.aot_compilation is True or torch._inductor.config.cpp_wrapper
    if is_exported or not all(isinstance(x, (torch.Tensor, torch.SymInt, int)) for x in values):
        report_compiled(point.kernel)
        return
    tensors: list[Any] = []
    numbers: list[Any] = []

    def placeholder(argument: Any) -> Any:
        if argument.op == "get_attr":
            held = operator.attrgetter(argument.target)(module)
            if not isinstance(held, torch.Tensor):
                return held
        is_tensor = argument.op == "get_attr" or isinstance(argument.meta["val"], torch.Tensor)
        inputs = tensors if is_tensor else numbers
        inputs.append(argument)
        return _Input(is_tensor, len(inputs) - 1)

    graph, site = module.graph, os.urandom(8).hex()
    with graph.inserting_before(node.next):
        results = [_result(graph, node, index) for index in range(needed_results(node.args))]
        _sites[site] = point, torch.fx.node.map_arg((needed_arguments(node.args), results), placeholder)
        seen = graph.call_function(getattr(torch.ops, _NAMESPACE).seen.default, (tensors, numbers, site))
        seen.meta["val"] = None


def _result(graph: Any, node: Any, index: int) -> Any:
    result = graph.call_function(operator.getitem, (node, index))
    result.meta["val"] = node.meta["val"][index]
    return result


def _seen(tensors: list[Any], numbers: list[int], site: str) -> None:
    def filled(x: Any) -> Any:
        if isinstance(x, _Input):
            return (tensors if x.is_tensor else numbers)[x.place]
        return tuple(map(filled, x)) if isinstance(x, (tuple, list)) else x

    if site not in _sites:
        from . import events

        events.write("unseen", kernel="a graph", how="was compiled in another process, and cannot be watched")
        return
    point, template = _sites[site]
    args, results = filled(template)
    point.call(lambda *args, **kwargs: results, args, {IS_COMPILED: True})


def in_float64(subgraph: Any) -> Callable[..., Any]:
    """Inductor computes a subgraph in float32 whatever its nodes' dtypes, so none of them is a rounding."""

    interpreter: Any = torch.fx.Interpreter

    class Widening(interpreter):  # type: ignore[misc]
        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            if target is torch.ops.prims.convert_element_type.default:  # vmap has no rule for it.
                return args[0].to(torch.float64 if args[1].is_floating_point else args[1])
            if target is torch.ops.aten.index.Tensor:  # A row out of range would end the job on a GPU.
                sizes = zip(args[1], args[0].shape, strict=False)
                args = args[0], [None if index is None else index % size for index, size in sizes]
            return super().call_function(target, args, kwargs)

        def run_node(self, node: Any) -> Any:
            result = super().run_node(node)
            is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
            return result.double() if is_float and not result.dim() else result

    return lambda *arguments: Widening(subgraph).run(*arguments)
