"""Measured rankings of the backends: the user's own, from `attn tune`, and those that ship with attn."""

from __future__ import annotations

import functools
import json
import math
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeVar

if TYPE_CHECKING:
    from attn.call import Call

SHIPPED = Path(__file__).parent / "data"
_GENERATIONS = ("fa2", "fa3", "fa4")
_HELPERS = ("nvidia-cudnn-frontend", "nvidia-cutlass-dsl", "quack-kernels")
_LENGTH_REACH, _WORK_REACH = 4, 8  # the factors by which a call may differ from a measurement
_Stored = TypeVar("_Stored")


class Ranking(NamedTuple):
    order: tuple[str, ...]
    source: str


class BadFile(ValueError):
    """A stored file that this release cannot read."""


class Record:
    # A field that was ignored would be lost when the file is written again.
    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "allow_inf_nan": False}


@dataclass(frozen=True)
class Workload(Record):
    """What a kernel's speed depends on."""

    layout: str
    mask: str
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
        extent = call.extent
        rows = extent.batch * call.heads_q * extent.max_q
        special = call.dropout_p or call.softcap or call.num_splits is not None or call.dtype.itemsize != 2
        if special or (call.deterministic and call.needs_grad) or not (extent.known and rows * extent.max_kv):
            return None
        # Lengths off the tile size tend to change from call to call, and cuDNN plans for each anew.
        layout = "packed" if extent.packed else "uneven" if extent.max_kv % 128 else "dense"
        mask = "window" if call.windowed else "causal" if call.causal else "full"
        span = extent.max_kv if call.left is None or call.right is None else call.left + call.right + 1
        kind = (layout, mask, call.dim_qk, call.dim_v, call.heads_q != call.heads_kv, call.needs_grad)
        return Workload(*kind, extent.max_q, extent.max_kv, min(span, extent.max_kv), rows)

    def distance(self, other: Workload) -> float:
        """Infinite if a ranking for one says nothing of the other."""
        mine, theirs = vars(self), vars(other)
        reach = dict.fromkeys(("length_q", "length_kv", "span"), _LENGTH_REACH) | {"rows": _WORK_REACH}
        factors = {name: max(mine[name] / theirs[name], theirs[name] / mine[name]) for name in reach}
        same_kind = all(mine[name] == theirs[name] for name in mine if name not in reach)
        same_kind &= (self.length_q == 1) == (other.length_q == 1)  # one query has kernels of its own
        if same_kind and all(factors[name] <= reach[name] for name in reach):
            return math.prod(factors.values())
        return math.inf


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
            return _ranked(nearest, f"attn tune's measurement of {nearest.shape}, in {path}")
    # A generation that was not timed might be the fastest, and a ranking would put it last.
    installed = {name for name in _GENERATIONS if name in versions}
    for profile in _profiles(SHIPPED / f"sm{call.gpu.sm}.json"):
        complete = (each for each in profile.measurements if installed <= each.relative_times.keys())
        if nearest := _nearest(workload, complete):
            return _ranked(nearest, f"the shipped measurement of {nearest.shape} on {profile.gpu}")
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

    versions = {name: backend.installed_version() for name, backend in BACKENDS.items() if name != "math"}
    versions |= {name: distribution_version(name) for name in _HELPERS}
    return {name: version for name, version in versions.items() if version is not None}


def read(path: Path, kind: type[_Stored]) -> _Stored:
    """A tuning file or a benchmark's results."""
    import pydantic  # late, because it takes longer to import than all of attn

    try:
        data = json.loads(path.read_bytes())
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
    return min(similar, key=lambda each: workload.distance(each.workload), default=None)


def _ranked(measurement: Measurement, source: str) -> Ranking:
    from attn.backends import BACKENDS

    times = {name: time for name, time in measurement.relative_times.items() if name in BACKENDS}
    return Ranking(tuple(sorted(times, key=times.__getitem__)), source)
