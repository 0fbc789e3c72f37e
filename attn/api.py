"""The public calls: attention, explain and status."""

from __future__ import annotations

import functools
import inspect
import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor

from attn.backends import BACKENDS
from attn.backends.base import Status
from attn.execution import kernels, shortcuts
from attn.execution.padding import Placement, place
from attn.selection import dispatch
from attn.selection.choice import Explanation
from attn.spec.call import Call, Extent, gpu_of
from attn.spec.lengths import Integers, Packing
from attn.spec.options import check_options, check_ranks, describe

if TYPE_CHECKING:
    from attn.parallel import ContextParallel

_SWAPPED_AXES = {"sbhd": (0, 1), "bhsd": (1, 2)}
_SEQUENCE_ARGUMENTS = (
    "cu_seqlens_q",
    "cu_seqlens_kv",
    "seqlens_q",
    "seqlens_kv",
    "max_seqlen_q",
    "max_seqlen_kv",
)
_NO_SEQUENCES = [True] * len(_SEQUENCE_ARGUMENTS)
_OPTIONS = tuple(inspect.signature(check_options).parameters)
_DENSE = Placement(None, None)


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
    num_splits: int | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    lse_layout: str = "head_major",
    backend: str | None = None,
    cp: ContextParallel | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Scaled dot-product attention on the best backend that can serve it, or on `backend` alone.

    `qkv_format` names the axes: batch, sequence, heads and dim, or "thd" for packed tokens. Causal masks
    and `window_size=(left, right)` align bottom-right; the window is inclusive, and -1 or None leaves a side
    open. A query that sees no key gives zeros and an LSE of -inf. Packed input takes lengths or prefix sums
    for each side, or a `Packing`; lengths with a dense format mean right padding.

    Returns the output in `qkv_format`, and with `return_lse` the float32 log-sum-exp of each query's
    scores, (batch, heads, length) or (heads, tokens), which carries no gradient.
    """
    as_given = qkv_format in ("bshd", "thd") and not torch._C._is_any_autocast_enabled()
    if not as_given:
        q, k, v = _canonical(q, k, v, qkv_format)
    options = (
        causal,
        window_size,
        softmax_scale,
        dropout_p,
        softcap,
        num_splits,
        deterministic,
        lse_layout,
        backend,
    )
    slot = None
    if cp is None and not torch.compiler.is_compiling():
        no_raw_offsets = cu_seqlens_q is cu_seqlens_kv is seqlens_q is seqlens_kv is None
        if no_raw_offsets and max_seqlen_q is max_seqlen_kv is None:
            slot = shortcuts.slot(q, k, v, qkv_format, packing, return_lse, options)
    if slot:
        out, lse = slot[0](q, k, v, None if packing is None else packing.offsets)
    else:
        if as_given:
            check_ranks(q, k, v, qkv_format)
        sequences = (cu_seqlens_q, cu_seqlens_kv, seqlens_q, seqlens_kv, max_seqlen_q, max_seqlen_kv)
        packing = _packing(q, packing, sequences)
        if cp is not None:
            out, lse = _attend_in_parallel(cp, q, k, v, options, packing, backend)
        else:
            out, lse = _attend(q, k, v, options, packing, backend, return_lse, slot)
    if qkv_format in _SWAPPED_AXES:
        out = out.transpose(*_SWAPPED_AXES[qkv_format])
    if not return_lse:
        return out
    return out, (lse.mT if lse_layout == "token_major" else lse).float()


def explain(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Explanation:
    """What `attention` would run for the same arguments, and why not the others. Runs no kernel."""
    bound = inspect.signature(attention).bind(q, k, v, **arguments)
    bound.apply_defaults()
    given = bound.arguments
    q, k, v = _canonical(q, k, v, given["qkv_format"])
    packing = _packing(q, given["packing"], tuple(given[name] for name in _SEQUENCE_ARGUMENTS))
    options = tuple(given[name] for name in _OPTIONS)
    if given["cp"] is not None:
        call = _call(q, k, v, options, None, fit=False)
        return _checked_cp(given["cp"]).explain(call, packing, given["backend"], q.dim() == 3)
    offsets = None if packing is None else place(packing, q, k).offsets
    return dispatch.explanation(
        _call(q, k, v, options, None if offsets is None else offsets.extent), given["backend"]
    )


def status() -> dict[str, Status]:
    """Whether each backend's library is installed and loads. Imports them, and never raises."""
    return {name: backend.status for name, backend in BACKENDS.items()}


def _canonical(q: Tensor, k: Tensor, v: Tensor, qkv_format: str) -> tuple[Tensor, Tensor, Tensor]:
    """The tensors as kernels take them: sequence before heads, and in autocast's dtype."""
    check_ranks(q, k, v, qkv_format)
    if qkv_format in _SWAPPED_AXES:
        axes = _SWAPPED_AXES[qkv_format]
        q, k, v = q.transpose(*axes), k.transpose(*axes), v.transpose(*axes)
    if torch._C._is_any_autocast_enabled() and not q.is_meta and torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = (
            x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in (q, k, v)
        )
    return q, k, v


