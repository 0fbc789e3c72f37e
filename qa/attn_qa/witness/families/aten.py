"""PyTorch's attention operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..fuzzing.pytorch import subject
from ..fuzzing.subject import FLOATS, HALVES
from ..lazy import torch
from ..reading import fallback, flash_attention, matmul, multi_head
from ..reading.arguments import LEAVE_THE_ANSWER_ALONE, Arguments
from ..reading.errors import Misuse, Unverifiable
from ..reading.layout import read_layout, require_at_most
from ..reading.problem import Problem, lse_as_rows, with_sums_in_dtype
from ..replay import pytorch as public
from .family import Family, Library, entries

if TYPE_CHECKING:
    from torch import Tensor

_SDPA = "aten::_scaled_dot_product_"
_MULTI_HEAD = "_native_multi_head_attention"  # `nn.TransformerEncoderLayer`'s fused path calls it too.
_READ = """
    q k v out lse dout bias scale causal dropout_p enable_gqa custom_mask_type window_size cu_seqlens_q
    cu_seqlens_k seqused_k max_seqlen_q max_seqlen_k
"""
_KNOWN = LEAVE_THE_ANSWER_ALONE.union(_READ.split())
_CAUSAL_BOTTOM_RIGHT = 2  # of the efficient kernel's custom_mask_type


def _read(operator: str, call: Arguments) -> Problem:
    if operator == _MULTI_HEAD:
        return multi_head.read(call)
    if operator.startswith("_flash_attention"):
        is_quantized = call["q"].element_size() == 1
        problem = flash_attention.read_as_fa3(call) if is_quantized else flash_attention.read_as_fa2(call)
        return _into_its_buffer(problem, call) if operator.endswith("_inplace") else problem
    if operator.startswith("_cudnn_attention") and call["q"].dim() == 3:
        return _packed_cudnn(operator, call)
    if operator == "_scaled_dot_product_flash_attention" and call["q"].element_size() == 1:
        call.require_known(_KNOWN.union(flash_attention.DESCALES), takes_fp8=True)
        problem = replace(_dense(call, lambda x: x.transpose(1, 2)), bottom_right=True)
        return flash_attention.with_descales(problem, [call[name] for name in flash_attention.DESCALES])
    if call["bias"] is not None and not call["bias"].is_floating_point():
        raise Misuse(
            f"the mask is {call['bias'].dtype}, but this operator adds it to the scores, so it hides no key; "
            "expected floating point, with -inf for a hidden key"
        )
    call.require_known(_KNOWN)
    if operator.endswith("_math"):
        return _math(call)
    if operator.startswith("_efficient_attention"):
        return _efficient(call)
    if call["q"].dim() != 4:
        raise Unverifiable("packed input to this operator")
    problem = _dense(call, lambda x: x.transpose(1, 2))
    if "for_cpu" in operator:
        return with_sums_in_dtype(problem)
    # Only the GPU's flash kernel lines its causal mask up with the last key.
    return replace(problem, bottom_right="flash" in operator, dkv_roundings=min(problem.group, 2))


def _into_its_buffer(problem: Problem, call: Arguments) -> Problem:
    """The operator returns only the LSE."""
    return replace(problem, unpack=lambda lse: problem.unpack((call["out"], lse)))


def _packed_cudnn(operator: str, call: Arguments) -> Problem:
    """Under `varlen_attn`. Its causal mask lines up with the last key only in a cache."""

    def head_major(lse: Tensor) -> Tensor:
        """Some releases have it as (tokens, heads, 1)."""
        return lse[..., 0].T if lse.dim() == 3 else lse

    if call["dout"] is not None:
        problem = flash_attention.read(Arguments(call.given() | {"lse": head_major(call["lse"])}, {}))
        return replace(problem, bottom_right=False, dkv_roundings=min(problem.group, 2))
    problem = flash_attention.read(call)

    def unpack(result: Any) -> dict[str, Tensor]:
        out, lse = (call["out"], result) if operator.endswith("_inplace") else result[:2]
        return problem.unpack((out, None if call["compute_log_sumexp"] is False else head_major(lse)))

    return replace(
        problem, unpack=unpack, bottom_right=call["seqused_k"] is not None, empty_lse_is_infinite=False
    )


def _dense(call: Arguments, as_rows: Callable[[Tensor], Tensor], has_lse: bool = True) -> Problem:
    def unpack(result: Any) -> dict[str, Tensor]:
        if call["dout"] is not None:
            wanted = call["grad_input_mask"] or (True, True, True)
            gradients = zip(("dq", "dk", "dv"), result, wanted, strict=False)
            return {name: as_rows(x.detach()) for name, x, is_wanted in gradients if is_wanted}
        answers = {"out": as_rows(result[0].detach())}
        if has_lse and call["compute_log_sumexp"] is not False:
            answers["lse"] = lse_as_rows(result[1].detach())
        return answers

    q, k, v = (as_rows(call[name]) for name in "qkv")
    if k.shape[:3] != v.shape[:3] or len(q) != len(k) or q.shape[2] % k.shape[2]:
        raise Unverifiable("q, k and v that broadcast")
    problem = Problem(
        q,
        k,
        v,
        read_layout("q", q),
        read_layout("k", k),
        unpack,
        scale=q.shape[-1] ** -0.5 if call["scale"] is None else call["scale"],
        right=0 if call["causal"] else None,
        bottom_right=False,
        empty_lse_is_infinite=False,
    )
    if call["bias"] is not None and has_lse:
        problem = replace(problem, bias=call["bias"].expand(len(q), q.shape[2], q.shape[1], k.shape[1]))
    if call["dout"] is None:
        return problem
    return replace(
        problem, dout=as_rows(call["dout"]), out=as_rows(call["out"]), lse=lse_as_rows(call["lse"])
    )


def _efficient(call: Arguments) -> Problem:
    packed = call["cu_seqlens_q"] is not None
    if packed and call["bias"] is not None:
        raise Unverifiable("a bias on packed input")
    problem = replace(
        _dense(call, lambda x: x),
        left=call["window_size"] - 1 if call["window_size"] else None,
        right=0 if call["custom_mask_type"] else None,
        bottom_right=call["custom_mask_type"] == _CAUSAL_BOTTOM_RIGHT,
    )
    if not packed:
        return problem
    queries = read_layout("q", problem.q, call["cu_seqlens_q"])
    require_at_most(queries, "max_seqlen_q", call["max_seqlen_q"])
    return replace(
        problem, queries=queries, keys=read_layout("k", problem.k, call["cu_seqlens_k"], call["seqused_k"])
    )


def _math(call: Arguments) -> Problem:
    """It takes any number of batch axes, and broadcasts them."""
    q, k = call["q"], call["k"]
    batch = torch.broadcast_shapes((1,), *(call[name].shape[:-3] for name in "qkv"))

    def as_rows(x: Tensor) -> Tensor:
        x = x[None] if x.dim() == 2 else x
        return x.expand(*batch, *x.shape[-3:]).flatten(0, -4).transpose(1, 2)

    problem = replace(_dense(call, as_rows, has_lse=False), operand_error=matmul.operand_error(q))
    if call["bias"] is None:
        return problem
    bias = call["bias"].expand(*batch, problem.q.shape[2], q.shape[-2], k.shape[-2])
    return replace(problem, bias=bias.flatten(0, -4))


def _recorded_with(operator: str, values: Sequence[Any]) -> dict[str, bool]:
    # The math kernel's backward is autograd's own, so it can only be foreseen.
    trains = operator.endswith("_math") and torch.is_grad_enabled()
    return {
        "with_backward": trains and any(getattr(x, "requires_grad", False) for x in values),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


FAMILY = Family(
    libraries=[
        Library(
            "PyTorch's flash attention",
            "flash",
            forward=(
                *entries(_SDPA, "flash_attention flash_attention.quantized flash_attention_for_cpu"),
                *entries("aten::_flash_attention_", "forward forward.quantized forward_no_dropout_inplace"),
            ),
            backward=(
                *entries(_SDPA, "flash_attention_backward flash_attention_for_cpu_backward"),
                "aten::_flash_attention_backward",
            ),
            distributions=("torch",),
            verified="Dense, packed and paged, on a GPU or a CPU, and FP8 forward.",
            tried="torch 2.11 on a GPU, without pages or FP8, and on a CPU",
        ),
        Library(
            "PyTorch's cuDNN attention",
            "cudnn",
            forward=(
                f"{_SDPA}cudnn_attention",
                *entries("aten::_cudnn_attention_", "forward forward_no_dropout_inplace"),
            ),
            backward=(f"{_SDPA}cudnn_attention_backward", "aten::_cudnn_attention_backward"),
            distributions=("torch",),
            verified="Dense, and packed under `varlen_attn`.",
            tried="torch 2.11. Its packed backward was found wrong, so a right one has not been seen.",
        ),
        Library(
            "PyTorch's memory-efficient attention",
            "efficient",
            forward=(f"{_SDPA}efficient_attention", "aten::_efficient_attention_forward"),
            backward=(f"{_SDPA}efficient_attention_backward", "aten::_efficient_attention_backward"),
            distributions=("torch",),
            verified="Dense and packed.",
            tried="torch 2.11",
        ),
        Library(
            "PyTorch's math attention, and the fused paths of `nn.MultiheadAttention` and "
            "`nn.TransformerEncoderLayer`",
            "math",
            forward=(f"{_SDPA}attention_math", f"aten::{_MULTI_HEAD}"),
            distributions=("torch",),
            verified="Its output; its backward is autograd's own. Not the nested tensors that "
            "`nn.TransformerEncoder` makes of padded input, unless `enable_nested_tensor=False`.",
            tried="torch 2.11 on a GPU, and 2.9 to 2.16 on a CPU",
        ),
    ],
    read=_read,
    words=dict.fromkeys((*multi_head.PARAMETERS, "need_weights", "average_attn_weights"), "projections")
    | {"mask_type": "mask"},
    why_chosen=lambda entry, args, kwargs: fallback.reasons(args, kwargs) if entry.endswith("_math") else [],
    recorded_with=_recorded_with,
    generation="none",
    make=lambda library, inputs: public.bind(inputs),
    subjects={
        "flash": subject(
            "FLASH_ATTENTION",
            FLOATS,
            devices=("cuda", "cpu"),
            packed="causal window groups empty strides backward dropout deterministic lse",
            top_left=("dense",),
        ),
        "cudnn": subject("CUDNN_ATTENTION", HALVES, packed="causal backward", compile_seconds=0.6),
        "efficient": subject("EFFICIENT_ATTENTION", FLOATS, packed="causal unequal backward deterministic"),
        "math": subject("MATH", (*FLOATS, "float64"), devices=("cuda", "cpu")),
    },
)
