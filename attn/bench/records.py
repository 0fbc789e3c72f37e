"""What a run is asked to do, and the results that it stores."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from attn.bench.shapes import Shape
from attn.selection.rankings import Record, Workload

# A contender is attn's own choice, attn held to one backend, a backend called directly, or PyTorch's choice.
AUTOMATIC, FORCED, TORCH_DEFAULT, BUNDLED_FLASH = "attn", "attn:", "torch", "sdpa"
LOOP_NAMES = (
    "new-lengths",
    "decoding",
    "decoding-in-graph",
    "paged-decoding",
    "raw-offsets",
    "right-padding",
    "tiny-cpu-call",
)


class Trial(NamedTuple):
    shape: Shape
    training: bool
    on_host: bool = False  # time the host's side of the call, and not the GPU's
    small: bool = False  # time both, by the wall clock
    weight: float = (
        0  # in a recording: its time multiplied by this is that of all the calls that it stands for
    )
    calls: int = 0

    @property
    def name(self) -> str:
        return f"{self.shape.name}, {'forward and backward' if self.training else 'forward'}"


@dataclass(frozen=True)
class Settings:
    trials: list[Trial]
    device: str
    rounds: int
    tunes: bool  # rank the backends into the user's tuning file, before attn's own choice is timed
    compares: bool
    loops: tuple[str, ...] = ()
    seed: int = 0  # of the loops' lengths


@dataclass
class Outcome(Record):
    microseconds: float | None = None  # the median of the rounds
    spread: float | None = None  # their interquartile range over that
    peak_bytes: int | None = None
    declined: str | None = None
    failed: str | None = None
    rounds: list[float] = field(default_factory=list)  # microseconds


@dataclass
class Case(Record):
    shape: str
    training: bool
    on_host: bool
    flops: float
    workload: Workload | None = None
    chosen: str | None = None
    decided_by: str | None = None
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    profile: list[str] = field(default_factory=list)  # only in results from 0.1.0
    small: bool = False
    loop: bool = False  # `shape` names a loop, and times are those of one step
    cache_bytes: int | None = None
    weight: float = 0  # this and `calls` are those of `Trial`
    calls: int = 0

    @property
    def is_large(self) -> bool:
        return not (self.on_host or self.small or self.loop)

    def pairs(self, first: str, second: str) -> list[tuple[float, float]]:
        """Their times in each round that both took part in."""
        return list(zip(self.outcomes[first].rounds, self.outcomes[second].rounds, strict=False)) or [
            (self.times[first], self.times[second])
        ]

    def ratio(self, first: str, second: str) -> float:
        """Taken within each round, so that a drifting clock cancels."""
        return statistics.median(one / other for one, other in self.pairs(first, second))

    @property
    def name(self) -> str:
        if self.loop:
            return self.shape
        return f"{self.shape}, {'forward and backward' if self.training else 'forward'}"

    @property
    def times(self) -> dict[str, float]:
        return {name: each.microseconds for name, each in self.outcomes.items() if each.microseconds}

    @property
    def direct_times(self) -> dict[str, float]:
        return {name: time for name, time in self.times.items() if not name.startswith(AUTOMATIC)}

    @property
    def forced_times(self) -> dict[str, float]:
        times = {name: time for name, time in self.times.items() if name.startswith(FORCED)}
        best = min(times, key=times.__getitem__, default="")
        return {name.removeprefix(FORCED): times[best] * self.ratio(name, best) for name in times}


@dataclass
class Machine(Record):
    gpu: str
    sm: int | None
    versions: dict[str, str]


@dataclass
class Imports(Record):
    """Seconds that each step takes, in this order, in a fresh process."""

    torch: float
    attn: float
    attention: float
    profile: list[str] = field(default_factory=list)  # only in results from 0.1.0


@dataclass
class Sample(Record):
    """What the cases with a weight stand for."""

    recording: str
    calls: int
    distinct: int
    size: int
    left_out: dict[str, int]  # calls, by reason

    @property
    def lines(self) -> list[str]:
        how = "all replayed" if self.size == self.distinct else f"replayed by a sample of {self.size}"
        left_out = (f"Not replayed: {count:,} calls ({reason})." for reason, count in self.left_out.items())
        return [f"{self.recording}: {self.calls:,} calls, {self.distinct:,} distinct, {how}.", *left_out]


@dataclass
class Results(Record):
    version: Literal[1]
    command: str
    rounds: int
    machine: Machine
    notes: list[str] = field(default_factory=list)
    cases: list[Case] = field(default_factory=list)
    imports: Imports | None = None
    errors: list[str] = field(default_factory=list)  # those that belong to no one contender
    sample: Sample | None = None

    @property
    def label(self) -> str:
        return (
            " and ".join(name for name in ("fa2", "fa3", "fa4") if name in self.machine.versions) or "torch"
        )

    @property
    def failures(self) -> list[str]:
        outcomes = ((case, name, each) for case in self.cases for name, each in case.outcomes.items())
        return [
            f"{case.name}: {name}: {each.failed}" for case, name, each in outcomes if each.failed
        ] + self.errors
