"""Suites, their steps and their levels."""

from typing import Annotated, Any, get_args

from pydantic import Field, StrictBool

from attn_qa.model import fields as f
from attn_qa.model.record import Named, Record

ALWAYS: tuple[f.Trigger, ...] = ("pull_request", "merge_queue", "nightly", "manual")
ON_REQUEST: tuple[f.Trigger, ...] = ("label", "merge_queue", "nightly", "manual")
FLOORS = ("min_passed", "min_calling", "min_calling_forward", "min_calling_backward")


class Level(Named):
    """What the suites of one level may do. L0, L1 and L3 exist by default."""

    generations: f.Some[f.Generation] = Field(default=get_args(f.Generation), description="Those it may use.")
    fa4_with_cp: StrictBool = Field(default=False, description="Whether FA4 may meet context parallelism.")
    when: f.Some[f.Trigger] | None = Field(default=None, description="When its suites run in CI.")


DEFAULT_LEVELS: dict[str, dict[str, Any]] = {
    "L0": {"generations": ("none", "fa2"), "when": ALWAYS},
    "L1": {"generations": ("none", "fa2", "fa3"), "when": ALWAYS},
    "L3": {},
}


class Step(Record):
    """One run of pytest, or of a command."""

    tests: f.Some[f.RepositoryPath] | None = Field(default=None, description="Default: the suite's tests.")
    variables: f.Variables = Field(default={}, description="Set on top of the suite's.")
    args: tuple[f.Text, ...] = Field(default=(), description="Arguments for pytest, after the suite's.")
    environment: Annotated[f.Some[f.Name], f.ONE_OR_MORE] | None = Field(
        default=None, description="Which of the suite's environments it runs in. Default: each."
    )
    command: f.Command | None = Field(
        default=None, description="Run in place of pytest. Default: the suite's."
    )


class Suite(Named):
    """One nox target: tests, the environment they run in, and what it takes to pass."""

    level: f.Name
    environment: Annotated[f.Some[f.Name], f.ONE_OR_MORE] = Field(
        description="One environment, or a list within one generation."
    )
    architectures: f.Some[f.Name] = Field(description="CI runs one job on each.")
    tests: f.Distinct[f.RepositoryPath] = Field(
        default=(), description="The folders, files or test ids it owns."
    )
    steps: tuple[Step, ...] = Field(default=(), description="Several pytest runs in place of one.")
    context_parallel: StrictBool = Field(default=False, description="Whether it tests context parallelism.")
    gpus: f.Positive = Field(
        default=1, description="GPUs it should have. Ranks may share fewer, as a concession."
    )
    variables: f.Variables = Field(default={}, description="Set on top of the environment's.")
    args: tuple[f.Text, ...] = Field(default=(), description="Arguments for pytest.")
    min_passed: f.Positive = Field(
        default=1, description="The fewest tests that must pass, over all its runs."
    )
    allowed_skips: f.Distinct[f.Line] = Field(
        default=(), description="A skip's reason must contain one of these."
    )
    witness: f.Distinct[f.Kernel] = Field(
        default=(), description="Kernels that must run besides its generation's."
    )
    directions: f.Some[f.Direction] = Field(
        default=("forward",), description="In which each kernel must run."
    )
    launches_nothing: StrictBool = Field(
        default=False, description="A guard or compile suite: no kernel runs."
    )
    concessions: f.Distinct[f.PermittedConcession] = Field(
        default=(), description="More that the gate accepts here."
    )
    timeout: f.Positive = Field(default=1800, description="Seconds for all its pytest runs together.")
    when: f.Some[f.Trigger] | None = Field(
        default=None, description="When it runs in CI. Default: its level's."
    )
    canary: StrictBool = Field(default=False, description="Also run it nightly on the newest packages.")
    min_calling: f.Positive = Field(
        default=1, description="The fewest passing tests that must call its kernel."
    )
    command: f.Command | None = Field(
        default=None, description="Run in place of pytest. It must exit with status 0."
    )
    verify: StrictBool = Field(default=False, description="Check the kernels' answers against float64.")
    allowed_unverified: f.Distinct[f.Line] = Field(
        default=(), description="With `verify`, whatever was not verified must contain one of these."
    )
    min_calling_forward: f.Positive = Field(
        default=1, description="The fewest passing tests that must call its kernel forward."
    )
    min_calling_backward: f.Positive = Field(
        default=1, description="The fewest passing tests that must call its kernel backward."
    )
    shards: f.Positive = Field(default=1, description="The number of jobs that its tests are divided among.")
    paths: f.Globs = Field(
        default=(), description="A pull request that changes such a file runs it. Others need the label."
    )
    fuzz: f.Positive | None = Field(
        default=None, description="In place of tests, search its kernels for faults for so many seconds."
    )
    allowed_faults: f.Distinct[f.Line] = Field(
        default=(), description="With `fuzz`, the names of the known faults that it may find."
    )

    def steps_in(self, environment: str) -> tuple[Step, ...]:
        """The runs in one environment, each with the suite's own fields folded in."""
        command = ("attn-qa", "fuzz", *self.witness) if self.fuzz else self.command
        return tuple(
            step.model_copy(
                update={
                    "tests": step.tests or self.tests,
                    "variables": self.variables | step.variables,
                    "args": self.args + step.args,
                    "command": step.command or command,
                }
            )
            for step in self.steps or (Step(),)
            if environment in (step.environment or self.environment)
        )

    @property
    def owned_tests(self) -> tuple[str, ...]:
        lists = [step.tests or self.tests for step in self.steps] or [self.tests]
        return tuple(dict.fromkeys(path for paths in lists for path in paths))
