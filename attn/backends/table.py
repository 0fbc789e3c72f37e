"""The backend-by-feature table, made by asking each backend's own limits.

`python -m attn.backends.table FILE` rewrites it between FILE's markers; `--check` prints the difference.
"""

from __future__ import annotations

import argparse
import difflib
import re
import sys
from pathlib import Path
from typing import Any

import torch

from attn import files
from attn.backends import BACKENDS
from attn.backends.base import Backend
from attn.spec.call import Call, Extent, Gpu

_MARKED = re.compile(r"(<!-- features: start -->\n).*?(<!-- features: end -->)", re.DOTALL)
_PAGE = files.Kind("a page with the table", lambda content: b"<!-- features: start -->" in content)
_HARDWARE: dict[str, Gpu | None] = {"CPU": None} | {
    f"SM{sm}": Gpu("", divmod(sm, 10)) for sm in (80, 90, 100, 120)
}
_TRAINING = Call(
    torch.device("cuda"), None, torch.bfloat16, Extent.dense(2, 1024, 1024), 8, 8, 128, 128, 0.1
)._replace(needs_grad=True)
_PAGED: dict[str, Any] = {
    "extent": Extent.of_cache(2, 1, 1024),
    "optional": ("used_kv", "block_table"),
    "needs_grad": False,
}
_ADDITIVE: dict[str, Any] = {"optional": ("attn_mask",), "mask_dtype": torch.bfloat16}
_FEATURES: dict[str, dict[str, Any]] = {
    "Forward alone": {"needs_grad": False},
    "Backward, bf16": {},
    "fp16": {"dtype": torch.float16},
    "fp32": {"dtype": torch.float32},
    "fp64": {"dtype": torch.float64},
    "Causal": {"right": 0},
    "Causal cross attention": {"right": 0, "extent": Extent.dense(2, 512, 1024)},
    "Sliding window": {"left": 128, "right": 0},
    "Two-sided window": {"left": 128, "right": 64},
    "Packed or padded": {"extent": Extent.of_lengths((300, 0, 724), (300, 0, 724))},
    "A cache in place, forward": _PAGED | {"optional": ("used_kv",)},
    "One query under a mask, forward": _PAGED | _ADDITIVE | {"extent": Extent.dense(2, 1, 1000)},
    "Pages of 16 in place, forward": _PAGED | {"page_size": 16},
    "Pages of 256 in place, forward": _PAGED | {"page_size": 256},
    "`sinks`": {"optional": ("sinks",)},
    "`alibi_slopes`": {"optional": ("alibi_slopes",)},
    "`attn_mask`, boolean": {"optional": ("attn_mask",), "mask_dtype": torch.bool},
    "`attn_mask`, additive": _ADDITIVE,
    "`attn_mask`, with its gradient": _ADDITIVE | {"mask_grad": True},
    "GQA": {"heads_kv": 2},
    "MQA": {"heads_kv": 1},
    "Head dimension 256": {"dim_qk": 256, "dim_v": 256},
    "Head dimension 512": {"dim_qk": 512, "dim_v": 512},
    "Head dimension 20": {"dim_qk": 20, "dim_v": 20},
    "Key 192, value 128": {"dim_qk": 192},
    "Softcap": {"softcap": 30.0},
    "Dropout": {"dropout_p": 0.1},
    "Deterministic backward": {"deterministic": True},
    "`lse_grad`": {"lse_grad": True},
    "`num_splits=1`": {"num_splits": 1},
    "`num_splits=2`": {"num_splits": 2},
}


def render() -> str:
    rows = [["Feature", *(f"`{name}`" for name in BACKENDS)], ["---"] * (len(BACKENDS) + 1)]
    features_by_answers: dict[tuple[str, ...], list[str]] = {}
    for feature, changes in _FEATURES.items():
        answers = tuple(_cell(backend, _TRAINING._replace(**changes)) for backend in BACKENDS.values())
        features_by_answers.setdefault(answers, []).append(feature)
    rows += (["<br>".join(features), *answers] for answers, features in features_by_answers.items())
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _cell(backend: Backend, call: Call) -> str:
    served = [
        name
        for name, gpu in _HARDWARE.items()
        if not backend.general_refusals(call._replace(gpu=gpu, device=torch.device("cuda" if gpu else "cpu")))
    ]
    if served == list(_HARDWARE):
        return "all"
    return "GPU" if served == list(_HARDWARE)[1:] else ", ".join(served) or "no"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--check", action="store_true")
    args = parser.parse_args()
    try:
        old = files.read(args.file).decode().replace("\r\n", "\n")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    new, count = _MARKED.subn(lambda match: match[1] + render() + match[2], old)
    if count != 1:
        parser.error(
            f"{args.file} needs one pair of lines <!-- features: start --> and <!-- features: end -->"
        )
    if not args.check:
        files.write(args.file, new.encode(), _PAGE)
        return 0
    sys.stdout.writelines(
        difflib.unified_diff(old.splitlines(True), new.splitlines(True), str(args.file), "generated")
    )
    return int(old != new)


if __name__ == "__main__":
    sys.exit(main())
