"""The operators that compiled and exported programs call. Importing this module registers them.

A custom operator costs tens of microseconds, so eager calls go around it. The backend is chosen inside,
when the graph runs: a graph with dynamic shapes stays valid for all of them.
"""

from __future__ import annotations

import functools
import typing
from typing import Any

import torch
from torch import Tensor

from attn import torch_private
from attn.backends import BACKENDS
from attn.errors import BackendError
from attn.execution import kernels, leveling, unread
from attn.execution.arrangement import CacheLengths, over_cache
from attn.execution.derivatives import NO_TRANSFORMS, first_order
from attn.execution.layer import Layer
from attn.execution.sinks import sinks_gradient
from attn.execution.step import Step
from attn.selection import dispatch
from attn.spec.call import Call, Extent, Offsets, lse_shape
from attn.spec.lengths import Packing, in_operator, with_trailing_tokens
from attn.spec.operands import Operands
from attn.spec.options import Options

_SCHEMA_TYPES = {int | None: "SymInt?", float | None: "float?", float: "float", bool: "bool"}
_OPTIONS = [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in typing.get_type_hints(Options).items()]
# Exported programs hold the schemas of 0.1.0, so whatever came later stands at the end, with a default.
_FIRST_OPTIONS = 7
_REQUIRED = [
    *("Tensor q", "Tensor k", "Tensor v", "Tensor? cu_q", "Tensor? cu_kv", "SymInt max_q", "SymInt max_kv"),
    *(*_OPTIONS[:_FIRST_OPTIONS], "bool needs_grad", "str? backend"),
]
_LATER = {f"Tensor? {name}": None for name in Operands._fields[3:]} | dict(
    zip(_OPTIONS[_FIRST_OPTIONS:], Options()[_FIRST_OPTIONS:], strict=True)
)
_ARGUMENTS = ", ".join([*_REQUIRED, *(f"{argument}={default}" for argument, default in _LATER.items())])
_NAMES = tuple(argument.split()[1] for argument in (*_REQUIRED, *_LATER))
_BACKWARD = (
    f"(Tensor dout, Tensor out, Tensor lse, Tensor seeds, {_ARGUMENTS}, "
    "Tensor? dlse=None, Tensor? leveled_lse=None)"
)
_TENSORS = (*Operands._fields, "cu_q", "cu_kv")
_DEFAULTS = tuple(_LATER.values())
# Forward's third result is a dropout's seed and offset. The offset's top byte names the backend that ran.
_OFFSET_BITS = 56


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    offsets: Offsets | None,
    needs_grad: bool,
    backend: str | None,
    max_used_kv: int | None = None,
    **optional: Tensor,
) -> tuple[Tensor, Tensor]:
    sequences: tuple[Any, ...] = (None, None, 0, k.shape[-3] if max_used_kv is None else max_used_kv)
    if offsets is not None:
        sequences = (offsets.cu_q, offsets.cu_kv, offsets.extent.max_q, offsets.extent.max_kv)
    # The compiler merges calls with equal inputs, but never two empty tensors: each keeps its own dropout.
    nonce = torch.empty(0, device=q.device) if options.dropout_p else None
    later = (*Operands(q, k, v, **optional)[3:], *options[_FIRST_OPTIONS:])
    mask = optional.get("attn_mask")
    operator = forward_with_mask if needs_grad and mask is not None and mask.is_floating_point() else forward
    results = operator(nonce, q, k, v, *sequences, *options[:_FIRST_OPTIONS], needs_grad, backend, *later)
    out, lse = results[:2]
    return out, lse if options.lse_grad else lse.detach()


