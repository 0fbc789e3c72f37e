"""What the scan of one configuration's calls reads, and what it means if it finds something."""

from __future__ import annotations

import array
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...reading.arguments import PLAN
from ...reading.layout import Layout
from ...reading.problem import Problem
from ..bound import Precision
from ..checksums import without_repeats
from ..judge import NOT_FINITE, TOO_LARGE
from ..report import NAN_FROM_FINITE_INPUT
from ..verdict import Verdict
from .operands import ARGUMENTS, RESULT, Held, Holdings, Path

MAY_BE_PADDING = "NaN or infinity in rows that may be padding"
# As in kernel.cu:
MOST_OPERANDS, MOST_ADDRESSES, _SIDES = 14, 26, 3
_FINITE, _ANY_INFINITY, _NEGATIVE_INFINITY = range(3)
_OPERAND_FIELDS, _SIDE_FIELDS, _NOT_GIVEN = 16, 23, (-1, 0, 0, 0, 0)
PACKED_BYTES = 8 * (2 + _SIDES * _SIDE_FIELDS + MOST_OPERANDS * _OPERAND_FIELDS)
_INFINITY = {
    torch.float64: 0x7FF0 << 48,
    torch.float32: 0x7F80 << 16,
    torch.bfloat16: 0x7F80,
    torch.float16: 0x7C00,
    torch.float8_e5m2: 0x7C,
    torch.float8_e4m3fn: 0x7F,  # It has only a NaN.
}
_INTEGERS = (torch.int32, torch.int64)
_INPUTS = ("dout", "lse", "dlse", "q", "out", "k", "v")  # The likeliest to hold NaN come first.


class Incident(NamedTuple):
    run: int  # The number of the call, or in a CUDA graph that of the replay.
    fault: int
    peaks: Sequence[int]


class _Operand(NamedTuple):
    name: str
    shape: tuple[int, ...]  # Its rows' own, or only one number if it is searched whole.
    dtype: torch.dtype
    is_exact: bool  # The GPU can tell its padding.


