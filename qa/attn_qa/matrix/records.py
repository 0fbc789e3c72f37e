"""What matrix.yaml says, as immutable records. Their docstrings become the JSON Schema's descriptions."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from packaging.specifiers import SpecifierSet
from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationInfo, model_validator
from pydantic.json_schema import SkipJsonSchema

from attn_qa.matrix import fields as f

FORMAT_VERSION = 1
ALWAYS: tuple[f.Trigger, ...] = ("pull_request", "merge_queue", "nightly", "manual")
ON_REQUEST: tuple[f.Trigger, ...] = ("label", "merge_queue", "nightly", "manual")


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Named(Record):
    """A record that stands under its name in a mapping. The loader fills the name in."""

    name: SkipJsonSchema[str] = Field(default="", exclude=True)


class Architecture(Named):
    """A kind of machine. With no capability it is any machine, and needs no GPU."""

    capability: f.Capability | None = Field(
        default=None, description='Compute capabilities, such as ">=10.0".'
    )
    runner: Annotated[f.Some[f.Line], f.ONE_OR_MORE] | None = Field(
        default=None, description="The CI runner's labels, or `none` when the repository has no such runner."
    )
    container: f.Line | None = Field(default=None, description="The image that CI jobs run in.")
    container_options: f.Line | None = Field(default=None, description="Options for `docker create`.")
    setup: tuple[f.Text, ...] = Field(default=(), description="Shell steps that a CI job runs before nox.")
    variables: f.Variables = Field(
        default={}, description="Set for the whole CI job, such as ATTN_QA_WHEELHOUSE."
    )

    @property
    def needs_gpu(self) -> bool:
        return self.capability is not None

    @property
    def has_runner(self) -> bool:
        return self.runner != ("none",)

    @property
    def labels(self) -> tuple[str, ...]:
        if not self.has_runner:
            return ()
        return self.runner or (("self-hosted", self.name) if self.needs_gpu else ("ubuntu-latest",))

    def accepts(self, capability: str) -> bool:
        return SpecifierSet(self.capability or "").contains(capability)


class External(Record):
    """A package that goes in after the lock, from a wheelhouse, an index or its sdist."""

    name: f.Package
    version: f.PackageVersion
    index: f.Url | None = Field(
        default=None, description="The index that has its wheel. Default: build the sdist."
    )
    sdist: f.Line | None = Field(
        default=None, description="The sdist's URL or path. Default: the published one."
    )
    build_variables: f.Variables = Field(default={}, description="Set while the sdist builds.")
    requires: f.Distinct[f.PackageRequirement] = Field(
        default=(), description="Its dependencies, for the lock."
    )


class Environment(Named):
    """One venv, built from envs/NAME.txt, with at most one FlashAttention generation."""

    generation: f.Generation
    python: f.PythonVersion | None = Field(default=None, description="Default: the Python that runs nox.")
    variables: f.Variables = Field(default={}, description="Set for every suite here: the backend flags.")
    external: tuple[External, ...] = ()
    exclude: f.Distinct[f.Package] = Field(default=(), description="Dependencies to leave out of the lock.")
    borrow: f.Distinct[f.Package] = Field(
        default=(), description="More packages to take from the image, with torch."
    )
    project: Literal["editable", "wheel", "none"] = Field(
        default="none", description="How the repository's own package is installed."
    )
    project_path: f.RepositoryPath = Field(default=".", description="The folder of that package.")
    uv_lock: f.RepositoryPath | None = Field(
        default=None, description="A uv.lock to use in place of envs/NAME.in."
    )
    extras: f.Distinct[f.Line] = Field(default=(), description="The extras to take from that uv.lock.")
    groups: tuple[f.Some[f.Package], ...] = Field(
        default=(), description="Packages that the canary moves together."
    )
    hold: f.Distinct[f.Package] = Field(default=(), description="Packages whose pins the canary keeps.")
    overrides: f.Distinct[f.PackageRequirement] = Field(
        default=(),
        description="Pins that win over what packages require, for an install that is broken on purpose.",
    )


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
    """One pytest run of a suite."""

    tests: f.Some[f.RepositoryPath] | None = Field(default=None, description="Default: the suite's tests.")
    variables: f.Variables = Field(default={}, description="Set on top of the suite's.")
    args: tuple[f.Text, ...] = Field(default=(), description="Arguments for pytest, after the suite's.")
    environment: Annotated[f.Some[f.Name], f.ONE_OR_MORE] | None = Field(
        default=None, description="Which of the suite's environments it runs in. Default: each."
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

    def steps_in(self, environment: str) -> tuple[Step, ...]:
        """The pytest runs in one environment, each with the suite's tests, variables and args folded in."""
        return tuple(
            step.model_copy(
                update={
                    "tests": step.tests or self.tests,
                    "variables": self.variables | step.variables,
                    "args": self.args + step.args,
                }
            )
            for step in self.steps or (Step(),)
            if environment in (step.environment or self.environment)
        )

    @property
    def owned_tests(self) -> tuple[str, ...]:
        lists = [step.tests or self.tests for step in self.steps] or [self.tests]
        return tuple(dict.fromkeys(path for paths in lists for path in paths))