@torch.library.custom_op(
    "attn::forward",
    mutates_args=(),
    schema=f"(Tensor? nonce, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.nondeterministic_seeded,),
)
def forward(nonce: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    return _results(_by_name(arguments))[:3]


@torch.library.custom_op(
    "attn::forward_with_mask",
    mutates_args=(),
    schema=f"(Tensor? nonce, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.nondeterministic_seeded,),
)
def forward_with_mask(nonce: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    """Also gives the LSE that backward needs under an additive mask: see `attn.execution.leveling`."""
    *results, leveled = _results(_by_name(arguments))
    return *results, leveled.clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("attn::require", mutates_args=())
def require(values: Tensor, condition: Tensor, message: str) -> Tensor:
    """A copy of `values`, so that a graph can neither drop the check nor use them before it."""
    unread.check(condition, message)
    return values.clone()


@in_operator()
def _results(given: dict[str, Any]) -> tuple[Tensor, ...]:
    if torch_private.is_in_forward_mode():  # an operator is shown no tangent, so it cannot tell more
        raise NotImplementedError(NO_TRANSFORMS)
    if given["used_kv"] is not None:
        out, lse = _read_cache(given)
        return out.contiguous(), lse.contiguous(), out.new_zeros(2, dtype=torch.int64)  # it has no backward
    plan, operands, offsets = _plan(given)
    backend, launch = dispatch.announce(plan), Layer(plan).bound(operands).launch
    out, lse, seeds, leveled = leveling.forward(backend, operands, plan.call, offsets, launch)
    if seeds is not None and seeds.dim() > 1:
        raise BackendError("this call is too large for one launch, so its dropout needs an eager call")
    ran = _backends_that_ran(plan.call, given["backend"])
    ran.pop(backend.name, None)
    ran[backend.name] = None
    stamp = list(BACKENDS).index(backend.name) << _OFFSET_BITS
    if seeds is None:
        seeds = out.new_full((2,), stamp, dtype=torch.int64)
    else:
        seeds = torch.cat([seeds[:1], seeds[1:] + stamp])
    return out.contiguous(), lse.contiguous(), seeds, leveled


@torch.library.custom_op("attn::backward", mutates_args=(), schema=f"{_BACKWARD} -> (Tensor, Tensor, Tensor)")
def backward(*arguments: Any) -> tuple[Tensor, ...]:
    return _gradients(*arguments)[:3]


@torch.library.custom_op(
    "attn::backward_with_mask", mutates_args=(), schema=f"{_BACKWARD} -> (Tensor, Tensor, Tensor, Tensor)"
)
def backward_with_mask(*arguments: Any) -> tuple[Tensor, ...]:
    """Also gives the gradient of `attn_mask`, in the LSE's dtype."""
    return _gradients(*arguments)


@in_operator()
def _gradients(dout: Tensor, out: Tensor, lse: Tensor, seeds: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    given = _by_name(arguments[: len(_NAMES)])
    if given["used_kv"] is not None:
        raise BackendError("this program reads a cache in place, as it was traced without gradients")
    plan, operands, offsets = _plan(given)
    dlse, leveled, *_ = *arguments[len(_NAMES) :], None, None
    backend, call = BACKENDS[_backend_of_forward(plan.call, given["backend"], seeds)], plan.call
    if (levels := leveling.buffer(backend, operands, call)) is not None:
        if leveled is None:  # a stored program, whose forward did not keep it
            leveled = leveling.forward(backend, operands, call._replace(dropout_p=0.0), offsets, None)[3]
        lse = leveled
    saved = out, lse, torch.cat([seeds[:1], seeds[1:] % 2**_OFFSET_BITS]) if call.dropout_p else None
    dmask = kernels.mask_gradient_buffer(operands, call)
    gradients = kernels.backward(backend, dout, operands, saved, call, offsets, dlse, dmask, levels)
    return tuple(gradient.contiguous() for gradient in (*gradients, dmask) if gradient is not None)


@forward.register_fake
def _fake_results(
    nonce: Tensor | None, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    lse = q.new_empty(lse_shape(q), dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(*q.shape[:-1], v.shape[-1]), lse, q.new_empty(2, dtype=torch.int64)


@forward_with_mask.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    out, lse, seeds = _fake_results(*arguments)
    return out, lse, seeds, torch.empty_like(lse)


@require.register_fake
def _(values: Tensor, condition: Tensor, message: str) -> Tensor:
    return torch.empty_like(values)


@backward.register_fake
def _(
    dout: Tensor, out: Tensor, lse: Tensor, seeds: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@backward_with_mask.register_fake
def _(dout: Tensor, out: Tensor, lse: Tensor, seeds: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    given = _by_name(arguments[: len(_NAMES)])
    return *(out.new_empty(given[name].shape) for name in "qkv"), lse.new_empty(given["attn_mask"].shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    given = _by_name(inputs[1:])
    leveled = output[3] if len(output) > 3 else None
    ctx.save_for_backward(*output[:3], leveled, *(given.pop(name) for name in _TENSORS))
    ctx.scalars = given
    ctx.mark_non_differentiable(*output[2 if given["lse_grad"] else 1 :])


def _differentiate(ctx: Any, dout: Tensor, dlse: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, seeds, leveled, *tensors = ctx.saved_tensors
    given = ctx.scalars | dict(zip(_TENSORS, tensors, strict=True))
    wanted = [name for name, needed in zip(_NAMES, ctx.needs_input_grad[1:], strict=False) if needed]
    if "attn_mask" in wanted and not given["mask_grad"]:
        raise BackendError("this program was traced with an attn_mask that needed no gradient")
    operator, its_dlse = (
        backward_with_mask if given["mask_grad"] else backward,
        dlse if given["lse_grad"] else None,
    )

    def gradients() -> tuple[Tensor | None, ...]:
        results = operator(dout, out, lse, seeds, *(given[name] for name in _NAMES), its_dlse, leveled)
        by_name = dict(zip(("q", "k", "v", "attn_mask"), results, strict=False))
        if "sinks" in wanted:
            by_name["sinks"] = sinks_gradient(given["sinks"], dout, out, lse, its_dlse, given["cu_q"])
        return None, *map(by_name.get, _NAMES[: len(ctx.needs_input_grad) - 1])

    return first_order(gradients, out, dout, its_dlse)


forward.register_autograd(_differentiate, setup_context=_save)
forward_with_mask.register_autograd(_differentiate, setup_context=_save)


@functools.lru_cache(maxsize=4096)
def _backends_that_ran(call: Call, forced: str | None) -> dict[str, None]:
    """The latest comes last."""
    return {}


def _backend_of_forward(call: Call, forced: str | None, seeds: Tensor) -> str:
    """Reading the stamp waits for the GPU, so that is left for when a change of switches leaves a doubt."""
    ran = list(_backends_that_ran(call, forced))
    if len(ran) == 1 or (ran and call.gpu is not None and torch.cuda.is_current_stream_capturing()):
        return ran[-1]
    return list(BACKENDS)[int(seeds[1]) >> _OFFSET_BITS]


def _by_name(arguments: tuple[Any, ...]) -> dict[str, Any]:
    """The dispatcher leaves out trailing arguments that have their defaults."""
    return dict(zip(_NAMES, (*arguments, *_DEFAULTS[len(arguments) - len(_REQUIRED) :]), strict=True))


def _records(given: dict[str, Any]) -> tuple[Operands, Options]:
    return Operands(*map(given.get, Operands._fields)), Options(*map(given.get, Options._fields))  # type: ignore[arg-type]


def _read_cache(given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    (operands, options), forced, cu_q = _records(given), given["backend"], given["cu_q"]
    used, max_kv, max_q = given["used_kv"], given["max_kv"], None if cu_q is None else given["max_q"]
    plan = functools.partial(dispatch.plan_for, options=options, needs_lse=True, forced=forced)
    if (layer := over_cache(operands, CacheLengths(used, max_kv, cu_q, max_q), plan)) is not None:
        return layer.bound(operands).run(operands, True)
    packing = Packing(cu_seqlens_q=cu_q, seqlens_kv=used, max_seqlen_q=max_q, max_seqlen_kv=max_kv)
    packing = with_trailing_tokens(packing)  # the graph has checked the queries' offsets
    operands = operands._replace(used_kv=None)
    return Step().layer(operands, options, packing, True, forced).run(operands, True)


def _plan(given: dict[str, Any]) -> tuple[dispatch.Plan, Operands, Offsets | None]:
    operands, options = _records(given)
    q, k, cu_q, cu_kv = operands.q, operands.k, given["cu_q"], given["cu_kv"]
    if cu_q is None or cu_kv is None:
        offsets = None
    elif q.is_cpu:  # already on the host
        offsets = Offsets.from_host(cu_q.tolist(), cu_kv.tolist(), q.device)
    else:
        extent = Extent.unread(len(cu_q) - 1, min(given["max_q"], len(q)), min(given["max_kv"], len(k)))
        offsets = Offsets(cu_q, cu_kv, None, None, extent)
    covered = offsets and offsets.extent
    plan = dispatch.plan_for(operands, covered, options, True, given["backend"], given["needs_grad"])
    return plan, operands, offsets
