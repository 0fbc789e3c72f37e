"""What matrix.yaml says, as one immutable record."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, model_validator
from pydantic.json_schema import SkipJsonSchema

from attn_qa.model import fields as f
from attn_qa.model.architecture import Architecture
from attn_qa.model.ci import Ci
from attn_qa.model.environment import Environment
from attn_qa.model.kernel import BUILT_IN, KernelFamily
from attn_qa.model.record import Record
from attn_qa.model.suite import ALWAYS, DEFAULT_LEVELS, ON_REQUEST, Level, Suite

FORMAT_VERSION = 1
NAMED_SECTIONS = ("architectures", "environments", "levels", "suites", "kernels")


class Matrix(Record):
    """Which suites run on which machines, each with one FlashAttention generation."""

    version: Literal[1]
    architectures: dict[f.Name, Architecture]
    environments: dict[f.Name, Environment]
    levels: dict[f.Name, Level] = Field(default={})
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
    kernels: dict[f.Name, KernelFamily] = Field(default={}, description="More kernel families to witness.")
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
        for section in NAMED_SECTIONS:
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

    @property
    def families(self) -> dict[str, KernelFamily]:
        return BUILT_IN | self.kernels

    def variants(self, suite: Suite) -> tuple[str | None, ...]:
        """None alone if no environment of `suite` varies."""
        names = dict.fromkeys(each for name in suite.environment for each in self.environments[name].variants)
        return tuple(names) or (None,)

    def for_variant(self, variant: str | None) -> "Matrix":
        """The same matrix, with the same hash, in which each environment that has `variant` is set to it."""
        environments = {
            name: each.model_copy(update={"variant": variant if variant in each.variants else None})
            for name, each in self.environments.items()
        }
        return self.model_copy(update={"environments": environments})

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

    def searched_kernels(self, suite: Suite) -> tuple[f.Kernel, ...]:
        """Under `fuzz`: those that it names, or else its generation's."""
        return suite.witness or self.witnessed_kernels(suite)

    def permitted_concessions(self, suite: Suite) -> frozenset[str]:
        return frozenset(self.concessions + suite.concessions)
