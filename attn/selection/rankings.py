"""Measured rankings of the backends: the user's own, from `attn tune`, and those that ship with attn."""

from __future__ import annotations

import functools
import json
import math
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeVar

from attn import files
from attn.files import BadFile
from attn.masking import masked

if TYPE_CHECKING:
    from attn.spec.call import Call

SHIPPED = Path(__file__).parents[1] / "data"
_GENERATIONS = ("fa2", "fa3", "fa4")
_HELPERS = ("nvidia-cudnn-frontend", "nvidia-cutlass-dsl", "quack-kernels")
_KIND = attrgetter("layout", "mask", "dim_qk", "dim_v", "grouped", "training")
# The factors by which a call may differ from a measurement.
_REACH = {"length_q": 4, "length_kv": 4, "span": 4, "rows": 8}
_QUICK_PRODUCTS, _QUICK_KEYS = 2**29, 2048  # about 2 GFLOP in forward
_SHORT_PRODUCTS = 2**34  # The slowest kernel to call takes longer on the host than these do on the GPU.
_Layout = Literal["dense", "uneven", "packed"]
_Mask = Literal["full", "causal", "window"]
_Stored = TypeVar("_Stored")


class Ranking(NamedTuple):
    order: tuple[str, ...]
    source: str


class Record:
    # A field that was ignored would be lost when the file is written again.
    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "allow_inf_nan": False}


@dataclass(frozen=True)
class Workload(Record):
    """What a kernel's speed depends on."""

    layout: _Layout
    mask: _Mask
    dim_qk: int
    dim_v: int
    grouped: bool
    training: bool
    length_q: int
    length_kv: int
    span: int  # the most keys that one query sees
    rows: int  # batch x heads x length_q, which decides how full the GPU is

    def __post_init__(self) -> None:
        if min(self.length_q, self.length_kv, self.span, self.rows) < 1:
            raise ValueError("length_q, length_kv, span and rows must be positive")

    @staticmethod
    def of(call: Call) -> Workload | None:
        """None for a call with a feature that no measurement has."""
        from attn.backends.cudnn.routes import is_decode_step  # late, as it imports torch

        extent = call.extent
        rows = extent.batch * call.heads_q * extent.max_q
        special = call.dropout_p or call.softcap or call.num_splits is not None or call.dtype.itemsize != 2
        if (
            special
            or (call.deterministic and call.needs_grad)
            or not ((extent.known or extent.bounded) and rows * extent.max_kv)
        ):
            return None
        # Lengths off the tile size tend to change from call to call, and cuDNN plans for each anew.
        uneven = extent.max_kv % 128 or (extent.max_q > 1 and extent.max_q % 128) or is_decode_step(call)
        layout: _Layout = "packed" if extent.packed else "uneven" if uneven else "dense"
        mask: _Mask = "window" if call.windowed else "causal" if call.causal else "full"
        span = extent.max_kv if call.left is None or call.right is None else call.left + call.right + 1
        kind = (layout, mask, call.dim_qk, call.dim_v, call.heads_q != call.heads_kv, call.needs_grad)
        return Workload(*kind, extent.max_q, extent.max_kv, min(span, extent.max_kv), rows)

    @property
    def products(self) -> float:
        rows = self.rows * max(1, 64 / self.length_q)  # kernels work on whole tiles
        return rows * self.span * max(self.dim_qk, self.dim_v)

    @property
    def host_bound(self) -> bool:
        """Any fused kernel ends before the next is issued, so only the cost of calling it matters."""
        return self.span <= _QUICK_KEYS and self.products <= _QUICK_PRODUCTS

    def is_alike(self, other: Workload) -> bool:
        """The same kernels run for both. One query has kernels of its own."""
        return _KIND(self) == _KIND(other) and (self.length_q == 1) == (other.length_q == 1)

    def distance(self, other: Workload) -> float:
        """Infinite if a ranking for one says nothing of the other."""
        if (self.training, self.layout == "packed") != (other.training, other.layout == "packed"):
            return math.inf
        on_host = self.host_bound and other.host_bound
        if not (on_host or self.is_alike(other)):
            return math.inf
        # A short call's times are mostly the host's, and say nothing of the kernels on a longer call.
        if not on_host and other.products < _SHORT_PRODUCTS and self.products > 2 * other.products:
            return math.inf
        sizes = {name: (vars(self)[name], vars(other)[name]) for name in _REACH}
        factors = {name: max(pair) / min(pair) for name, pair in sizes.items()}
        in_reach = on_host or all(factors[name] <= _REACH[name] for name in _REACH)
        return math.prod(factors.values()) if in_reach else math.inf


