"""What a comparison replays, and what it finds. `Comparison` is the JSON file that it writes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import Field

from attn_qa.model.record import Record
from attn_qa.model.recording import Call

Status = Literal["passed", "undecided", "regressed"]


@dataclass(frozen=True)
class Settings:
    rounds: int = 15
    timeout: float = 600  # Seconds for one call's compiling, checking and first runs.
    time_margin: float = 0.05
    error_margin: float = 0.5


class Sampled(Record):
    call: Call
    training: bool  # Forward and backward, or forward alone.
    calls: int  # How many recorded calls it stands for.
    weight: float  # Their work over its own, so that its time multiplied by this is theirs.


class Workload(Record):
    device: Literal["cuda", "cpu"]
    distinct: int  # Of the calls that the sample stands for.
    sample: tuple[Sampled, ...]
    left_out: dict[str, int]  # Calls, by reason.

    @property
    def calls(self) -> int:
        return sum(each.calls for each in self.sample)


class Outcome(Record):
    """Of one sampled call in one environment."""

    kernel: str | None = None
    not_served: str | None = None
    fault: bool = False  # It was no refusal, but a wrong answer, a crash or a hang.
    errors: dict[str, float] = Field(default={})
    unchecked: str | None = None
    peak_bytes: int = 0
    first_seconds: float = 0
    seconds: tuple[float, ...] = ()  # In each round.


class Replay(Record):
    """Of the whole sample in one environment."""

    environment: str
    versions: dict[str, str] = Field(default={})
    concessions: tuple[str, ...] = ()
    broken: str | None = None
    import_seconds: float = 0
    outcomes: tuple[Outcome, ...] = ()

    @property
    def served(self) -> dict[int, Outcome]:
        """By their place in the sample."""
        return {place: each for place, each in enumerate(self.outcomes) if each.seconds}


class Ratio(NamedTuple):
    value: float
    low: float
    high: float


class Verdict(Record):
    environment: str
    status: Status
    reasons: tuple[str, ...]


class Comparison(Record):
    version: Literal[1] = 1
    machine: str
    workload: Workload
    rounds: int
    replays: tuple[Replay, ...]
    not_run: dict[str, str] = Field(default={})
    against: str | None = None
    time_margin: float
    error_margin: float
    verdicts: tuple[Verdict, ...] = ()

    @property
    def baseline(self) -> Replay:
        """What times are divided by: `against`, or else the first of those that serve most."""
        named = [each for each in self.replays if each.environment == self.against]
        return max(named or self.replays, key=lambda each: len(each.served))

    @property
    def failed(self) -> bool:
        faulty = any(each.broken or any(call.fault for call in each.outcomes) for each in self.replays)
        regressed = any(each.status == "regressed" for each in self.verdicts)
        return faulty or regressed or not self.baseline.served
