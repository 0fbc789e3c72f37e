"""The scalar arguments of `attention`. Written so that torch.compile can trace the checks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_FLOAT32_TINY, _FLOAT32_MAX = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


class Options(NamedTuple):
    """The checked scalars. The plan's key, the operators' schemas and the features all follow from this.

    A field that is off its default is a feature, which a backend must list. Add new ones at the end.
    """

    left: int | None = None
    right: int | None = None
    scale: float | None = None
    dropout_p: float = 0.0
    softcap: float = 0.0
    num_splits: int | None = None
    deterministic: bool = False
    lse_grad: bool = False
    mask_grad: bool = False  # no argument: set when `attn_mask` requires a gradient


def check_options(
    causal: bool = False,
    window_size: Sequence[int | None] | None = None,
    softmax_scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    num_splits: int | None = None,
    deterministic: bool = False,
    lse_grad: bool = False,
) -> Options:
    """Runs on every call and is never cached, since 5.0 == 5: no earlier call can change its answer."""
    left, right = (None, None) if window_size is None else _window(window_size)
    if causal is not False and _flag("causal", causal):
        right = 0
    scale = None if softmax_scale is None else _number("softmax_scale", softmax_scale)
    if type(dropout_p) is not float or dropout_p:
        dropout_p = _number("dropout_p", dropout_p)
        if not 0 <= dropout_p < 1:
            raise ValueError(f"dropout_p must be at least 0 and less than 1, got {dropout_p}")
    softcap = 0.0 if softcap is None else _number("softcap", softcap)
    if softcap < 0:
        raise ValueError(f"softcap must not be negative, got {softcap}")
    if num_splits is not None and not (is_integer(num_splits) and num_splits >= 1):
        raise ValueError(f"num_splits must be None or an int of at least 1, got {num_splits!r}")
    deterministic = deterministic is not False and _flag("deterministic", deterministic)
    lse_grad = lse_grad is not False and _flag("lse_grad", lse_grad)
    return Options(left, right, scale, dropout_p, softcap, num_splits, deterministic, lse_grad)


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if isinstance(value, Tensor) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def is_integer(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)


def _flag(name: str, value: object) -> bool:
    if value is not True:
        check_choice(name, value, (False, True))
    return bool(value)


def _window(window_size: Any) -> tuple[int | None, int | None]:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window_size!r}")
    for side in window_size:
        if side is not None and not (is_integer(side) and side >= -1):
            raise ValueError(
                f"each side of window_size must be None, -1 or an int from 0 up, got {window_size!r}"
            )
    left, right = window_size
    return None if left == -1 else left, None if right == -1 else right


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, torch.SymFloat)):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    if value != 0 and not _FLOAT32_TINY <= abs(value) <= _FLOAT32_MAX:  # type: ignore[arg-type]
        raise ValueError(f"{name} must be within the range of float32, as kernels take it, got {value}")
    return float(value)
