"""The record that each run of a suite leaves."""

from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, NonNegativeInt, computed_field

from attn_qa.model.fields import Direction, Generation, PermittedConcession
from attn_qa.model.job import JobKey

FORMAT_VERSION = 1

Status = Literal["passed", "failed", "broken", "not run"]
# No matrix can permit the last two: arguments after `--`, and packages other than the lock's.
ConcessionKind = Literal[PermittedConcession, "extra_args", "unlocked"]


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
    flaky: NonNegativeInt = 0  # Those among the passed that had failed first.


class Failure(_Record):
    test: str
    message: str
    file: str | None = None  # From the matrix's folder.
    line: int | None = None  # From 1.


class KernelCalls(_Record):
    """The completed calls of one kernel in one direction, in one rank or outside any."""

    kernel: str
    direction: Direction
    calls: NonNegativeInt
    rank: int | None = None
    world_size: int | None = None
    environment: str | None = None  # In a suite that has several.


class Verification(_Record):
    """What became of one kernel's calls when answers were checked."""

    verified: NonNegativeInt = 0
    in_part: NonNegativeInt = 0  # Under dropout, whose rows cannot be recomputed.
    repeats: NonNegativeInt = 0  # Of a configuration that has been verified.
    wrong: NonNegativeInt = 0
    unverified: dict[str, int] = {}  # By reason.
    backward: NonNegativeInt = 0  # How many of the calls were.
    checks: dict[str, int] = {}  # The calls that had each: finite, identities and rows.

    @property
    def calls(self) -> int:
        return self.verified + self.in_part + self.repeats + self.wrong + sum(self.unverified.values())

    @property
    def summary(self) -> str:
        parts = [f"{self.verified} of {self.calls} verified"]
        parts += [f"{self.in_part} verified in part (dropout)"] if self.in_part else []
        parts += [f"{self.wrong} wrong"] if self.wrong else []
        parts += [f"{self.repeats} repeats of a checked configuration"] if self.repeats else []
        return ", ".join(
            [*parts, *(f"{count} unverified ({reason})" for reason, count in self.unverified.items())]
        )

    @property
    def shares(self) -> str:
        """Of the calls under each check."""
        finite, rows = (_share(self.checks.get(name, 0), self.calls) for name in ("finite", "rows"))
        parts = [f"NaN and infinity in {finite} of calls", f"float64 rows in {rows}"]
        if self.backward:
            identities = _share(self.checks.get("identities", 0), self.backward)
            parts.append(f"the identities in {identities} of backward calls")
        return ", ".join(parts)


def _share(part: int, whole: int) -> str:
    """Only all of them are 100%."""
    return "100%" if part >= whole else f"{min(100 * part / whole, 99.9):.3g}%"


class Checking(_Record):
    """What the checks of one run took, in the process that spent the most on them."""

    seed: int
    seconds: dict[str, float]  # By the checks: first, later and finite.

    def summary(self, of_seconds: float) -> str:
        total = sum(self.seconds.values())
        first, later, finite = (self.seconds.get(name, 0) for name in ("first", "later", "finite"))
        return (
            f"the checks took {total:.2f} s of {of_seconds:.1f} s ({total / of_seconds:.1%}): "
            f"{first:.2f} for the first ones, {later:.2f} for later ones and {finite:.2f} for NaN "
            f"and infinity; seed {self.seed}"
        )


class CallKind(_Record):
    """The checks of the calls that differ only in their sizes and values."""

    kernel: str
    direction: Direction
    description: str  # The device, the dtype and the options in use.
    counts: bool  # Whether any of them is a call that counts, and not a probe.
    verified: NonNegativeInt  # Those that were in part too.
    unverified: dict[str, int]  # By reason.

    @property
    def name(self) -> str:
        return f"{self.kernel} {self.direction}" + (f" ({self.description})" if self.description else "")


class Run(_Record):
    """What one step showed in one environment."""

    environment: str
    step: int  # From 1.
    passed: NonNegativeInt
    calling: dict[str, int]  # The passing tests that called "fa3", and "fa3 forward".
    world_sizes: tuple[int, ...]
    ran: tuple[str, ...]  # The kernels, whether or not their calls count.
    devices: tuple[str, ...]  # Where they ran: a compute capability, or "cpu".
    used_gpu: bool  # A kernel ran on one of the architecture, or a process had a CUDA context on it.
    kinds: tuple[CallKind, ...]
    unwatched: tuple[str, ...]
    checking: Checking | None = None
    seconds: float | None = None


class Part(_Record):
    """The share of one collection of tests that a run took. The gate adds the shares up."""

    run: str  # Which of the suite's runs.
    collection: str  # A hash of all the collected tests' ids.
    collected: NonNegativeInt
    tests: tuple[str, ...]


class Split(_Record):
    """The group that a plugin such as pytest-split chose from one collection of tests."""

    collection: str
    group: int
    groups: int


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
    variant: str | None = None
    shard: str | None = None
    # The passing tests that called each kernel. None in a result from before they were counted.
    calling: dict[str, int] | None = None
    not_calling: tuple[str, ...] = ()  # The passing tests that did not call the suite's kernel.
    flaky: tuple[str, ...] = ()
    verification: dict[str, Verification] = {}  # By kernel.
    uncounted: dict[str, tuple[str, ...]] = {}  # By kernel: why some of its calls do not count.
    world_sizes: tuple[int, ...] = ()  # Of the groups of ranks that the tests started.
    splits: tuple[Split, ...] = ()
    parts: tuple[Part, ...] = ()
    durations: dict[str, float] = {}  # Each test's seconds, by which shards are balanced.
    runs: tuple[Run, ...] | None = None  # None in a result of release 0.1.

    @computed_field  # type: ignore[prop-decorator]
    @property
    def gpu_minutes(self) -> float:
        return round(len(self.gpus) * self.timings.get("total", 0) / 60, 2)

    @property
    def key(self) -> JobKey:
        return JobKey(self.suite, self.architecture, self.variant, self.shard)

    def runs_in(self, environment: str) -> list[Run]:
        if self.runs is None:
            return [self._totals_as_run(environment)]
        return [run for run in self.runs if run.environment == environment]

    def _totals_as_run(self, environment: str) -> Run:
        """Release 0.1 stored only the totals, over environments and over a kernel's kinds of call."""
        seen = dict.fromkeys((entry.kernel, entry.direction) for entry in self.kernel_calls if entry.calls)
        kinds = (
            CallKind(kernel=kernel, direction=direction, description="", counts=True, **found.model_dump())
            for kernel, direction in seen
            if (found := self.verification.get(kernel))
        )
        return Run(
            environment=environment,
            step=1,
            passed=self.counts.passed,
            calling={},
            world_sizes=self.world_sizes,
            ran=(),
            devices=(),
            used_gpu=bool(seen),
            kinds=tuple(kinds),
            unwatched=(),
        )

    def tests_calling(self, kernel: str, direction: Direction | None = None) -> int:
        if direction and self.runs is not None:
            return sum(run.calling.get(f"{kernel} {direction}", 0) for run in self.runs)
        if self.calling is not None:
            return self.calling.get(kernel, 0)
        tests = (calls for test, calls in self.calls_by_test.items() if test != "(outside any test)")
        named = sum(any(key.split()[0] == kernel for key in calls) for calls in tests)
        return named or int(any(each.kernel == kernel for each in self.kernel_calls))

    def calls(self, kernel: str, direction: str) -> int:
        """Over all ranks."""
        return sum(c.calls for c in self.kernel_calls if (c.kernel, c.direction) == (kernel, direction))
