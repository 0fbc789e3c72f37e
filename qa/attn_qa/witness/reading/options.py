"""Read a call that is put in the words of `attn.attention`, as a user's reader puts it too."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..lazy import torch
from . import matmul
from .arguments import Arguments
from .errors import Misuse, Unverifiable
from .layout import Layout, Source, integers, read_layout
from .problem import Problem, as_rows, lse_as_rows
from .scalar_function import ScalarFunction

if TYPE_CHECKING:
    from torch import Tensor

_RENAMED = {
    "softmax_scale": "scale",
    "cu_seqlens_kv": "cu_seqlens_k",
    "seqlens_q": "seqused_q",
    "seqlens_kv": "seqused_k",
    "block_table": "page_table",
    "attn_mask": "bias",
}
_KEPT = """
    q k v out lse dout dq dk dv qkv_format lse_layout causal dropout_p softcap cu_seqlens_q sinks alibi_slopes
    mask_mod score_mod
"""
_WITHOUT_EFFECT = "max_seqlen_q max_seqlen_kv num_splits deterministic return_lse lse_grad backend"
NAMES = (*_KEPT.split(), *_RENAMED, *_WITHOUT_EFFECT.split(), "window_size", "packing", "cp")
_AXES = {"bshd": (0, 1, 2, 3), "sbhd": (1, 0, 2, 3), "bhsd": (0, 2, 1, 3)}


def gather(options: Mapping[str, Any]) -> dict[str, Any]:
    """Under the names that all families share."""
    if options.get("cp") is not None:
        raise Unverifiable("context parallelism")
    if options.get("lse_grad") and "dout" in options:
        raise Unverifiable("a gradient of the LSE")
    call = {name: options[name] for name in _KEPT.split() if name in options}
    call |= {new: options[old] for old, new in _RENAMED.items() if old in options}
    call["window_size_left"], call["window_size_right"] = options.get("window_size") or (None, None)
    if packing := options.get("packing"):
        for letter, side in (("q", packing.q), ("k", packing.kv)):
            if side is not None:
                call[f"cu_seqlens_{letter}"], call[f"starts_{letter}"] = side.cu, side.starts
    return call


def read(call: Arguments, find_answers: Callable[[Any], Mapping[str, Any]]) -> Problem:
    """`find_answers` takes the kernel's result, and gives its answers in the call's own formats."""
    call.require_no_fp8()
    q = _rows(call, call["q"])
    k, v = (call[name] if call["page_table"] is not None else _rows(call, call[name]) for name in "kv")
    if k.shape[:3] != v.shape[:3] or q.shape[3] != k.shape[3] or q.shape[2] % k.shape[2]:
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise Misuse(f"the (batch, rows, heads, dim) of q, k and v are {shapes}")
    queries, keys = _layout(call, "q", q), _layout(call, "k", k)
    count = len(queries.lengths)
    if len(keys.lengths) != count:
        raise Misuse(f"q has {count} sequences, but k has {len(keys.lengths)}")

    def unpack(result: Any) -> dict[str, Tensor]:
        answers = {name: x.detach() for name, x in find_answers(result).items() if x is not None}
        return {name: _lse(call, x) if name == "lse" else _rows(call, x) for name, x in answers.items()}

    left, right = (_side(call[name]) for name in ("window_size_left", "window_size_right"))
    slopes, mask_mod, score_mod = call["alibi_slopes"], call["mask_mod"], call["score_mod"]
    problem = Problem(
        q,
        k,
        v,
        queries,
        keys,
        unpack,
        scale=q.shape[-1] ** -0.5 if call["scale"] is None else float(call["scale"]),
        left=left,
        right=0 if call["causal"] else right,
        softcap=call["softcap"] or 0.0,
        alibi_slopes=None if slopes is None else slopes.expand(count, -1),
        sinks=call["sinks"],
        mask_mod=mask_mod and ScalarFunction(mask_mod, q.device),
        score_mod=score_mod and ScalarFunction(score_mod, q.device),
        operand_error=matmul.operand_error(q),
    )
    if call["bias"] is not None:
        problem = with_mask(problem, call["bias"])
    if call["dout"] is None:
        return problem
    dout, out = _rows(call, call["dout"]), _rows(call, call["out"])
    return replace(
        problem, dout=dout, out=out, lse=_lse(call, call["lse"]), dkv_roundings=min(problem.group, 2)
    )


def with_mask(problem: Problem, mask: Tensor) -> Problem:
    """True sees a key. A number is added to its score, but the lowest half of the range hides it."""
    queries, keys = problem.queries.lengths, problem.keys.lengths
    mask = mask[(None,) * (4 - mask.dim())]
    rows, columns = max(mask.shape[2], int(queries.max())), max(mask.shape[3], int(keys.max()))
    problem = replace(problem, bias=mask.expand(len(queries), problem.q.shape[2], rows, columns))
    if mask.dtype == torch.bool:
        return problem
    return replace(problem, bias_hides_from=torch.finfo(mask.dtype).min / 2)


def _side(side: int | None) -> int | None:
    return None if side is None or side < 0 else int(side)


def _rows(call: Arguments, x: Tensor) -> Tensor:
    form = call["qkv_format"] or "bshd"
    if form not in (*_AXES, "thd"):
        raise Misuse(f"qkv_format is {form!r}; expected one of {', '.join(_AXES)}, thd")
    if x.dim() != len(form):
        raise Misuse(f"a tensor has the shape {tuple(x.shape)}, but qkv_format is {form!r}")
    return as_rows(x) if form == "thd" else x.permute(_AXES[form])


def _lse(call: Arguments, lse: Tensor) -> Tensor:
    return as_rows(lse[..., None]) if call["lse_layout"] == "token_major" else lse_as_rows(lse)


def _layout(call: Arguments, name: str, x: Tensor) -> Layout:
    pages = call["page_table"] if name == "k" else None
    is_packed = call["qkv_format"] == "thd" and pages is None
    side = name
    if is_packed and call[f"cu_seqlens_{name}"] is None and call[f"seqused_{name}"] is None:
        side = "k" if name == "q" else "q"  # A side that is left out is laid out like the other.
    offsets, lengths = call[f"cu_seqlens_{side}"], call[f"seqused_{side}"]
    source = Source(None, lengths, offsets if lengths is None else None, pages)
    if lengths is None and offsets is not None:
        lengths = integers(offsets).diff()
    if not is_packed:
        return replace(read_layout(name, x, used=lengths, pages=pages), source=source)
    if lengths is None:
        raise Misuse("packed input has no lengths; expected cu_seqlens_q or seqlens_q")
    lengths, starts = integers(lengths), call[f"starts_{side}"]
    if starts is None:
        starts = lengths.cumsum(0) - lengths if offsets is None else offsets[:-1]
    first_rows = integers(starts)
    layout = read_layout(name, x, torch.cat((first_rows, first_rows[-1:])), lengths)
    return replace(layout, source=source._replace(starts=starts))
