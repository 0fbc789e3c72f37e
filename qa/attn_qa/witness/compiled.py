"""Watch a higher-order operator inside the graphs that Inductor compiles.

After Inductor's own passes and the user's, an opaque operator goes in behind each of its nodes. That
operator is given the node's arguments and results, and hands them to the witness.
"""

from __future__ import annotations

import functools
import operator
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path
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
_saving = threading.local()  # Its `depth` is above 0 under `standalone_compile`.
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
        after_import("torch._inductor.graph", _precede_lowering)
        after_import("torch._inductor.codecache", _notice_loaded_programs)
        after_import("torch._inductor.standalone_compile", _notice_saving)
        after_import("torch._functorch._aot_autograd.autograd_cache", _bypass_the_cache)
    _watched[target] = _Watched(point, needed_arguments, needed_results)
    # No watched graph is then loaded from the compile cache, or left there for a later run.
    target.cacheable = _is_being_saved


def _is_being_saved() -> bool:
    """Such a program is its cache entry, and must run where there is no witness."""
    return bool(
        getattr(_saving, "depth", 0) or getattr(torch._functorch.config, "bundled_autograd_cache", False)
    )


def _notice_saving(module: Any) -> None:
    compile_standalone = module.standalone_compile

    @functools.wraps(compile_standalone)
    def noticed(*args: Any, **kwargs: Any) -> Any:
        _saving.depth = getattr(_saving, "depth", 0) + 1
        try:
            return compile_standalone(*args, **kwargs)
        finally:
            _saving.depth -= 1

    module.standalone_compile = noticed


def _notice_loaded_programs(module: Any) -> None:
    """Whatever route a program took, its kernels are named after their operators."""
    from .calls import report_compiled

    load = module.PyCodeCache.load_by_key_path.__func__

    @functools.wraps(load)
    def load_and_notice(cache: Any, key: str, path: str, *args: Any, **kwargs: Any) -> Any:
        loaded = load(cache, key, path, *args, **kwargs)
        source = Path(path).read_text(errors="replace")
        for target, watched in _watched.items() if _NAMESPACE not in source else ():
            if re.search(rf"^\w+_{target.name()}\w* = async_compile", source, re.MULTILINE):
                report_compiled(watched.point.kernel)
        return loaded

    module.PyCodeCache.load_by_key_path = classmethod(load_and_notice)


def _bypass_the_cache(module: Any) -> None:
    """Autograd's cache asks only a graph's own nodes, and not those under a checkpoint."""
    check = module.check_cacheable

    @functools.wraps(check)
    def check_all(graph: Any) -> None:
        for part in () if _is_being_saved() else graph.modules():
            if isinstance(part, torch.fx.GraphModule) and any(map(_is_watched, part.graph.nodes)):
                raise module.BypassAOTAutogradCache("attn-qa watches this graph")
        check(graph)

    module.check_cacheable = check_all


def _is_watched(node: Any) -> bool:
    return node.op == "call_function" and any(node.target is each for each in _watched)


def _precede_lowering(module: Any) -> None:
    library = torch.library.Library(_NAMESPACE, "DEF")
    library.define(
        "seen(Tensor[] tensors, SymInt[] numbers, str site) -> ()", tags=[torch.Tag.flexible_layout]
    )
    library.impl("seen", _seen, "CompositeExplicitAutograd")
    library.impl("seen", lambda *args: None, "Meta")
    _libraries.append(library)
    torch.fx.node.has_side_effect(getattr(torch.ops, _NAMESPACE).seen.default)
    begin = module.GraphLowering.__init__

    @functools.wraps(begin)
    def watch_and_begin(lowering: Any, gm: Any, *args: Any, **kwargs: Any) -> None:
        if nodes := [node for node in gm.graph.nodes if _is_watched(node) and _NAMESPACE not in node.meta]:
            for node in nodes:
                _watch_node(gm, node)
            gm.recompile()
        begin(lowering, gm, *args, **kwargs)

    module.GraphLowering.__init__ = watch_and_begin


def _watch_node(module: Any, node: Any) -> None:
    from torch._inductor.virtualized import V

    from .calls import report_compiled

    point, needed_arguments, needed_results = _watched[node.target]
    values = [each.meta.get("val") for each in node.all_input_nodes if each.op != "get_attr"]
    is_exported = V.aot_compilation is True or torch._inductor.config.cpp_wrapper or _is_being_saved()
    if is_exported or not all(isinstance(x, (torch.Tensor, torch.SymInt, int)) for x in values):
        report_compiled(point.kernel)
        return
    node.meta[_NAMESPACE] = True  # A graph may be lowered twice.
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


def as_inductor_runs(subgraph: Any) -> Callable[..., Any]:
    """It computes in float32 whatever narrower dtype a node has. What is given in float64 stays so."""

    interpreter: Any = torch.fx.Interpreter

    class Widening(interpreter):  # type: ignore[misc]
        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            if target is torch.ops.prims.convert_element_type.default:  # vmap has no rule for it.
                value, dtype = args
                return value.to(_wide(value.dtype, dtype) if dtype.is_floating_point else dtype)
            if target is torch.ops.aten.index.Tensor:  # A row out of range would end the job on a GPU.
                sizes = zip(args[1], args[0].shape, strict=False)
                args = args[0], [None if index is None else index % size for index, size in sizes]
            return super().call_function(target, args, kwargs)

        def run_node(self, node: Any) -> Any:
            result = super().run_node(node)
            is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
            return result.to(_wide(result.dtype)) if is_float and not result.dim() else result

    return lambda *arguments: Widening(subgraph).run(*arguments)


def _wide(*dtypes: Any) -> Any:
    return torch.float64 if torch.float64 in dtypes else torch.float32
