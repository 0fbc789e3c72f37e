"""Name a call's kind: its dtype and the options in use, but not its sizes. Each kind needs a check."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..reading.arguments import LEAVE_THE_ANSWER_ALONE, Arguments

_IN_EVERY_CALL = "q k v out lse dout dq dk dv dsinks scale max_seqlen_q max_seqlen_k"
# They qualify another argument, and some libraries set them whether or not that one is given.
_QUALIFIERS = "rotary_sin rotary_interleaved v_new"
_NO_OPTIONS = LEAVE_THE_ANSWER_ALONE.union(_IN_EVERY_CALL.split(), _QUALIFIERS.split())
_WINDOW_SIDES = ("window_size_left", "window_size_right")
_WORDS = {
    "alibi_slopes": "ALiBi",
    "attention_chunk": "chunks",
    "bias": "mask",
    "cu_seqlens_k": "packed",
    "cu_seqlens_q": "packed",
    "custom_mask_type": "causal",
    "dropout_p": "dropout",
    "k_descale": "scales",
    "k_new": "appending",
    "page_table": "pages",
    "q_descale": "scales",
    "rotary_cos": "rotary",
    "seqused_k": "lengths",
    "seqused_q": "lengths",
    "starts_k": "padding between sequences",
    "starts_q": "padding between sequences",
    "v_descale": "scales",
    "window_size": "window",
    "window_size_left": "window",
    "window_size_right": "window",
}


def kind_of(call: Arguments, own_words: Mapping[str, str]) -> str:
    words = _WORDS | {**own_words}
    given = call.given()
    if given.get("causal"):  # It is a right side of 0, and some callers say both.
        given.pop("window_size_right", None)
    options = {words.get(name, name) for name, value in given.items() if _is_in_use(name, value)}
    return ", ".join([str(given["q"].dtype).removeprefix("torch."), *sorted(options)])


def _is_in_use(name: str, value: Any) -> bool:
    if name in _NO_OPTIONS:
        return False
    if isinstance(value, Tensor):
        return bool(value.numel())
    return bool(value != -1) if name in _WINDOW_SIDES else bool(value)
