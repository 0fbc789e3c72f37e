"""The places in memory that a tensor can have."""

from __future__ import annotations

from .case import Case

ORDERS = ("heads first", "rows first", "dims apart")
GAPS = ("fused", "wide rows", "offset")
UNALIGNED = ("odd rows", "odd offset")
BROADCASTS = ("shared batch", "shared heads", "shared rows", "one number")
FAR = {"far": 2**31, "very far": 2**32}
"""The least offset of the last index along the outermost axis."""

_MARGIN = 4096  # Elements before each tensor.
_ALIGNMENT = 16  # Bytes.


def shape(case: Case, name: str) -> tuple[int, ...]:
    """As the kernel gets it."""
    sizes = case.shape(name)
    if case.page_size and name in ("k", "v"):
        return (sizes[0] * sizes[1] // case.page_size, case.page_size, *sizes[2:])
    return sizes


def place(case: Case, name: str) -> tuple[tuple[int, ...], int]:
    """The strides and the offset, in elements."""
    sizes, how = [max(size, 1) for size in shape(case, name)], case.strides.get(name, "")
    vector = _ALIGNMENT // case.item_bytes(name)
    *batch, rows, heads, dim = axes = range(len(sizes))
    order = {
        "heads first": [*batch, heads, rows, dim],
        "rows first": [rows, *batch, heads, dim],
        "dims apart": [*batch, rows, dim, heads],
    }.get(how, list(axes))
    room = list(sizes)
    room[heads] *= 3 if how == "fused" else 1
    room[dim] += {"wide rows": vector, "odd rows": 1}.get(how, 0)
    shared = {"shared batch": batch, "shared heads": [heads], "shared rows": [rows], "one number": list(axes)}
    strides, step = [0] * len(sizes), 1
    for axis in reversed(order):
        if axis not in shared.get(how, ()):
            strides[axis], step = step, step * room[axis]
    if how in FAR and (long_axes := [axis for axis in axes[:-1] if sizes[axis] > 1]):
        axis = long_axes[0]
        strides[axis] = max(strides[axis], -(-FAR[how] // ((sizes[axis] - 1) * _ALIGNMENT)) * _ALIGNMENT)
    return tuple(strides), _MARGIN + {"offset": vector, "odd offset": 1}.get(how, 0)


def span(case: Case, name: str) -> int:
    """The elements from its first to its last."""
    steps = zip(shape(case, name), place(case, name)[0], strict=True)
    return 1 + sum(max(size - 1, 0) * stride for size, stride in steps)
