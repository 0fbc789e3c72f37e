"""The public calls: attention, explain and status."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor

from attn import torch_private
from attn.backends import BACKENDS
from attn.backends.base import Status
from attn.execution import compiled, derivatives, kernels, masking
from attn.execution.step import step_of
from attn.selection import dispatch
from attn.selection.choice import Explanation
from attn.spec.lengths import Integers, Lengths, Packing, RawLengths
from attn.spec.operands import Operands, additive, check_agreement, check_ranks
from attn.spec.optional import check_optional
from attn.spec.options import Options, check_choice, check_options

if TYPE_CHECKING:
    from attn.parallel import ContextParallel

_SWAPPED_AXES = {"sbhd": (0, 1), "bhsd": (1, 2)}
_16_BITS = (torch.float16, torch.bfloat16)
_AUTOCAST_DTYPES = (*_16_BITS, torch.float32)


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Any
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Any
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    qkv_format: str = "bshd",
    causal: bool = False,
    window_size: Sequence[int | None] | None = None,
    softmax_scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    cu_seqlens_q: Integers | None = None,
    cu_seqlens_kv: Integers | None = None,
    seqlens_q: Integers | None = None,
    seqlens_kv: Integers | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    packing: Packing | None = None,
    block_table: Tensor | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    attn_mask: Tensor | None = None,
    num_splits: int | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    lse_layout: str = "head_major",
    lse_grad: bool = False,
    backend: str | None = None,
    cp: ContextParallel | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Scaled dot-product attention on the best backend that can serve it, or on `backend` alone.

    `qkv_format` names the axes: batch, sequence, heads and dim, or "thd" for packed tokens. Causal masks
    and `window_size=(left, right)` align bottom-right; the window is inclusive, and -1 or None leaves a side
    open. A query that sees no key gives zeros and an LSE of -inf. Packed input takes lengths or prefix sums
    for each side, or a `Packing`; lengths with a dense format mean right padding. With `block_table`, k and v
    are (pages, page size, heads, dim). `sinks` join each row's softmax. `alibi_slopes` and `attn_mask` apply
    on top of the other masks.

    Returns the output in `qkv_format`, and with `return_lse` the float32 log-sum-exp of each query's
    scores, (batch, heads, length) or (heads, tokens), which carries a gradient only with `lse_grad`.
    """
    options = check_options(
        causal, window_size, softmax_scale, dropout_p, softcap, num_splits, deterministic, lse_grad
    )
    if options.lse_grad and not return_lse:
        raise ValueError("lse_grad=True needs return_lse=True")
    check_settings(lse_layout, backend)
    raw = (cu_seqlens_q, cu_seqlens_kv, seqlens_q, seqlens_kv, max_seqlen_q, max_seqlen_kv)
    given = Operands(q, k, v, None, block_table, sinks, alibi_slopes, attn_mask)
    operands, options, lengths, real_q = _checked(given, options, qkv_format, packing, raw, cp)
    needs_lse = bool(return_lse)
    if cp is not None:
        out, lse = _attend_in_parallel(cp, operands, options, lengths, backend)
    elif torch.compiler.is_compiling():
        out, lse = compiled.attend(operands, options, lengths, needs_lse, backend)
    else:
        layer = step_of(operands, lengths).layer(operands, options, lengths, needs_lse, backend)
        out, lse = layer.run(operands, needs_lse)
    if real_q is not None:
        out, lse = masking.clear_padding(out, lse, real_q, needs_lse)
    if return_lse and out.is_cuda:
        lse = kernels.lse_with_nan(out, lse)
    if qkv_format in _SWAPPED_AXES:
        out = out.transpose(*_SWAPPED_AXES[qkv_format])
    if not return_lse:
        return out
    return out, (lse.mT if lse_layout == "token_major" else lse).float()


