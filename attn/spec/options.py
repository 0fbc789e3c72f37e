"""Turn the arguments of `attention` into one validated Call. Written so that torch.compile can trace it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn.backends import BACKENDS
from attn.spec.call import Call, Extent

FORMATS = ("bshd", "sbhd", "bhsd", "thd")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_BACKEND_NAMES = tuple(BACKENDS)
_FLOAT32_TINY, _FLOAT32_MAX = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


class Options(NamedTuple):
    """The arguments that do not depend on any tensor, checked."""

    left: int | None
    right: int | None
    scale: float | None
    dropout_p: float
    softcap: float
    num_splits: int | None
    deterministic: bool


def check_options(
    causal: bool,
    window_size: Sequence[int | None] | None,
    softmax_scale: float | None,
    dropout_p: float,
    softcap: float | None,
    num_splits: int | None,
    deterministic: bool,
    lse_layout: str,
    backend: str | None,
) -> Options:
    _check_choice("causal", causal, (False, True))
    _check_choice("deterministic", deterministic, (False, True))
    _check_choice("lse_layout", lse_layout, ("head_major", "token_major"))
    _check_choice("backend", backend, (*_BACKEND_NAMES, None))
    left, right = _window(window_size)
    scale = None if softmax_scale is None else _number("softmax_scale", softmax_scale)
    dropout_p = _number("dropout_p", dropout_p)
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and less than 1, got {dropout_p}")
    softcap = 0.0 if softcap is None else _number("softcap", softcap)
    if softcap < 0:
        raise ValueError(f"softcap must not be negative, got {softcap}")
    if num_splits is not None and not (_is_integer(num_splits) and num_splits >= 1):
        raise ValueError(f"num_splits must be None or an int of at least 1, got {num_splits!r}")
    return Options(left, 0 if causal else right, scale, dropout_p, softcap, num_splits, bool(deterministic))


def check_format(qkv_format: str) -> None:
    _check_choice("qkv_format", qkv_format, FORMATS)


def check_ranks(q: Tensor, k: Tensor, v: Tensor, qkv_format: str) -> None:
    tensors = isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)
    plain = tensors and not (q.is_nested or k.is_nested or v.is_nested)
    if plain and qkv_format in FORMATS and q.ndim == k.ndim == v.ndim == len(qkv_format):
        return
    check_format(qkv_format)
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if x.is_nested:
            raise TypeError(
                f"{name} is a nested tensor; pass its values() with qkv_format='thd', "
                "and its offsets() as cu_seqlens_q or cu_seqlens_kv"
            )
        if x.dim() != len(qkv_format):
            raise ValueError(
                f"qkv_format={qkv_format!r} needs {len(qkv_format)} dimensions, "
                f"but {name} has shape {tuple(x.shape)}"
            )


def describe(
    options: Options,
    shapes: tuple[torch.Size, torch.Size, torch.Size],
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    devices: tuple[torch.device, torch.device, torch.device],
    needs_grad: bool,
) -> Call:
    """The call on tensors in (batch, length, heads, dim) or (tokens, heads, dim) order, as if dense.

    It has yet to be given its GPU and fitted to its lengths.
    """
    q, k, v = shapes
    if dtypes[0] not in _DTYPES:
        raise TypeError(f"q must be float16, bfloat16, float32 or float64, got {dtypes[0]}")
    for name, index in (("k", 1), ("v", 2)):
        if dtypes[index] != dtypes[0]:
            raise TypeError(f"{name} is {dtypes[index]} and q is {dtypes[0]}; they must have one dtype")
        if devices[index] != devices[0]:
            raise ValueError(
                f"{name} is on {devices[index]} and q is on {devices[0]}; they must share a device"
            )
    if len(q) == 4 and not q[0] == k[0] == v[0]:
        raise ValueError(f"q, k and v must have one batch size, got {q[0]}, {k[0]} and {v[0]}")
    if k[-3] != v[-3]:
        raise ValueError(f"k and v must have one length, got {k[-3]} and {v[-3]}")
    if k[-2] != v[-2]:
        raise ValueError(f"k and v must have one number of heads, got {k[-2]} and {v[-2]}")
    if q[-2] == 0 or k[-2] == 0 or q[-2] % k[-2] != 0:
        raise ValueError(f"the heads of q ({q[-2]}) must be a positive multiple of the heads of k ({k[-2]})")
    if q[-1] != k[-1]:
        raise ValueError(f"q and k must have one head dimension, got {q[-1]} and {k[-1]}")
    if q[-1] == 0 or v[-1] == 0:
        raise ValueError(f"head dimensions must be positive, got {q[-1]} for q and {v[-1]} for v")
    return Call(
        device=devices[0],
        gpu=None,
        dtype=dtypes[0],
        extent=Extent.dense(q[0] if len(q) == 4 else 1, q[-3], k[-3]),
        heads_q=q[-2],
        heads_kv=k[-2],
        dim_qk=q[-1],
        dim_v=v[-1],
        scale=q[-1] ** -0.5 if options.scale is None else options.scale,
        left=options.left,
        right=options.right,
        dropout_p=options.dropout_p,
        softcap=options.softcap,
        num_splits=options.num_splits,
        deterministic=options.deterministic,
        needs_grad=needs_grad,
    )


def _window(window_size: Any) -> tuple[int | None, int | None]:
    if window_size is None:
        return None, None
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window_size!r}")
    for side in window_size:
        if side is not None and not (_is_integer(side) and side >= -1):
            raise ValueError(
                f"each side of window_size must be None, -1 or an int from 0 up, got {window_size!r}"
            )
    left, right = (None if side is None or side == -1 else side for side in window_size)
    return left, right


def _is_integer(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, torch.SymFloat)):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    if value != 0 and not _FLOAT32_TINY <= abs(value) <= _FLOAT32_MAX:  # type: ignore[arg-type]
        raise ValueError(f"{name} must be within the range of float32, as kernels take it, got {value}")
    return float(value)


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if isinstance(value, Tensor) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
