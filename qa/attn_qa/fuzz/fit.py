"""Make a case one that a library can be given, and say what it costs."""

import math
from typing import Any

from attn_qa.witness.fuzzing import strides
from attn_qa.witness.fuzzing.case import CACHES, Case
from attn_qa.witness.fuzzing.subject import Subject

_PLAIN = Case()
# Each of these features is the field of that name. The others are causal, window, groups, unequal (head
# dimensions), empty (sequences), ragged_queries (over a cache) and strides.
_OPTIONS = (
    *("chunk", "softcap", "alibi", "sinks", "mask", "backward", "deterministic", "lse", "lse_grad"),
    *("num_splits", "appended", "left_padding", "shuffled", "dropout"),
)
_FLOAT16_LARGEST = 65504
_TILE = 128


def fit(case: Case, subject: Subject) -> Case:
    """Without the features that its layout lacks, and without fields that would have no effect."""
    features = subject.takes[case.layout].split()
    case = case.but(**{name: getattr(_PLAIN, name) for name in _OPTIONS if name not in features})
    for step in (_shapes, _options, _mask, _memory):
        case = case.but(**step(case, features))
    return case


def _shapes(case: Case, features: list[str]) -> dict[str, Any]:
    is_ragged = case.layout != "dense"
    has_ragged_queries = is_ragged and (case.layout not in CACHES or "ragged_queries" in features)
    least = 0 if "empty" in features else 1

    def lengths(given: tuple[int, ...], may_differ: bool) -> tuple[int, ...]:
        kept = tuple(max(length, least) for length in given[: case.batch if may_differ else 1])
        return kept[:1] if len(set(kept)) == 1 else kept

    keys = lengths(case.keys, is_ragged)
    return {
        "queries": lengths(case.queries, has_ragged_queries),
        "keys": keys,
        "heads": case.heads if "groups" in features else case.kv_heads,
        "value_dim": case.value_dim if "unequal" in features else case.dim,
        "spare": case.spare * is_ragged,
        "page_size": (case.page_size or 16) if case.layout == "paged" else 0,
        "appended": min(case.appended, *keys),
        "shuffled": case.shuffled and case.batch > 1,
    }


def _options(case: Case, features: list[str]) -> dict[str, Any]:
    backward = case.backward and not case.is_fp8
    takes_window = "window" in features
    return {
        "left": case.left if takes_window else None,
        "right": case.right if takes_window or (case.right == 0 and "causal" in features) else None,
        "backward": backward,
        "deterministic": case.deterministic and backward,
        "dropout": case.dropout * backward,
        "lse_grad": case.lse_grad and case.lse and backward,
        "values": "" if "gradients" in case.values and not backward else case.values,
    }


def _mask(case: Case, features: list[str]) -> dict[str, Any]:
    if not case.mask or not math.prod(case.shape("q")[:2] + case.shape("k")[:2]):
        return {"mask": "", "mask_axes": "", "hidden": "", "float32_mask": False}
    hidden = "-inf" if case.mask == "noise" else case.hidden or "-inf"
    float32 = case.float32_mask and hidden != "False" and case.dtype != "float32"
    if hidden[1].isdigit() and case.dtype == "float16" and not float32 and -float(hidden) > _FLOAT16_LARGEST:
        hidden = "-1e4"
    return {"hidden": hidden, "float32_mask": float32}


def _memory(case: Case, features: list[str]) -> dict[str, Any]:
    def suits(name: str, how: str) -> bool:
        if name not in case.tensors or "strides" not in features or not how:
            return False
        if how in ("shared batch", "rows first") and len(case.shape(name)) == 3:
            return False
        has_spare_rows = case.layout == "padded" or (case.layout in CACHES and name in ("k", "v"))
        if how in strides.BROADCASTS and has_spare_rows and name != "mask":  # A row is used or unused.
            return how == "shared heads" and not case.appended
        return True

    return {
        "strides": {name: how for name, how in sorted(case.strides.items()) if suits(name, how)},
        "strength": case.strength if case.values else 1.0,
    }


def need(case: Case) -> int:
    """Roughly, the bytes of its inputs, its results and a kernel's workspace."""
    sizes = {name: math.prod(case.shape(name)) * case.item_bytes(name) for name in case.tensors}
    inputs = sum(max(strides.span(case, name) * case.item_bytes(name), sizes[name]) for name in sizes)
    out = sizes["q"] * case.value_dim // case.dim * (2 if case.is_fp8 else 1)
    results = out * (1 + 2 * (case.num_splits or 0))
    if case.backward:
        # Gradients are added up in float32, over whole tiles.
        rows = case.total(case.queries) + case.batch * _TILE
        results += sizes["q"] + sizes["k"] + sizes["v"] + 4 * rows * case.heads * case.dim
        if case.group > 1:
            rows = case.total(case.keys) + case.batch * _TILE
            results += 4 * rows * case.kv_heads * (case.dim + case.value_dim)
    return inputs + max(results, 2 * sizes.get("mask", 0), sizes["k"] + sizes["v"])