class Plan:
    """It holds no tensor."""

    def __init__(
        self,
        problem: Problem,
        answers: dict[str, Tensor],
        names: Sequence[str],
        values: Sequence[Any],
        result: Any,
    ) -> None:
        holdings = Holdings(names, values, result, problem.q.device)
        self._operands: list[_Operand] = []
        self._held: list[Held] = []
        self._fields: list[int] = []
        self._sides: dict[object, tuple[int, Layout, list[tuple[Held, Tensor] | None]] | None] = {}
        self._offsets: dict[str, tuple[int, int]] = {}
        unplaced = []
        for name, view in answers.items():
            if problem.parts and (held := holdings.of_answer(view, name)):  # Its projections may overflow.
                self._add_whole(name, held, _FINITE, is_exact=False)
            elif (held := holdings.of_answer(view, name)) is None:
                unplaced.append(name)
            elif name == "dsinks":
                self._add_whole(name, held, _FINITE, is_exact=True)
            else:
                self._add_rows(problem, name, view, held, holdings, _rule_of_answer(problem, name))
        for name in unplaced:  # The reader has made it from a tensor of the result, as with an LSE in base 2.
            like = (
                x for x in holdings.all if x.path[0] == RESULT and x.tensor.numel() == answers[name].numel()
            )
            if held := next((x for x in like if not any(x.path == each.path for each in self._held)), None):
                is_exact = name == "lse" and problem.queries.is_even
                self._add_whole(name, held, _rule_of_answer(problem, name), is_exact=is_exact)
        self.answers = len(self._operands)
        self.answer_vectors = sum(math.prod(x.shape) * x.dtype.itemsize for x in self._operands) // 16
        for name in _INPUTS:
            if (view := getattr(problem, name)) is not None and (held := holdings.of_input(view, name)):
                self._add_rows(
                    problem, name, view, held, holdings, _ANY_INFINITY if name == "lse" else _FINITE
                )
        known = {"dq", "dk", "dv", "out", "lse"} if problem.dout is None else {"dq", "dk", "dv"}
        known |= {each.name for each in self._held}
        for held in holdings.all:
            is_seen = held.name == PLAN and any(held.tensor is each.tensor for each in self._held)
            if held.path[0] == ARGUMENTS and held.name not in known and not is_seen:
                rule = _ANY_INFINITY if "lse" in (held.name, held.path[-1]) else _NEGATIVE_INFINITY
                self._add_whole(held.name, held, rule, is_exact=False)
        self.packed = self._pack()
        # The configuration's key vouches only for the forms of plain arguments, which need only their index.
        self._paths: list[int | tuple[Path, Any]] = [
            held.path[1]
            if len(held.path) == 2 and held.path[0] == ARGUMENTS
            else (held.path, _form(held.tensor))
            for held in self._held
        ]
        # Of each, its place among `tensors`, and the bytes from there to its first element.
        self.query_and_output: tuple[int, int, int, int] | None = None
        if "q" in self._offsets and "out" in self._offsets:
            self.query_and_output = (*self._offsets["q"], *self._offsets["out"])
        self._held.clear()
        self._sides.clear()
        self._is_backward, self._precision = problem.dout is not None, Precision(problem.q.dtype)
        self._scale, self._keep = abs(problem.scale), 1 - problem.dropout
        self._dims, self._terms = (problem.q.shape[3], problem.v.shape[3]), problem.q.shape[1] * problem.group
        self._sums_in_dtype = max(problem.dq_roundings, problem.dkv_roundings) > 1

    def tensors(self, values: Sequence[Any], result: Any) -> list[Tensor] | None:
        """Those of another call, the answers first. None if they have other forms than the plan's."""
        root, found = (values, result), []
        try:
            for each in self._paths:
                if isinstance(each, int):
                    found.append(values[each])
                    continue
                x: Any = root
                for key in each[0]:
                    x = x[key]
                if each[1] != (x.shape, x.stride(), x.dtype):
                    return None
                found.append(x)
        except (AttributeError, LookupError, TypeError):
            return None
        return found

    def verdict(self, incident: Incident) -> Verdict:
        largest = dict.fromkeys(_INPUTS, 0.0)
        for operand, bits in list(zip(self._operands, incident.peaks, strict=False))[self.answers :]:
            if bits >= _INFINITY[operand.dtype]:  # A cache's unused rows may hold anything.
                is_cache = operand.name in ("k", "v") and not operand.is_exact
                return Verdict("unverified", MAY_BE_PADDING if is_cache else NOT_FINITE)
            largest[operand.name] = _as_number(bits, operand.dtype)
        answer, (row, is_nan) = self._operands[incident.fault >> 56], divmod(incident.fault % 2**56, 2)
        if self._may_overflow(answer.name, largest, is_nan=bool(is_nan)):
            return Verdict("unverified", TOO_LARGE)
        if not answer.is_exact:
            return Verdict("unverified", MAY_BE_PADDING)
        fault = f"{answer.name}: {NAN_FROM_FINITE_INPUT}"
        if len(answer.shape) == 1:
            return Verdict("wrong", fault)
        token, head = divmod(row, answer.shape[2])
        slot, row = divmod(token, answer.shape[1])
        return Verdict("wrong", f"{fault}, at (batch, row, head) {slot, row, head}")

    def _may_overflow(self, answer: str, largest: dict[str, float], *, is_nan: bool) -> bool:
        """Whether a right kernel could, on any input with these largest elements."""
        limit, (dim, value_dim) = self._precision.largest, self._dims
        score = dim * largest["q"] * largest["k"] * max(self._scale, 1.0)
        if score > max(limit, torch.finfo(torch.float32).max) / 4:
            return True
        if not self._is_backward:
            return self._keep < 1 and largest["v"] / self._keep > limit
        dout = largest["dout"] / self._keep
        dweight = value_dim * dout * largest["v"] + largest["dlse"]
        if answer != "dv" and dweight * max(self._scale, 1.0) > limit:
            return True
        total = {
            "dq": 2 * dweight * largest["k"] * self._scale,
            "dk": 2 * dweight * largest["q"] * self._scale * self._terms,
            "dv": dout * self._terms,
        }.get(answer, dweight * self._terms)
        # A sum in float32 that is too large for a narrower result becomes infinite, and not NaN.
        is_cast = self._precision.dtype == torch.float16 and not self._sums_in_dtype
        return total > limit and not (is_nan and is_cast)

    def _add_rows(
        self, problem: Problem, name: str, view: Tensor, held: Held, holdings: Holdings, rule: int
    ) -> None:
        layout = problem.layout(name, view)
        if name == "lse" and not problem.queries.is_packed and view.shape[1] > problem.q.shape[1]:  # Padded.
            view = view[:, : problem.q.shape[1]]
        side = self._side(layout, "k" if name in ("k", "v", "dk", "dv") else "q", problem, holdings)
        self._add(_Operand(name, tuple(view.shape), view.dtype, side >= 0), view, held, rule, side)

    def _add_whole(self, name: str, held: Held, rule: int, *, is_exact: bool) -> None:
        view = without_repeats(held.tensor.detach()).squeeze()
        if view.dim() <= 4:
            operand = _Operand(name, (view.numel(),), view.dtype, is_exact)
            self._add(operand, view[(None,) * (4 - view.dim())], held, rule, -1)

    def _add(self, operand: _Operand, view: Tensor, held: Held, rule: int, side: int) -> None:
        if view.dtype not in _INFINITY or not view.numel() or len(self._operands) == MOST_OPERANDS:
            return
        offset, width = view.data_ptr() - held.tensor.data_ptr(), view.element_size()
        self._offsets.setdefault(operand.name, (len(self._operands), offset))
        self._operands.append(operand)
        self._held.append(held)
        (slots, rows, heads, dim), (by_slot, by_row, by_head, by_element) = view.shape, view.stride()
        if heads_first := by_head > by_row:
            rows, heads, by_row, by_head = heads, rows, by_head, by_row
        shape, strides = (slots, rows, heads, dim), (by_slot, by_row, by_head, by_element)
        is_dense, is_vector, dense_stride = (
            dim == 1 or by_element == 1,
            by_element == 1 and not dim * width % 16,
            dim,
        )
        for size, stride in ((heads, by_head), (rows, by_row), (slots, by_slot)):
            if size > 1:
                is_dense = is_dense and stride == dense_stride
                is_vector = is_vector and not stride * width % 16
                dense_stride *= size
        self._fields += (offset, width, _INFINITY[view.dtype], rule, side, heads_first, is_dense, is_vector)
        self._fields += shape + strides

    def _side(self, layout: Layout, letter: str, problem: Problem, holdings: Holdings) -> int:
        """Its number, or -1 if the GPU cannot tell which rows it uses."""
        key = letter, letter == "k" or layout is problem.queries
        if key not in self._sides:
            number = sum(each is not None for each in self._sides.values())
            vectors = _vectors(layout, letter, holdings)
            self._sides[key] = None if vectors is None else (number, layout, vectors)
        side = self._sides[key]
        return -1 if side is None else side[0]

    def _pack(self) -> bytes:
        """What is the same in each call's `Call`. The sides' tensors follow the operands'."""
        sides: list[int] = []
        for _, layout, vectors in filter(None, self._sides.values()):
            assert layout.source is not None
            pages = layout.source.pages
            sides += [layout.lengths.shape[0], layout.source.unit, 0 if pages is None else pages.shape[1]]
            for vector in vectors:
                if vector is None:
                    sides += _NOT_GIVEN
                    continue
                held, x = vector
                offset = x.data_ptr() - held.tensor.data_ptr()
                sides += [len(self._held), offset, x.element_size(), x.stride(0), x.stride(-1)]
                self._held.append(held)
        sides += [0] * (_SIDES * _SIDE_FIELDS - len(sides))
        fields = [self.answers, len(self._operands), *sides, *self._fields]
        return array.array("q", fields).tobytes().ljust(PACKED_BYTES, b"\0")


def _rule_of_answer(problem: Problem, name: str) -> int:
    """An infinite LSE marks a row that sees no key."""
    return _ANY_INFINITY if name == "lse" and not problem.has_no_empty_row else _FINITE


def _as_number(bits: int, dtype: torch.dtype) -> float:
    if dtype.itemsize == 1:
        return float(torch.finfo(dtype).max)
    form, shift = {torch.float64: ("d", 0), torch.float16: ("e", 0), torch.bfloat16: ("f", 16)}.get(
        dtype, ("f", 0)
    )
    return float(struct.unpack_from(f"<{form}", (bits << shift).to_bytes(8, "little"))[0])


def _vectors(layout: Layout, letter: str, holdings: Holdings) -> list[tuple[Held, Tensor] | None] | None:
    """The layout's source. None unless all of it is among the call's own tensors on the device."""
    if layout.source is None:
        return None
    vectors: list[tuple[Held, Tensor] | None] = []
    for x in layout.source[:4]:
        if x is None:
            vectors.append(None)
        elif isinstance(x, Tensor) and x.dtype in _INTEGERS and (held := holdings.of_lengths(x, letter)):
            vectors.append((held, x))
        else:
            return None
    return vectors


def _form(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype
