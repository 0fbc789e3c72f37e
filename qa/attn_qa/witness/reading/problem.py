"""One attention call, free of any library's conventions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from .. import interruptions
from .errors import Unverifiable, WrongForm, is_out_of_memory
from .layout import Layout
from .scalar_function import ScalarFunction

if TYPE_CHECKING:
    from torch import Tensor

INPUTS = ("q", "k", "v", "dout", "out", "lse", "dlse")
"""The fields of a Problem that have a row for each token."""


@dataclass(frozen=True)
class Rotary:
    cos: Tensor
    sin: Tensor
    interleaved: bool
    first_positions: Tensor  # of each sequence's new tokens
    queries_advance: bool  # or all are turned by the first position


@dataclass(frozen=True)
class Problem:
    """q, k, v, and all that has a row for each of theirs, are views of (slots, rows, heads, dim)."""

    q: Tensor
    k: Tensor
    v: Tensor
    queries: Layout
    keys: Layout
    unpack: Callable[[Any], dict[str, Tensor]]  # finds the answers, by name, in the kernel's result
    scale: float
    left: int | None = None
    right: int | None = None  # 0 is causal
    bottom_right: bool = True  # the last query lines up with the last key, or else the first with the first
    chunk: int = 0
    softcap: float = 0.0
    bias: Tensor | None = None  # (batch, heads, queries, keys); if boolean, True sees the key
    bias_hides_from: float = -math.inf  # this value and any lower one hide the key
    alibi_slopes: Tensor | None = None  # (batch, heads)
    # A key loses by its distance from the diagonal. From another origin it gains by its place after that.
    alibi_origin: Literal["diagonal", "first key", "query"] = "diagonal"
    mask_mod: ScalarFunction | None = None  # of a sequence, a head, a query and a key
    score_mod: ScalarFunction | None = None  # of a score and those four
    descales: tuple[Tensor, Tensor, Tensor] | None = None  # factors of q, k and v, each (batch, key heads)
    sinks: Tensor | None = None
    dropout: float = 0.0
    unread: str = ""  # why the weights are unknown, though q, k, v and the layouts are known
    empty_lse_is_infinite: bool = True
    operand_error: float = 0.0  # relative, where the kernel rounds q or k again before their product
    # Where the kernel makes q, k and v itself, those above only have their shapes. From the answers and a
    # limit in bytes, this gives the attention inside, some sequences at a time. They hold up to half of it.
    parts: Callable[[dict[str, Tensor], int], Iterator[Part]] | None = None
    # Appending to a cache:
    k_new: Tensor | None = None
    v_new: Tensor | None = None
    appended: Layout | None = None
    rotary: Rotary | None = None
    # Backward:
    dout: Tensor | None = None
    out: Tensor | None = None
    lse: Tensor | None = None  # if backward has none, it is taken to be that of this whole attention
    dlse: Tensor | None = None
    dlse_apart: bool = False  # it has a backward of its own, whose results are added
    dq_roundings: int = 1  # how often the kernel rounds a gradient's running sum to the dtype
    dkv_roundings: int = 1

    @property
    def group(self) -> int:
        return int(self.q.shape[2] // self.k.shape[2])

    @property
    def has_no_empty_row(self) -> bool:
        """Whether the shapes and options alone show that every query sees a key."""
        if self.bias is not None or self.mask_mod or self.score_mod or self.chunk or self.unread:
            return False
        sides = [side for side in (self.left, self.right) if side is not None]
        fits = not sides or (min(sides) >= 0 and self.q.shape[1] <= self.k.shape[1])
        return self.queries.is_even and self.keys.is_even and self.k.shape[1] > 0 and fits

    def layout(self, name: str, x: Tensor) -> Layout:
        """Of the argument or answer `x`."""
        if name == "lse" and x.shape[:2] != self.q.shape[:2]:  # some kernels pad each sequence's LSE
            return self.queries.one_slot_each()
        return self.keys if name in ("k", "v", "dk", "dv") else self.queries


class Part(NamedTuple):
    first_sequence: int
    problem: Problem
    answers: dict[str, Tensor]


def as_rows(x: Tensor) -> Tensor:
    """From (batch, rows, heads, dim) or (tokens, heads, dim)."""
    return x[None] if x.dim() == 3 else x


def lse_as_rows(lse: Tensor) -> Tensor:
    """From (batch, heads, rows), with or without a last axis of 1, or (heads, tokens)."""
    return as_rows((lse if lse.dim() == 4 else lse[..., None]).transpose(-2, -3))


def read_answers(problem: Problem, result: Any) -> dict[str, Tensor]:
    try:
        answers = problem.unpack(result)
    except (AttributeError, LookupError, RuntimeError, TypeError) as error:
        interruptions.pass_on(error)
        if is_out_of_memory(error):
            raise
        raise WrongForm(f"the result is not of the library's form: {error}") from None
    q, k, v = problem.q.shape, problem.k.shape, problem.v.shape
    shapes = {"out": (*q[:3], v[3]), "dq": q, "dk": k, "dv": v}
    for name, x in answers.items():
        if name in shapes and x.shape != shapes[name]:
            raise WrongForm(
                f"{name}: its (batch, rows, heads, dim) are {tuple(x.shape)}, and not {tuple(shapes[name])}"
            )
    return answers


def with_dropout(problem: Problem, probability: object) -> Problem:
    if probability is None:
        return problem
    if not isinstance(probability, int | float) or not 0 <= probability < 1:
        raise Unverifiable("dropout that is not given as a probability below 1")
    return replace(problem, dropout=float(probability))


def with_sums_in_dtype(problem: Problem) -> Problem:
    """PyTorch's CPU kernel adds each tile's share to the gradients in their own dtype."""
    queries, keys = problem.q.shape[1], problem.k.shape[1]
    tile = 256 if queries >= 768 else 64 if queries >= 192 else 32
    return replace(
        problem, dq_roundings=math.ceil(keys / 512), dkv_roundings=problem.group * math.ceil(queries / tile)
    )
