"""PyTorch's attention operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..lazy import torch
from ..reading import flash_attention, matmul
from ..reading.arguments import LEAVE_THE_ANSWER_ALONE, Arguments
from ..reading.errors import Misuse, Unverifiable
from ..reading.layout import read_layout, require_at_most
from ..reading.problem import Problem, lse_as_rows, with_sums_in_dtype
from ..replay import pytorch as public
from .family import Family, Library, entries

if TYPE_CHECKING:
    from torch import Tensor

_SDPA = "aten::_scaled_dot_product_"
_READ = """
    q k v out lse dout bias scale causal dropout_p enable_gqa custom_mask_type window_size cu_seqlens_q
    cu_seqlens_k seqused_k max_seqlen_q max_seqlen_k
"""
_KNOWN = LEAVE_THE_ANSWER_ALONE.union(_READ.split())
_CAUSAL_BOTTOM_RIGHT = 2  # of the efficient kernel's custom_mask_type


def _read(operator: str, call: Arguments) -> Problem:
    if operator.startswith("_flash_attention"):
        return flash_attention.read_as_fa2(call)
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
                *entries(_SDPA, "flash_attention flash_attention_for_cpu"),
                "aten::_flash_attention_forward",
            ),
            backward=(
                *entries(_SDPA, "flash_attention_backward flash_attention_for_cpu_backward"),
                "aten::_flash_attention_backward",
            ),
            distributions=("torch",),
        ),
        Library(
            "PyTorch's cuDNN attention",
            "cudnn",
            forward=(f"{_SDPA}cudnn_attention", "aten::_cudnn_attention_forward"),
            backward=(f"{_SDPA}cudnn_attention_backward", "aten::_cudnn_attention_backward"),
            distributions=("torch",),
        ),
        Library(
            "PyTorch's memory-efficient attention",
            "efficient",
            forward=(f"{_SDPA}efficient_attention", "aten::_efficient_attention_forward"),
            backward=(f"{_SDPA}efficient_attention_backward", "aten::_efficient_attention_backward"),
            distributions=("torch",),
        ),
        # Its backward is autograd's own, and has no entry point.
        Library(
            "PyTorch's math attention", "math", forward=(f"{_SDPA}attention_math",), distributions=("torch",)
        ),
    ],
    read=_read,
    recorded_with=_recorded_with,
    generation="none",
    make=lambda library, inputs: public.bind(inputs),
)