def _packing(q: Tensor, packing: Packing | None, sequences: tuple[Any, ...]) -> Packing | None:
    if [value is None for value in sequences] != _NO_SEQUENCES:
        given = {
            name: value
            for name, value in zip(_SEQUENCE_ARGUMENTS, sequences, strict=True)
            if value is not None
        }
        if packing is not None:
            raise ValueError(f"pass either packing or {', '.join(given)}, not both")
        return Packing(**given, device=q.device)
    if packing is None and q.dim() == 3:
        raise ValueError("qkv_format='thd' needs cu_seqlens_q, seqlens_q or packing")
    if packing is not None and not isinstance(packing, Packing):
        raise TypeError(f"packing must be an attn.Packing, got {type(packing).__name__}")
    return packing


def _warn_of_one_padded_side(packing: Packing, q: Tensor, k: Tensor, call: Call) -> None:
    """Self-attention with one side's lengths left out is well defined, and never what was meant."""
    if q.dim() == 3 or q.shape[1] != k.shape[1]:
        return
    if packing.kv is None:
        given, missing, effect = "seqlens_q", "seqlens_kv", "queries see the keys in the padding"
    elif packing.q is None and (call.causal or call.windowed):
        given, missing, effect = "seqlens_kv", "seqlens_q", "the mask is shifted by the padding"
    else:
        return
    warnings.warn(
        f"{given} is given without {missing}, so that side counts as unpadded and {effect}. "
        f"Pass {missing} too: for self-attention, the same lengths",
        stacklevel=4,
    )


def _needs_grad(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled()


def _metadata(q: Tensor, k: Tensor, v: Tensor) -> tuple[Any, Any, Any]:
    return (q.shape, k.shape, v.shape), (q.dtype, k.dtype, v.dtype), (q.device, k.device, v.device)


def _call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: tuple[Any, ...],
    extent: Extent | None,
    return_lse: bool = True,
    fit: bool = True,
) -> Call:
    always_deterministic = torch.are_deterministic_algorithms_enabled()
    key = (_metadata(q, k, v), _needs_grad(q, k, v), always_deterministic, extent, bool(return_lse), fit)
    try:
        return _cached_call(key, *options)
    except TypeError:  # an unhashable argument, such as a list for the window; bad input raises again
        pass
    return _cached_call.__wrapped__(key, *options)


@functools.lru_cache(maxsize=4096, typed=True)
def _cached_call(key: tuple[Any, ...], *options: Any) -> Call:
    (shapes, dtypes, devices), needs_grad, always_deterministic, extent, return_lse, fit = key
    call = describe(check_options(*options), shapes, dtypes, devices, needs_grad)
    call = call._replace(
        gpu=gpu_of(call.device),
        deterministic=call.deterministic or always_deterministic,
        needs_lse=needs_grad or return_lse,
    )
    return call.fit(extent or call.extent, call.left, call.right) if fit else call


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: tuple[Any, ...],
    packing: Packing | None,
    backend: str | None,
    return_lse: bool,
    slot: list[shortcuts.Shortcut] | None,
) -> tuple[Tensor, Tensor]:
    offsets, places = _DENSE if packing is None else place(packing, q, k)
    compiling = torch.compiler.is_compiling()
    if compiling:
        checked, needs_grad = check_options(*options), _needs_grad(q, k, v)
        describe(checked, *_metadata(q, k, v), needs_grad)
    else:
        call = _call(q, k, v, options, None if offsets is None else offsets.extent, return_lse)
        if packing is not None and places is not None:
            _warn_of_one_padded_side(packing, q, k, call)
    if places is not None:
        q, k, v = places[0].gather(q), places[1].gather(k), places[1].gather(v)
    if compiling:
        from attn import library  # registering ops takes time that eager programs need not spend

        out, lse = library.attend(q, k, v, checked, offsets, needs_grad, backend)
    else:
        chosen = dispatch.backend_for(call, backend)
        out, lse = kernels.attend(chosen, q, k, v, call, offsets)
        if slot is not None:
            slot.append(kernels.for_tensors_like(chosen, q, k, v, call))
    if places is not None:
        out = places[0].scatter(out, 0.0)
        lse = places[0].scatter(lse.mT, -math.inf).mT if return_lse else lse
    return out, lse


def _attend_in_parallel(
    cp: ContextParallel,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: tuple[Any, ...],
    packing: Packing | None,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    if torch.compiler.is_compiling():  # its schedule is planned on the host, so it runs outside the graph
        return torch.compiler.disable(_attend_in_parallel)(cp, q, k, v, options, packing, backend)  # type: ignore[no-any-return]
    return _checked_cp(cp).attend(q, k, v, _call(q, k, v, options, None, fit=False), packing, backend)


def _checked_cp(cp: object) -> ContextParallel:
    from attn.parallel import ContextParallel

    if not isinstance(cp, ContextParallel):
        raise TypeError(f"cp must be an attn.ContextParallel, got {type(cp).__name__}")
    return cp