@dataclass(frozen=True)
class Measurement(Record):
    shape: str
    workload: Workload
    relative_times: dict[str, float]  # by backend; the fastest is 1


@dataclass(frozen=True)
class Profile(Record):
    gpu: str
    versions: dict[str, str]
    method: str
    measurements: list[Measurement]


@dataclass(frozen=True)
class TuningFile(Record):
    version: Literal[1]
    profiles: list[Profile]


def ranking(call: Call) -> Ranking | None:
    """The backends from fastest to slowest on the nearest similar shape, if one was measured."""
    if call.gpu is None or (workload := Workload.of(call)) is None:
        return None
    versions, path = installed_versions(), user_file()
    for profile in _profiles(path):
        same_stack = (profile.gpu, profile.versions) == (call.gpu.name, versions)
        if same_stack and (nearest := _nearest(workload, profile.measurements)):
            return _ranked(call, workload, nearest, f"attn tune's measurement of {nearest.shape}, in {path}")
    # A generation that was not timed might be the fastest, and a ranking would put it last.
    installed = {name for name in _GENERATIONS if name in versions}
    for profile in _profiles(SHIPPED / f"sm{call.gpu.sm}.json"):
        complete = (each for each in profile.measurements if installed <= each.relative_times.keys())
        if nearest := _nearest(workload, complete):
            return _ranked(
                call, workload, nearest, f"the shipped measurement of {nearest.shape} on {profile.gpu}"
            )
    return None


def user_file() -> Path:
    if given := os.environ.get("ATTN_TUNING_FILE"):
        return Path(given)
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "attn", "tuning.json")


@functools.cache
def installed_versions() -> dict[str, str]:
    """Of everything that decides which kernel runs. Imports none of it."""
    from attn.backends import BACKENDS  # late, because `attn bench` reads results without torch
    from attn.backends.base import distribution_version

    # Triton's version follows torch's, and a further name would match no file that is already written.
    named = (name for name in BACKENDS if name not in ("math", "triton"))
    versions = {name: BACKENDS[name].installed_version() for name in named}
    versions |= {name: distribution_version(name) for name in _HELPERS}
    return {name: version for name, version in versions.items() if version is not None}


def read(path: Path, kind: type[_Stored]) -> _Stored:
    """A tuning file, a recording or a benchmark's results."""
    return parse(files.read(path), kind, path)


def parse(content: bytes, kind: type[_Stored], path: Path) -> _Stored:
    import pydantic  # late, because it takes longer to import than all of attn

    try:
        data = masked(json.loads(content))
        if isinstance(data, dict) and data.get("version", 1) != 1:
            raise ValueError(f"its format is version {data['version']!r}, and this attn reads version 1")
        return pydantic.TypeAdapter(kind).validate_python(data)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise BadFile(f"{path}: {'.'.join(map(str, first['loc'])) or 'top level'}: {first['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise BadFile(f"{path}: {error}") from None


def _profiles(path: Path) -> list[Profile]:
    try:
        status = path.stat()
    except OSError:
        return []
    return _read_once(path, status.st_ino, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=8)
def _read_once(path: Path, *stamp: int) -> list[Profile]:
    try:
        return read(path, TuningFile).profiles
    except (BadFile, OSError) as error:  # a slower kernel is better than a failed job
        warnings.warn(f"attn ignores this tuning file: {error}", stacklevel=1)
        return []


def _nearest(workload: Workload, measurements: Iterable[Measurement]) -> Measurement | None:
    similar = [each for each in measurements if workload.distance(each.workload) < math.inf]
    if workload.host_bound:
        similar = [each for each in similar if each.workload.host_bound] or similar
    return min(similar, key=lambda each: workload.distance(each.workload), default=None)


def _ranked(call: Call, workload: Workload, measurement: Measurement, source: str) -> Ranking:
    from attn.backends import BACKENDS
    from attn.backends.cudnn.routes import may_waste_a_plan

    times = {name: time for name, time in measurement.relative_times.items() if name in BACKENDS}
    measured = measurement.workload
    other_lengths = (workload.length_q, workload.length_kv) != (measured.length_q, measured.length_kv)
    # cuDNN's cost on the host does depend on the kind, and no measurement counts the building of its plan.
    if not workload.is_alike(measured) or (other_lengths and may_waste_a_plan(call)):
        times.pop("cudnn", None)
    return Ranking(tuple(sorted(times, key=times.__getitem__)), source)
