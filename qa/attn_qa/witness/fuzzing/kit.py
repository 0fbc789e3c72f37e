"""What a case's program calls. A saved script gets a copy of each function that it needs, and only torch.

`t` holds a call's inputs by name, and `run(**t)` makes the call.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


def repeated(lengths: list[int], batch: int, device: str) -> Tensor:
    return torch.tensor((lengths * (batch // len(lengths) + 1))[:batch], dtype=torch.int32, device=device)


def offsets(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()


def fill_unused(x: Tensor, lengths: Tensor, filler: float, starts: Tensor | None = None) -> Tensor:
    rows = torch.arange(x.shape[1], device=x.device) - (0 if starts is None else starts[:, None])
    return x.masked_fill_(((rows < 0) | (rows >= lengths[:, None]))[:, :, None, None], filler)


def in_pages(k: Tensor, v: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The pages of k and v in a random order, and their table."""
    order = torch.randperm(k.shape[0] * k.shape[1] // size, device=k.device)
    table = order.argsort().int().view(len(k), -1)
    return k.view(-1, size, *k.shape[2:])[order], v.view(-1, size, *v.shape[2:])[order], table


def laid_out(x: Tensor, strides: tuple[int, ...], offset: int, filler: float) -> Tensor:
    """A copy with these strides, inside a larger buffer that holds `filler`."""
    span = sum(max(size - 1, 0) * stride for size, stride in zip(x.shape, strides, strict=True))
    memory = x.new_full(((offset + span + 8192) // 8 * 8,), filler)
    view = memory.as_strided(x.shape, strides, offset)
    once = tuple(slice(None if stride else 1) for stride in strides)
    view[once] = x[once]
    return view


def fenced_holes(t: dict[str, Any]) -> list[Tensor]:
    """Leave NaN in free blocks of the sizes that results have. Returns the guards that lie between them."""
    q, k, v = (t[name].numel() * t[name].element_size() for name in "qkv")
    rows = math.prod(t["q"].shape[:-1])
    sizes = [q, k, v, rows * t["v"].shape[-1] * t["q"].element_size(), 2 * q, 4 * rows, 4 * rows, 2**19]
    blocks = [
        torch.full((-(-size // 8),), -1, dtype=torch.int64, device=t["q"].device)  # NaN in every dtype
        for size in sizes
        for _ in ("hole", "guard")
        if size < 2**26
    ]
    return blocks[1::2]


def checksums(t: dict[str, Any], guards: list[Tensor]) -> list[int]:
    """Of the inputs, of all memory around them, and of the guards."""
    buffers = [t[name]._base for name in ("q", "k", "v", "dout", "mask") if name in t]
    return list(torch.stack([x.detach().view(torch.int64).sum() for x in buffers + guards]).tolist())


@contextlib.contextmanager
def deterministic_algorithms() -> Iterator[None]:
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def take_newest(
    cache: Tensor, ends: Tensor, count: int, slots: Tensor | None, table: Tensor | None
) -> Tensor:
    """Move each sequence's last rows out of a cache, for the kernel to put back."""
    rows = ends[:, None].long() + torch.arange(-count, 0, device=cache.device)
    if table is None:
        entries = (torch.arange(len(ends), device=cache.device) if slots is None else slots)[:, None]
    else:
        entries, rows = table.gather(1, rows // cache.shape[1]), rows % cache.shape[1]
    newest = cache[entries, rows]
    cache[entries, rows] = torch.zeros_like(newest)
    return newest


def rows_of(t: dict[str, Any], side: str, sequence: int) -> tuple[Tensor, ...]:
    """The index of a sequence's rows in q or k, and in all that is laid out like it."""
    x = t[side]
    if f"offsets_{side}" in t:
        start, end = t[f"offsets_{side}"][sequence : sequence + 2].tolist()
        return (torch.arange(start, end, device=x.device),)
    rows = torch.arange(
        int(t[f"used_{side}"][sequence]) if f"used_{side}" in t else x.shape[1], device=x.device
    )
    if side == "k" and "page_table" in t:
        return t["page_table"][sequence, rows // x.shape[1]], rows % x.shape[1]
    if f"starts_{side}" in t:
        rows = rows + t[f"starts_{side}"][sequence]
    return torch.full_like(
        rows, int(t[f"slots_{side}"][sequence]) if f"slots_{side}" in t else sequence
    ), rows


def differs(first: Tensor, second: Tensor) -> Tensor:
    return (first != second) & ~(first.isnan() & second.isnan())


def changes_between_repeats(run: Callable[..., Any], t: dict[str, Any], repeats: int) -> bool:
    first, changed = run(**t), []
    for _ in range(repeats):
        for name, x in run(**t).items():
            if name in ("out", "dq", "dk", "dv"):
                different = differs(first[name], x)
                if "used_q" in t:  # The padding's results mean nothing.
                    fill_unused(different, t["used_k" if name in ("dk", "dv") else "used_q"], False)
                changed.append(different.any())
    return bool(torch.stack(changed).any())


def changes_when_alone(run: Callable[..., Any], t: dict[str, Any], sequence: int) -> bool:
    """Whether a sequence's output has other bits in a batch of its own."""
    alone = dict(t)
    by_sequence = ["used_q", "used_k", "starts_k", "slots_k", "page_table", "descales", "dlse"]
    if "mask" in t and len(t["mask"]) > 1:
        by_sequence.append("mask")
    for side, names in (("q", ["q", "dout"]), ("k", ["k", "v"])):
        if f"offsets_{side}" in t:
            (rows,) = rows_of(t, side, sequence)
            alone |= {name: t[name][rows] for name in names if name in t}
            alone[f"offsets_{side}"] = t[f"offsets_{side}"].new_tensor([0, len(rows)])
            alone[f"longest_{side}"] = len(rows)
        elif side == "q" or not ("page_table" in t or "slots_k" in t):
            by_sequence += names
    alone |= {name: t[name][sequence : sequence + 1].clone() for name in by_sequence if name in t}
    if "dlse" in t and "offsets_q" in t:
        alone["dlse"] = t["dlse"][:, rows_of(t, "q", sequence)[0]]
    together = run(**t)["out"][rows_of(t, "q", sequence)]
    return bool(differs(together, run(**alone)["out"][rows_of(alone, "q", 0)]).any())


def sees_the_future(run: Callable[..., Any], t: dict[str, Any], sequence: int, query: int, key: int) -> bool:
    """Whether the keys and values from `key` on change any output before `query`. It changes `t`."""
    earlier = tuple(index[:query] for index in rows_of(t, "q", sequence))
    later = tuple(index[key:] for index in rows_of(t, "k", sequence))
    before = run(**t)["out"][earlier]
    for name in "kv":
        x = t[name].detach()
        x[later] = (x[later].float() * -2).clamp(-400, 400).to(x.dtype)
    return bool(differs(before, run(**t)["out"][earlier]).any())


def drops_other_weights(run: Callable[..., Any], t: dict[str, Any], sequence: int) -> bool:
    """Whether backward's dropout differs from forward's, in the sequence's last corner. It changes `t`.

    With rows of an identity matrix for v and dout, the output and dv both show the weights themselves.
    """
    size = t["v"].shape[-1]
    queries, keys = (tuple(index[-size:] for index in rows_of(t, side, sequence)) for side in "qk")
    for name, rows in (("dout", queries), ("v", keys)):
        x = t[name].detach().zero_()
        x[..., -1, :][rows] = torch.eye(len(rows[0]), size, dtype=x.dtype, device=x.device)
    answers = run(**t)
    forward = answers["out"][..., -1, :][queries][:, : len(keys[0])]
    backward = answers["dv"][..., -1, :][keys][:, : len(queries[0])].T
    return bool(((forward.minimum(backward) == 0) & (forward.maximum(backward) > 1e-3)).any())


def in_float64(
    t: dict[str, Any], sequence: int, key_head: int, scale: float, adjust: Callable[..., Tensor]
) -> dict[str, Tensor]:
    """Plain attention of one sequence and key head, as (rows, heads, dim). `adjust` masks the scores."""
    group = t["q"].shape[-2] // t["k"].shape[-2]
    heads = slice(key_head * group, (key_head + 1) * group)
    of_q, of_k = rows_of(t, "q", sequence), rows_of(t, "k", sequence)
    q = t["q"].detach()[..., heads, :][of_q].double()
    k, v = (t[name].detach()[..., key_head, :][of_k].double() for name in "kv")
    if "descales" in t:
        q, k, v = (x * t["descales"][sequence, key_head] for x in (q, k, v))
    q, k, v = (x.requires_grad_() for x in (q, k, v))
    outs, lses = [], []
    for rows in torch.arange(len(q), device=q.device).split(max(1, 2**24 // (group * len(k) + 1))):
        scores = adjust(q[rows].transpose(0, 1) @ k.T * scale, heads, rows, len(q), len(k))
        sinks = t["sinks"][heads].double() if "sinks" in t else q.new_full((group,), -math.inf)
        logits = torch.cat((scores, sinks[:, None, None].expand(-1, len(rows), 1)), -1)
        blind = (logits == -math.inf).all(-1, keepdim=True)
        logits = logits.masked_fill(blind, 0)
        out = (logits.softmax(-1).masked_fill(blind, 0)[..., :-1] @ v).transpose(0, 1)
        lse = logits.logsumexp(-1, keepdim=True).masked_fill(blind, -math.inf).transpose(0, 1)
        if "dout" in t:
            these = tuple(index[rows] for index in of_q)
            loss = (out * t["dout"][..., heads, :][these]).sum()
            if "dlse" in t:
                loss = loss + (lse[..., 0].nan_to_num(neginf=0) * t["dlse"].mT[..., heads][these]).sum()
            loss.backward()
        outs.append(out.detach())
        lses.append(lse.detach())
    dq, dk, dv = (torch.zeros_like(x) if x.grad is None else x.grad for x in (q, k, v))
    return {"out": torch.cat(outs), "lse": torch.cat(lses), "dq": dq, "dk": dk[:, None], "dv": dv[:, None]}
