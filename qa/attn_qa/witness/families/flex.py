"""FlexAttention. Eager calls are watched at its operators, and compiled ones from inside the graph."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .. import compiled
from ..fuzzing import flex as writing
from ..lazy import torch
from ..reading import matmul
from ..reading.arguments import IDENTITY, PLAN, Arguments
from ..reading.errors import Unverifiable
from ..reading.layout import arange, integers, read_layout
from ..reading.problem import Problem, lse_as_rows
from ..reading.scalar_function import ScalarFunction
from .family import Family, Library

if TYPE_CHECKING:
    from torch import Tensor

    from ..calls import EntryPoint

_MODULE = "torch._higher_order_ops.flex_attention"
_COMMON = "block_mask scale options score_buffers mask_buffers"
_PARAMETERS = {
    "flex_attention": f"q k v score_mod {_COMMON}",
    "flex_attention_backward": f"q k v out lse dout dlse score_mod joint_graph {_COMMON}",
}
_CONSTANTS = ("new_ones", "ones", "full", "full_like", "ones_like")
_WITHOUT_BLOCKS = 2**30  # The block size of a call that was given no block mask.


def _wrap(module: Any, name: str, point: EntryPoint) -> None:
    operator, key = getattr(module, name), torch._C.DispatchKey.CompositeExplicitAutograd
    eager = operator.py_kernels[key]
    operator.py_kernels[key] = lambda *args, **kwargs: point.call(eager, args, kwargs)
    operator._dispatch_cache.clear()
    compiled.watch(operator, point, _needed_arguments, _needed_results)


def _needed_arguments(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Of the block mask, only what says which keys each query sees."""
    *before, mask, scale, options, score_buffers, mask_buffers = args
    return *before, (None, None, *mask[2:6], *mask[-3:]), scale, options, score_buffers, mask_buffers


def _needed_results(args: tuple[Any, ...]) -> int:
    """The output and the LSE, which a CPU's kernel lacks; or the three gradients."""
    if len(args) > len(_PARAMETERS["flex_attention"].split()):
        return 3
    return 2 if _writes_lse(args[0].meta["val"], args[6]) else 1


def _writes_lse(q: Tensor, options: dict[str, Any]) -> bool:
    return q.device.type != "cpu" and bool(options.get("OUTPUT_LOGSUMEXP", True))


