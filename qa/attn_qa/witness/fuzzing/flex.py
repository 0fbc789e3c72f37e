"""Write calls to FlexAttention. Its masks and biases are functions."""

from __future__ import annotations

from .case import Case
from .subject import FLOATS, KIND, Source, Subject, call


def _write(case: Case) -> Source:
    lines, keywords = [], dict[str, object]()
    if case.mask:
        lines.append("whole_mask = mask.expand(len(q), q.shape[2], q.shape[1], k.shape[1])")
    if changes := _score_changes(case):
        lines += [
            "def score_mod(score, b, h, i, j):",
            *(f"    {line}" for line in changes),
            "    return score",
        ]
        keywords["score_mod"] = "score_mod"
    if conditions := _conditions(case):
        lines += ["def mask_mod(b, h, i, j):", f"    return {' & '.join(conditions)}"]
        sizes = "len(q), q.shape[2]" if case.hidden == "False" else "None, None"
        blocks = {"device": "q.device", "BLOCK_SIZE": case.settings.get("block_size")}
        arguments = f"mask_mod, {sizes}, q.shape[1], k.shape[1]"
        lines.append("block_mask = " + call("create_block_mask", arguments, blocks))
        keywords["block_mask"] = "block_mask"
    keywords |= {"scale": case.scale, "enable_gqa": case.group > 1 or None, "return_lse": case.lse or None}
    attend = call("attend", "q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)", keywords)
    lines += [f"{'out, lse' if case.lse else 'out'} = {attend}", "out = out.transpose(1, 2)"]
    return Source("\n".join(lines), _definitions(case.settings.get("compile", "static")))


def _definitions(how: str) -> str:
    if how == "eager":
        return "attend = flex_attention\n"
    return (
        f"@torch.compile(fullgraph=True, dynamic={how == 'dynamic'})\n"
        "def attend(q, k, v, **options):\n    return flex_attention(q, k, v, **options)\n"
    )


def _score_changes(case: Case) -> list[str]:
    changes = {
        f"score = {case.softcap} * torch.tanh(score / {case.softcap})": case.softcap,
        "score = score - slopes[h] * (i - j).abs()": case.alibi,
        "score = score + whole_mask[b, h, i, j]": case.mask and case.hidden != "False",
    }
    return [line for line, is_used in changes.items() if is_used]


def _conditions(case: Case) -> list[str]:
    conditions = {
        f"(j - i <= {case.right})": case.right is not None,
        f"(i - j <= {case.left})": case.left is not None,
        f"(i // {case.chunk} == j // {case.chunk})": case.chunk,
        "whole_mask[b, h, i, j]": case.hidden == "False",
    }
    return [condition for condition, is_used in conditions.items() if is_used]


SUBJECT = Subject(
    imports="from torch.nn.attention.flex_attention import create_block_mask, flex_attention",
    write=_write,
    takes={"dense": "causal window chunk softcap alibi mask groups unequal strides backward lse lse_grad"},
    dtypes=FLOATS,
    devices=("cuda", "cpu"),
    settings={"compile": ("dynamic", "dynamic", "eager"), "block_size": (256,)},
    top_left=("dense",),
    compiles=f"{KIND} batch heads lengths strides scale",
    compile_seconds=8,
    slowest_call=140,
)
