"""What sets a case apart from the plainest one. A fault is known by the traits that it cannot do without."""

import math
from collections.abc import Iterator
from typing import Any

from attn_qa.witness.fuzzing.case import CACHES, Case
from attn_qa.witness.fuzzing.strides import BROADCASTS, FAR, UNALIGNED

Changes = dict[str, Any]
BACKWARD = "backward"

_PLAIN = Case()
_STRIDES = (
    dict.fromkeys(FAR, "strides past 2^31")
    | dict.fromkeys(UNALIGNED, "unaligned memory")
    | dict.fromkeys(BROADCASTS, "a broadcast")
    | {"dims apart": "a strided last axis"}
)
_OPTIONS = {
    "appended": "appending",
    "left_padding": "left padding",
    "shuffled": "a shuffled cache",
    "chunk": "chunks",
    "softcap": "softcap",
    "alibi": "ALiBi",
    "sinks": "sinks",
    "dropout": "dropout",
    "deterministic": "deterministic",
    "lse_grad": "the LSE's gradient",
    "lse": "the LSE",
}


def traits(case: Case) -> dict[str, Changes]:
    """Each with the changes that take it away. The rarest come first."""
    return dict(each for kind in (_size, _contents, _options, _shapes) for each in kind(case))


def _size(case: Case) -> Iterator[tuple[str, Changes]]:
    def short(lengths: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(length if length <= 512 else 384 + length % 128 for length in lengths)

    small = {"batch": min(case.batch, 3), "queries": short(case.queries), "keys": short(case.keys)}
    small |= {"kv_heads": min(case.kv_heads, 2), "heads": min(case.kv_heads, 2) * case.group}
    sizes = {
        **{f"over 2^31 elements in {name}": math.prod(case.shape(name)) >= 2**31 for name in case.tensors},
        "over 65,535 sequences": case.batch >= 2**16,
        "over 65,535 heads": case.heads >= 2**16,
        "over 2^31 scores": case.scores >= 2**31,
    }
    if name := next((name for name, is_past in sizes.items() if is_past), None):
        yield name, small


def _contents(case: Case) -> Iterator[tuple[str, Changes]]:
    """These leave the shapes alone, so taking them away compiles little."""
    if case.values:
        yield case.values, {"values": ""}
    if case.scale is not None:
        yield "a scale" if case.scale > 0 else "a scale of 0 or less", {"scale": None}
    if case.hidden not in ("", "False", "-inf"):
        yield "a finite number that hides keys", {"hidden": "-inf"}
    if case.poison:
        yield "NaN in unused memory", {"poison": False}
    named = {name: _STRIDES.get(how, "other strides") for name, how in case.strides.items()}
    for trait in sorted(set(named.values())):
        yield trait, {"strides": {name: how for name, how in case.strides.items() if named[name] != trait}}


def _options(case: Case) -> Iterator[tuple[str, Changes]]:
    if case.mask:
        yield "a mask", {"mask": ""}
    if case.mask and "k" not in case.mask_axes:
        yield "a mask that is broadcast over the keys", {"mask_axes": case.mask_axes + "k"}
    if case.float32_mask:
        yield "a mask in float32", {"float32_mask": False}
    for field, name in _OPTIONS.items():
        if getattr(case, field):
            yield name, {field: getattr(_PLAIN, field)}
    if case.num_splits:
        yield "num_splits=1" if case.num_splits == 1 else "several splits", {"num_splits": None}
    for name, value in case.settings.items():
        yield f"{name}={value}", {"settings": {each: x for each, x in case.settings.items() if each != name}}
    if case.left is not None or case.right:
        yield "a window", {"left": None, "right": 0 if case.right == 0 else None}
    if case.right == 0:
        yield "causal", {"right": None}


def _shapes(case: Case) -> Iterator[tuple[str, Changes]]:
    if 0 in case.queries + case.keys:
        filled = {side: tuple(length or 1 for length in getattr(case, side)) for side in ("queries", "keys")}
        yield "an empty sequence", filled
    if case.dim != case.value_dim:
        yield "unequal head dimensions", {"value_dim": case.dim}
    if case.dim not in (64, 128):
        usual = 64 if case.dim < 96 else 128
        value_dim = usual if case.dim == case.value_dim else case.value_dim
        yield "an unusual head dimension", {"dim": usual, "value_dim": value_dim}
    if case.group > 1:
        yield "grouped heads", {"heads": case.kv_heads}
    if case.dtype != _PLAIN.dtype:
        yield case.dtype, {"dtype": _PLAIN.dtype}
    if case.layout != "dense":
        longest = {"queries": (max(case.queries),), "keys": (max(case.keys),)}
        yield "a cache" if case.layout in CACHES else f"{case.layout} input", {"layout": "dense", **longest}
    if case.backward:
        yield BACKWARD, {"backward": False}
