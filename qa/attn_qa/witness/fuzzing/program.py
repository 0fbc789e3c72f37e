"""A case as Python source. The search runs the very lines that it later saves as a script."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from . import strides
from .case import WITH_SPARE_ROWS, Case
from .subject import Subject

VALUES = {
    "large scores": "q *= {strength} * 10",
    "equal scores": "q.zero_()",
    "raised scores": "q += {shift}\nk += {shift}",
    "lowered scores": "q += {shift}\nk -= {shift}",
    "rising scores": "q += 1\nk += torch.linspace(0, 4 * {strength}, k.shape[-3]).to(k)[:, None, None]",
    "sink token": "q += 1\nk[..., :1, :, :] += 2 * {strength}",
    "offset values": "v += {strength} * 10",
    "large values": "v *= {strength} * 20",
    "small gradients": "dout /= {strength} * 1000",
    "large gradients": "dout *= {strength} * 50",
}
"""How each kind of values departs from standard normal ones."""
MASKS = {
    "noise": "torch.zeros(shape, dtype=torch.bool, device=device)",
    "scattered": "torch.randint(3, shape, dtype=torch.uint8, device=device) == 0",
    "first keys": "keys < shape[3] // 2",
    "last keys": "keys > shape[3] // 2",
    "band": "(keys - rows * shape[3] // shape[2]).abs() > 20",
    "whole rows": "(keys < shape[3] // 8) | (rows <= shape[2] // 8)",
}
"""What each pattern hides. Noise is a bias that hides nothing."""

_SHIFT = 120  # Of the scores, at a strength of 1. float32 cannot hold its exponential.


def inputs(case: Case, device: str, name: str = "inputs") -> str:
    """A function that returns q, k and v, and whichever of these the case has.

    dout, dlse, offsets_q, offsets_k, longest_q, longest_k, used_q, used_k, starts_k, slots_k, page_table,
    mask, sinks, slopes and descales.
    """
    returned = ", ".join(f"{each}={each}" for each in _names(case))
    lines = [
        f"torch.manual_seed({case.seed})",
        f'device, dtype, filler = "{device}", torch.{case.wide_dtype}, {"math.nan" if case.poison else 0.0}',
        *_values(case),
        *_lengths(case),
        *_optional(case),
        *_placed(case),
        f"return dict({returned})",
    ]
    return _function(name, "", lines)


def run(case: Case, subject: Subject, name: str = "run") -> str:
    """A function of the inputs that returns the answers. It names no size, so compiled code can be kept."""
    source = subject.write(case)
    lines, answers = [source.body], ["out", "lse"] if case.lse else ["out"]
    if case.dropout:
        lines.insert(0, "torch.manual_seed(0)")
    if case.backward:
        results, given = ("(out, lse)", "(dout, dlse)") if case.lse_grad else ("out", "dout")
        lines.append(f"dq, dk, dv = torch.autograd.grad({results}, (q, k, v), {given})")
        answers += ["dq", "dk", "dv"]
    if source.contexts:
        lines = [f"with {', '.join(source.contexts)}:", textwrap.indent("\n".join(lines), "    ")]
    lines.append(f"return dict({', '.join(f'{each}={each}' for each in answers)})")
    return "\n\n".join(filter(None, [source.definitions, _function(name, ", ".join(_names(case)), lines)]))


def _function(name: str, parameters: str, lines: list[str]) -> str:
    return f"def {name}({parameters}):\n" + textwrap.indent("\n".join(lines), "    ") + "\n"


def _names(case: Case) -> list[str]:
    optional = {
        "dlse": case.lse_grad,
        "offsets_q": case.packs_queries,
        "offsets_k": case.layout == "packed",
        "longest_q": case.layout != "dense",
        "longest_k": case.layout != "dense",
        "used_q": case.layout == "padded",
        "used_k": case.layout in WITH_SPARE_ROWS,
        "starts_k": case.left_padding,
        "slots_k": case.shuffled,
        "page_table": case.page_size,
        "sinks": case.sinks,
        "slopes": case.alibi,
        "descales": case.is_fp8,
    }
    return [*case.tensors, *(name for name, is_used in optional.items() if is_used)]


def _values(case: Case) -> Iterator[str]:
    for name in case.tensors:
        if name != "mask":
            yield f"{name} = torch.randn({case.shape(name)}, dtype=dtype, device=device)"
    if case.values:
        shift = round((_SHIFT * case.strength / case.dim**0.5) ** 0.5, 2)
        yield VALUES[case.values].format(strength=case.strength, shift=shift)


def _lengths(case: Case) -> Iterator[str]:
    queries, keys = (f"repeated({list(side)}, {case.batch}, device)" for side in (case.queries, case.keys))
    if case.packs_queries:
        yield f"offsets_q = offsets({queries})"
    if case.layout == "packed":
        yield f"offsets_k = offsets({keys})"
    if case.layout != "dense":
        longest_q = max(case.queries) + case.spare * (case.layout in ("packed", "padded"))
        yield f"longest_q, longest_k = {longest_q}, {case.room}"
    if case.layout == "padded":
        yield f"used_q = {queries}"
        yield from (f"fill_unused({name}, used_q, filler)" for name in ("q", "dout") if name in case.tensors)
    if case.layout in WITH_SPARE_ROWS:
        yield f"used_k = {keys}"
        if case.left_padding:
            yield f"starts_k = repeated([{case.left_padding}, 0], {case.batch}, device)"
        starts = ", starts_k" if case.left_padding else ""
        yield from (f"fill_unused({name}, used_k, filler{starts})" for name in "kv")
    if case.shuffled:
        yield "k, v = k.flip(0), v.flip(0)"
        yield f"slots_k = torch.arange({case.batch}, dtype=torch.int32, device=device).flip(0)"
    if case.page_size:
        yield f"k, v, page_table = in_pages(k, v, {case.page_size})"


def _optional(case: Case) -> Iterator[str]:
    if case.mask:
        yield f"shape = {case.shape('mask')}"
        yield "rows = torch.arange(shape[2], device=device)[:, None]"
        yield "keys = torch.arange(shape[3], device=device)"
        yield f"hidden = ({MASKS[case.mask]}).expand(shape)"
        yield from _mask(case)
    if case.sinks:
        yield f"sinks = 3 * torch.randn({case.heads}, dtype=dtype, device=device)"
    if case.alibi:
        yield f"slopes = torch.rand({case.heads}, device=device) / 2"
    if case.lse_grad:
        yield "dlse = torch.randn(q.shape[:-1], device=device).mT.contiguous()"
    if case.is_fp8:
        yield f"descales = 0.5 + torch.rand({case.batch}, {case.kv_heads}, device=device)"
        yield f"q, k, v = (x.clamp(-400, 400).to(torch.{case.dtype}) for x in (q, k, v))"


def _mask(case: Case) -> Iterator[str]:
    if case.hidden == "False":
        yield "mask = ~hidden"
        return
    make = "randn" if case.mask == "noise" else "zeros"
    yield f"mask = torch.{make}(shape, dtype=torch.{case.mask_dtype}, device=device)"
    value = {"-inf": "-math.inf", "lowest": "torch.finfo(mask.dtype).min"}.get(case.hidden, case.hidden)
    yield f"mask.masked_fill_(hidden, {value})"


def _placed(case: Case) -> Iterator[str]:
    for name in case.tensors:
        steps, offset = strides.place(case, name)
        filler = "True" if name == "mask" and case.hidden == "False" else "filler"
        leaf = ".requires_grad_()" if case.backward and name in ("q", "k", "v") else ""
        comment = f"  # {case.strides[name]}" if name in case.strides else ""
        yield f"{name} = laid_out({name}, {steps}, {offset}, {filler}){leaf}{comment}"


def scale(case: Case) -> float:
    return case.dim**-0.5 if case.scale is None else case.scale


def adjust(case: Case, subject: Subject) -> str:
    """A function that gives `kit.in_float64` its `adjust`."""
    diagonal = "rows[:, None]" if case.layout in subject.top_left else "rows[:, None] + keys - queries"
    steps = {
        f"scores = {case.softcap} * torch.tanh(scores / {case.softcap})": case.softcap,
        f"diagonal, key = {diagonal}, torch.arange(keys, device=rows.device)": (
            case.alibi or case.chunk or (case.left, case.right) != (None, None)
        ),
        'scores = scores - t["slopes"][heads, None, None] * (key - diagonal).abs()': case.alibi,
        'mask = t["mask"].expand(len(t["q"]), t["q"].shape[2], t["q"].shape[1], t["k"].shape[1])\n'
        "mask = mask[sequence, heads, rows, :keys]": case.mask,
        "scores = scores.masked_fill(~mask, -math.inf)": case.hidden == "False",
        "mask = mask.masked_fill(mask <= torch.finfo(mask.dtype).min / 2, -math.inf)": (
            subject.hides_from_lowest_half and case.hidden == "lowest"
        ),
        "scores = scores + mask": case.mask and case.hidden != "False",
        f"scores = scores.masked_fill(key - diagonal > {case.right}, -math.inf)": case.right is not None,
        f"scores = scores.masked_fill(diagonal - key > {case.left}, -math.inf)": case.left is not None,
        f"scores = scores.where(key // {case.chunk} == diagonal // {case.chunk}, -math.inf)": case.chunk,
    }
    lines = [*(step for step, is_used in steps.items() if is_used), "return scores"]
    inner = _function("adjust", "scores, heads, rows, queries, keys", lines)
    return _function("adjusting", "t, sequence", [inner, "return adjust"])
