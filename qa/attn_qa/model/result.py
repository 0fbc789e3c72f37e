"""The record that each run of a suite leaves."""

from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, NonNegativeInt

from attn_qa.model.fields import Direction, Generation, Kernel

FORMAT_VERSION = 1

Status = Literal["passed", "failed", "broken", "not run"]
# No matrix can permit the last two: arguments after `--`, and packages other than the lock's.
ConcessionKind = Literal[
    "cut_down_wheel", "image_torch", "shared_gpu", "dirty_tree", "extra_args", "unlocked"
]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Concession(_Record):
    """A way in which the run fell short of what the matrix describes."""

    kind: ConcessionKind
    detail: str


class Gpu(_Record):
    name: str
    capability: str  # Such as "9.0".


class EnvironmentReport(_Record):
    name: str
    lock_hash: str
    python: str  # Its version.
    versions: dict[str, str]
    manifests: tuple[dict[str, Any], ...] = ()


class Counts(_Record):
    collected: NonNegativeInt = 0
    passed: NonNegativeInt = 0
    failed: NonNegativeInt = 0  # Errors in set-up, teardown and collection too.
    skipped: NonNegativeInt = 0
    xfailed: NonNegativeInt = 0
    deselected: NonNegativeInt = 0


class Failure(_Record):
    test: str
    message: str
    file: str | None = None  # From the matrix's folder.
    line: int | None = None  # From 1.


class KernelCalls(_Record):
    """The completed calls of one kernel in one direction, in one rank or outside any."""

    kernel: Kernel
    direction: Direction
    calls: NonNegativeInt
    rank: int | None = None
    world_size: int | None = None


class Result(_Record):
    version: Literal[1] = 1
    suite: str
    architecture: str
    generation: Generation
    status: Status
    reasons: tuple[str, ...] = ()  # Why it did not pass.
    commit: str | None
    matrix_hash: str
    started: AwareDatetime
    finished: AwareDatetime
    command: str
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    environments: tuple[EnvironmentReport, ...] = ()
    counts: Counts = Counts.model_construct()
    skip_reasons: dict[str, int] = {}
    failures: tuple[Failure, ...] = ()
    launches_nothing: bool = False
    kernel_calls: tuple[KernelCalls, ...] = ()
    calls_by_test: dict[str, dict[str, int]] = {}  # {test: {"fa4 forward": calls}}
    concessions: tuple[Concession, ...] = ()
    timings: dict[str, float] = {}  # Seconds.

    def calls(self, kernel: str, direction: str) -> int:
        """Over all ranks."""
        return sum(c.calls for c in self.kernel_calls if (c.kernel, c.direction) == (kernel, direction))
