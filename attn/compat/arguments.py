"""Turn FlashAttention's arguments into those of `attention`, and call it."""

from __future__ import annotations

import numbers
import operator
from typing import Any

from torch import SymFloat, SymInt, Tensor
from torch.nn.functional import pad

from attn.api import attention
from attn.errors import BackendError
from attn.spec.operands import Operands, check_agreement

_SPEED_ONLY = ("pack_gqa", "sm_margin", "scheduler_metadata")
_NO_FP8 = "attn has no FP8"
_REFUSED = {
    "q_descale": _NO_FP8,
    "k_descale": _NO_FP8,
    "v_descale": _NO_FP8,
    "qv": "concatenate it to q, and v to k",
    "attention_chunk": "pass each chunk as a sequence, or give attn.attention an attn_mask",
}


def options_of(
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    num_splits: int = 0,
    **others: Any,
) -> dict[str, Any]:
    """`others` are FA3's remaining keywords."""
    for name, value in others.items():
        if name not in _REFUSED and name not in _SPEED_ONLY:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if name in _REFUSED and (isinstance(value, Tensor) or value):
            raise NotImplementedError(f"{name} is not supported: {_REFUSED[name]}")
    return {
        "softmax_scale": scalar(softmax_scale),
        "causal": scalar(causal),
        "window_size": _window(window_size),
        "softcap": scalar(softcap),
        "alibi_slopes": alibi_slopes.detach() if isinstance(alibi_slopes, Tensor) else alibi_slopes,
        "num_splits": scalar(num_splits) or None,
    }


def scalar(value: Any) -> Any:
    """FA2 lets a tensor or a NumPy scalar pass for a number."""
    if value is None or isinstance(value, (int, float, SymInt, SymFloat)):
        return value
    return value.item() if hasattr(value, "item") else value


def bound(max_seqlen: Any) -> int | None:
    """A tensor would cost a read of its own, so the longest length is then found from the offsets."""
    if isinstance(max_seqlen, (int, SymInt)):
        return max_seqlen  # type: ignore[return-value]
    return operator.index(max_seqlen) if isinstance(max_seqlen, numbers.Integral) else None


def one_table(block_table: Tensor | None, page_table: Tensor | None) -> Tensor | None:
    if block_table is not None and page_table is not None:
        raise ValueError("pass either block_table or page_table, not both: they mean the same")
    return page_table if block_table is None else block_table


def attend(
    q: Tensor, k: Tensor, v: Tensor, needs_lse: bool, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """For tensors whose ranks are checked. Fused kernels need head dimensions that are multiples of 8."""
    dim_qk, dim_v = q.shape[-1], v.shape[-1]
    if dim_qk % 8 or dim_v % 8:
        # Padding would hide a mismatch.
        check_agreement(Operands(q, k, v).metadata(), options.get("block_table") is not None)
        if options["softmax_scale"] is None:
            options = options | {"softmax_scale": dim_qk**-0.5}
        q, k, v = (pad(x, (0, -x.shape[-1] % 8)) for x in (q, k, v))
        out, lse = attend(q, k, v, needs_lse, options)
        return out[..., :dim_v], lse
    try:
        if needs_lse:
            return attention(q, k, v, return_lse=True, **options)
        return attention(q, k, v, **options), None
    except BackendError:
        if options["num_splits"] is None:
            raise
    # To FA2 it is a matter of speed, and most backends take no number.
    return attend(q, k, v, needs_lse, options | {"num_splits": None})


def _window(window: Any) -> Any:
    """To FA2, any negative side is open."""
    is_plain = type(window) is tuple and len(window) == 2 and type(window[0]) is type(window[1]) is int
    if is_plain and window[0] < 0 and window[1] < 0:  # the default is spared all further checks
        return None
    if hasattr(window, "tolist"):
        window = window.tolist()
    if not isinstance(window, (tuple, list)):
        return window
    return [-1 if isinstance(side, int) and side < 0 else side for side in map(scalar, window)]