def _gather(name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    given: dict[str, Any] = {"score_buffers": (), "mask_buffers": ()} | dict(
        zip(_PARAMETERS[name].split(), args, strict=False)
    )
    call = {key: given.get(key) for key in ("q", "k", "v", "out", "lse", "dout", "dlse", "scale")}
    score_mod, mask_mod = given["score_mod"], given["block_mask"][-1]
    is_compiled = kwargs.get(compiled.IS_COMPILED, False)
    is_masked = not _is_constant(mask_mod)
    return call | {
        "compiled": is_compiled,
        "score_mod": bool(_operations(score_mod)),
        "mask_mod": is_masked,
        # A block mask with no function is the mask itself, to a compiled kernel.
        "blocks": is_compiled and not is_masked and given["block_mask"][-2] < _WITHOUT_BLOCKS,
        PLAN: given,
        IDENTITY: (_source(score_mod), _source(mask_mod), str(given["options"]), _captured(given)),
    }


def _captured(given: dict[str, Any]) -> tuple[Any, ...]:
    """Two layers may run the same functions on other tensors, or under other blocks."""
    values = *given["score_buffers"], *given["mask_buffers"], *given["block_mask"][2:4]
    return tuple(x.data_ptr() if isinstance(x, torch.Tensor) else x for x in values)


def _operations(function: Any) -> list[str]:
    """The names of what it calls. Only a traced function can tell."""
    if not hasattr(function, "graph"):
        return [] if function.__name__ in ("_identity", "noop_mask") else [function.__name__]
    calls = (node.target for node in function.graph.nodes if node.op.startswith("call_"))
    return [getattr(target, "__name__", target).partition(".")[0] for target in calls]


def _is_constant(mask_mod: Any) -> bool:
    """Whether it is the function of a block mask that was given none, which sees every key."""
    if not hasattr(mask_mod, "graph"):
        return not _operations(mask_mod)
    makes_false = any(False in node.args[1:] for node in mask_mod.graph.nodes)
    return all(name in _CONSTANTS for name in _operations(mask_mod)) and not makes_false


def _source(function: Any) -> str:
    return str(getattr(function, "code", None) or getattr(function, "__code__", type(function)))


def _read(name: str, call: Arguments) -> Problem:
    call.require_no_fp8()
    given, is_compiled, is_backward = call[PLAN], call["compiled"], name.endswith("backward")
    q, k, v = (call[each].transpose(1, 2) for each in "qkv")
    if is_backward and len(k) != len(q):
        raise Unverifiable("gradients of keys that a batch shares")
    # Its LSE is in base 2, unless FA4 wrote it.
    unit = 1.0 if is_compiled and given["options"].get("BACKEND") == "FLASH" else math.log(2)

    def unpack(result: Any) -> dict[str, Tensor]:
        if is_backward:
            return {
                each: x.detach().transpose(1, 2) for each, x in zip(("dq", "dk", "dv"), result, strict=False)
            }
        out = {"out": result[0].detach().transpose(1, 2)}
        return out | ({"lse": lse_as_rows(result[1].detach()).double() * unit} if len(result) > 1 else {})

    prescales = is_compiled and given["options"].get("PRESCALE_QK")
    problem = Problem(
        q,
        k,
        v,
        read_layout("q", q),
        read_layout("k", k, slots=arange(len(q)) % len(k)),
        unpack,
        scale=call["scale"],
        mask_mod=_mask(call),
        score_mod=_bound(call, given["score_mod"], given["score_buffers"]) if call["score_mod"] else None,
        empty_lse_is_infinite=False,
        operand_error=max(matmul.operand_error(q), torch.finfo(q.dtype).eps / 2 if prescales else 0.0),
        dkv_roundings=1 if is_compiled else min(q.shape[2] // k.shape[2], 2),
    )
    if not is_backward:
        return problem
    out, dlse = call["out"].transpose(1, 2), call["dlse"]
    return replace(
        problem,
        dout=torch.zeros_like(out) if call["dout"] is None else call["dout"].transpose(1, 2),
        out=out,
        lse=lse_as_rows(call["lse"]).double() * unit,
        dlse=None if dlse is None else lse_as_rows(dlse).double() / unit,
    )


def _bound(call: Arguments, function: Any, buffers: tuple[Any, ...]) -> ScalarFunction:
    """With the tensors that it captured."""
    captured = [x.detach() if isinstance(x, torch.Tensor) else x for x in buffers]
    run = compiled.as_inductor_runs(function) if call["compiled"] else function
    return ScalarFunction(lambda *arguments: run(*arguments, *captured), call["q"].device)


def _mask(call: Arguments) -> ScalarFunction | None:
    """The function alone says what is seen, so that blocks which disagree with it give a wrong answer."""
    _, _, *lists, rows, columns, function = call[PLAN]["block_mask"]
    if call["mask_mod"]:
        return _bound(call, function, call[PLAN]["mask_buffers"])
    if not call["blocks"]:
        return None
    every_block = arange(-(-call["k"].shape[2] // columns))
    listed = torch.zeros((*lists[0].shape, len(every_block)), dtype=torch.bool, device="cpu")
    for counts, blocks in (lists[:2], lists[2:4]):
        if counts is not None:
            is_used = arange(blocks.shape[-1]) < integers(counts)[..., None]
            *row, column = is_used.nonzero(as_tuple=True)
            listed[(*row, integers(blocks)[(*row, column)])] = True

    def sees(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return listed[sequence % listed.shape[0], head % listed.shape[1], query // rows, key // columns]

    return ScalarFunction(sees, "cpu")


FAMILY = Family(
    libraries=[
        Library(
            "FlexAttention",
            "flex",
            forward=(f"{_MODULE}:flex_attention",),
            backward=(f"{_MODULE}:flex_attention_backward",),
            distributions=("torch",),
            verified="Eager and compiled, under your own `mask_mod` and `score_mod` with the tensors that "
            "they capture. Not those tensors' gradients, or FP8.",
            tried="torch 2.11 on a GPU; eager calls of 2.9 to 2.16 on a CPU",
        ),
    ],
    wrap=_wrap,
    gather=_gather,
    read=_read,
    subjects={"flex": writing.SUBJECT},
)
