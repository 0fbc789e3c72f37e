"""Grow a case until one of its products no longer fits the integer that a kernel may keep it in."""

from collections.abc import Callable
from typing import NamedTuple

from attn_qa.fuzz.draw import Drawer
from attn_qa.fuzz.fit import fit
from attn_qa.witness.fuzzing.case import Case

_AFFORDABLE_SECONDS = 2  # Of compiling, for a single case.
_OF_AN_ORDINARY_CALL = (
    "dtype",
    "layout",
    "batch",
    "heads",
    "kv_heads",
    "queries",
    "keys",
    "strides",
    "backward",
)


class Limits(NamedTuple):
    signed: int = 2**31  # Twice as much is the limit of an unsigned index.
    grid: int = 2**16  # Of a launch's second and third axes.
    rows: int = 2048  # A usual sequence.


def _beyond(limit: int, unit: int, drawer: Drawer) -> int:
    """So many units that the last few lie past the limit."""
    return int(limit * drawer.lot.uniform(1.01, 1.06)) // unit + 2


def _elements(side: str, factor: int) -> Callable[[Case, Drawer, Limits], Case]:
    """The other side is short, so that the call is quick."""

    def grow(case: Case, drawer: Drawer, limits: Limits) -> Case:
        along_batch = drawer.lot.random() < 0.7
        heads = 8 if along_batch else 32
        kv_heads = -(-heads // case.group) if side == "queries" else heads
        token = kv_heads * (case.group if side == "queries" else 1) * min(case.dim, case.value_dim)
        rows = limits.rows + drawer.lot.choice((0, 0, -1, 64))
        batch = _beyond(limits.signed * factor, rows * token, drawer)
        if not along_batch:
            batch, rows = 1, batch * rows
        short = max(1, drawer.length(129 if side == "queries" else 8))
        lengths = {"queries": (short,), "keys": (short,), side: (rows,)}
        return case.but(batch=batch, kv_heads=kv_heads, heads=kv_heads * case.group, mask="", **lengths)

    return grow


def _short(case: Case, drawer: Drawer) -> Case:
    lengths = tuple(drawer.lot.randint(1, 8) for _ in range(3))
    return case.but(queries=lengths, keys=lengths, mask="", page_size=min(case.page_size, 16), left_padding=0)


def _sequences(case: Case, drawer: Drawer, limits: Limits) -> Case:
    batch = _beyond(limits.grid, 1, drawer)
    return _short(case, drawer).but(batch=batch, kv_heads=1, heads=min(case.group, 2))


def _heads(case: Case, drawer: Drawer, limits: Limits) -> Case:
    kv_heads = _beyond(limits.grid, case.group, drawer)
    return _short(case, drawer).but(batch=1, kv_heads=kv_heads, heads=kv_heads * case.group)


def _scores(case: Case, drawer: Drawer, limits: Limits) -> Case:
    rows, kv_heads = limits.rows, -(-8 // case.group)
    limit = limits.signed * drawer.lot.choice((1, 1, 2))
    batch = _beyond(limit, rows * rows * kv_heads * case.group, drawer)
    return case.but(
        batch=batch, kv_heads=kv_heads, heads=kv_heads * case.group, queries=(rows,), keys=(rows,)
    )


def _scores_of_one_head(case: Case, drawer: Drawer, limits: Limits) -> Case:
    rows = _beyond(int(limits.signed**0.5), 1, drawer)
    return case.but(batch=1, kv_heads=1, heads=1, queries=(rows,), keys=(rows,), mask="")


def _far(how: str) -> Callable[[Case, Drawer, Limits], Case]:
    """A small tensor whose strides are large."""
    return lambda case, drawer, limits: case.but(strides={drawer.lot.choice(case.tensors): how})


WAYS = (
    _elements("queries", 1),
    _sequences,
    _far("far"),
    _elements("keys", 1),
    _scores,
    _elements("queries", 1),
    _heads,
    _far("very far"),
    _sequences,
    _scores_of_one_head,
    _elements("queries", 2),
)
"""A search takes them in turn. Queries and sequences come twice, since real jobs grow that way."""


def grown(case: Case, drawer: Drawer, turn: int, limits: Limits) -> Case:
    """Its values and strides are made ordinary, since a large case is slow to shrink."""
    orders = {name: how for name, how in case.strides.items() if how == "heads first"}
    plain = case.but(values="", strides=orders, spare=0, appended=0, deterministic=False)
    plain = plain.but(num_splits=case.num_splits and min(case.num_splits, 2))
    if (
        drawer.subject.compile_seconds < _AFFORDABLE_SECONDS and drawer.lot.random() < 0.6
    ):  # As a large job has it.
        dim = drawer.lot.choice((64, 128, 128))
        kept = {name: getattr(plain, name) for name in _OF_AN_ORDINARY_CALL}
        plain = Case(dim=dim, value_dim=dim, **kept)
    return fit(WAYS[turn % len(WAYS)](plain, drawer, limits), drawer.subject)