def explain(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Explanation:
    """What `attention` would run for the same arguments, and why not the others. Runs no kernel."""
    bound = inspect.signature(attention).bind(q, k, v, **arguments)
    bound.apply_defaults()
    named = bound.arguments
    options = check_options(*(named[name] for name in inspect.signature(check_options).parameters))
    forced, cp = named["backend"], named["cp"]
    check_settings(named["lse_layout"], forced)
    given = Operands(**{name: named[name] for name in Operands._fields if name in named})
    raw = tuple(named[name] for name in RawLengths._fields)
    operands, options, lengths, _ = _checked(given, options, named["qkv_format"], named["packing"], raw, cp)
    if cp is not None:
        return _checked_cp(cp).explain(operands, options, lengths, forced)
    layer = step_of(operands, lengths).layer(operands, options, lengths, bool(named["return_lse"]), forced)
    if layer.finish_check is not None:
        layer.finish_check()
    return dispatch.explanation(layer.plan.call, forced)


def status() -> dict[str, Status]:
    """Whether each backend's library is installed and loads. Imports them, and never raises."""
    return {name: backend.status for name, backend in BACKENDS.items()}


def check_settings(lse_layout: str, backend: str | None) -> None:
    """The arguments that no kernel sees."""
    if type(lse_layout) is not str or lse_layout != "head_major":
        check_choice("lse_layout", lse_layout, ("head_major", "token_major"))
    if backend is not None:
        check_choice("backend", backend, (*BACKENDS, None))


def _checked(
    given: Operands,
    options: Options,
    qkv_format: str,
    packing: Packing | None,
    raw: tuple[Any, ...],
    cp: ContextParallel | None,
) -> tuple[Operands, Options, Lengths | None, Tensor | None]:
    """The call as a step takes it. If its lengths went into its mask, the last marks the real queries."""
    operands, options = _operands(given, options, qkv_format)
    if torch_private.is_transforming():
        derivatives.refuse_transforms(operands)
    lengths = _lengths(qkv_format, packing, given.block_table, raw)
    if lengths is None or given.attn_mask is None or cp is not None:
        return operands, options, lengths, None
    check_agreement(operands.metadata(), paged=given.block_table is not None)
    packing = step_of(operands, lengths).packing(lengths, operands)
    operands, options, real_q = masking.fold_lengths(operands, options, packing)
    return operands, options, None, real_q


def _operands(operands: Operands, options: Options, qkv_format: str) -> tuple[Operands, Options]:
    """The tensors as kernels take them: sequence before heads, and in autocast's dtype."""
    q, k, v, _, table, sinks, slopes, mask = operands
    check_ranks(q, k, v, qkv_format, table is not None)
    if qkv_format in _SWAPPED_AXES:
        axes = _SWAPPED_AXES[qkv_format]
        q = q.transpose(*axes)
        if table is None:
            k, v = k.transpose(*axes), v.transpose(*axes)
        operands = Operands(q, k, v, None, table, sinks, slopes, mask)
    if torch_private.is_any_autocast_enabled() and not q.is_meta and torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = (x.to(dtype) if x.dtype in _AUTOCAST_DTYPES else x for x in (q, k, v))
        # A float32 mask stays: 16 bits would lose the differences of a position bias.
        if isinstance(mask, Tensor) and mask.dtype != q.dtype and mask.dtype in _16_BITS:
            mask = additive(mask, torch.float32)
        operands = Operands(q, k, v, None, table, sinks, slopes, mask)
    if table is None and sinks is None and slopes is None and mask is None:
        return operands, options
    return check_optional(operands, options)


def _lengths(
    qkv_format: str, packing: Packing | None, block_table: Tensor | None, raw: tuple[Any, ...]
) -> Lengths | None:
    for value in raw:
        if value is not None:
            lengths = RawLengths(*raw)
            if packing is not None:
                raise ValueError(f"pass either packing or {', '.join(lengths.given())}, not both")
            return lengths
    if packing is None and block_table is not None:
        raise ValueError("block_table needs seqlens_kv, the number of keys in each sequence")
    if packing is None and qkv_format == "thd":
        raise ValueError("qkv_format='thd' needs cu_seqlens_q, seqlens_q or packing")
    if packing is not None and not isinstance(packing, Packing):
        raise TypeError(f"packing must be an attn.Packing, got {type(packing).__name__}")
    return packing


def _attend_in_parallel(
    cp: ContextParallel, operands: Operands, options: Options, lengths: Lengths | None, backend: str | None
) -> tuple[Tensor, Tensor]:
    if torch.compiler.is_compiling():  # its schedule is planned on the host, so it runs outside the graph
        return torch.compiler.disable(_attend_in_parallel)(cp, operands, options, lengths, backend)  # type: ignore[no-any-return]
    plan = _checked_cp(cp).plan(operands, options, lengths, backend)
    return plan.run(operands.q, operands.k, operands.v, operands.sinks)


def _checked_cp(cp: object) -> ContextParallel:
    from attn.parallel import ContextParallel

    if not isinstance(cp, ContextParallel):
        raise TypeError(f"cp must be an attn.ContextParallel, got {type(cp).__name__}")
    return cp