class Ci(Record):
    """Settings of the generated workflow and its gate."""

    run_label: f.Line = Field(
        default="run-l3", description="The pull request label that starts `label` suites."
    )
    coverage_label: f.Line = Field(
        default="coverage-approved", description="The label that approves lost coverage."
    )
    install: f.Distinct[f.Line] = Field(
        default=(), description="What a job installs, attn-qa first: paths, wheels or git URLs."
    )
    python: f.PythonVersion = Field(default="3.12", description="The Python that runs nox.")
    checks: f.Distinct[f.Name] = Field(
        default=(), description="Other nox targets that the gate requires: lint, say."
    )
    nightly: f.Cron = Field(default="17 3 * * *", description="When the nightly run starts, in UTC.")


class Matrix(Record):
    """Which suites run on which machines, each with one FlashAttention generation."""

    version: Literal[1]
    architectures: dict[f.Name, Architecture]
    environments: dict[f.Name, Environment]
    levels: dict[f.Name, Level] = {}
    suites: Annotated[dict[f.Name, Suite], Field(min_length=1)]
    test_folders: f.Distinct[f.RepositoryPath] = Field(
        default=("tests",), description="Every test file in these must belong to a suite."
    )
    pass_variables: f.Distinct[f.VariablePattern] = Field(
        default=(), description="More of the caller's variables that reach the tests."
    )
    concessions: f.Distinct[f.PermittedConcession] = Field(
        default=(), description="Those that the gate accepts."
    )
    ci: Ci = Field(default_factory=Ci)
    path: SkipJsonSchema[Path] = Field(default=Path("matrix.yaml"), exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, data: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        data = {"levels": {}, **data, **(info.context or {})}
        if isinstance(levels := data["levels"], dict):
            data["levels"] = DEFAULT_LEVELS | {
                name: DEFAULT_LEVELS.get(name, {}) | level if isinstance(level, dict) else level
                for name, level in levels.items()
            }
        for section in ("architectures", "environments", "levels", "suites"):
            if isinstance(data.get(section), dict):
                data[section] = {
                    name: record | {"name": name} if isinstance(record, dict) else record
                    for name, record in data[section].items()
                }
        return data

    @property
    def root(self) -> Path:
        """The folder that the matrix's paths start from."""
        return self.path.parent

    @cached_property
    def hash(self) -> str:
        """Of what the file means: comments and line endings do not change it."""
        return hashlib.sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()

    def generation(self, suite: Suite) -> f.Generation:
        return self.environments[suite.environment[0]].generation

    def needs_gpu(self, suite: Suite) -> bool:
        return all(self.architectures[name].needs_gpu for name in suite.architectures)

    def when(self, suite: Suite) -> tuple[f.Trigger, ...]:
        return (
            suite.when or self.levels[suite.level].when or (ON_REQUEST if self.needs_gpu(suite) else ALWAYS)
        )

    def witnessed_kernels(self, suite: Suite) -> tuple[f.Kernel, ...]:
        """The kernels that must be seen running for `suite` to pass."""
        generation = self.generation(suite)
        if generation == "none" or suite.launches_nothing:
            return suite.witness
        return tuple(dict.fromkeys((generation, *suite.witness)))

    def permitted_concessions(self, suite: Suite) -> frozenset[str]:
        return frozenset(self.concessions + suite.concessions)
