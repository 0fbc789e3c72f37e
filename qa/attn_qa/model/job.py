"""The CI jobs that a matrix asks for: one for each suite, architecture, variant and shard."""

import math
import re
import shlex
from dataclasses import dataclass
from typing import NamedTuple

from attn_qa.model.architecture import Architecture
from attn_qa.model.fields import Trigger
from attn_qa.model.matrix import Matrix
from attn_qa.model.suite import Suite

_HOSTED_LABELS = ("ubuntu-", "macos-", "windows-")
_INSTALL_MINUTES = 30
# A runner's first job may have to compile FlashAttention 2: about 4.5 core-hours.
_BUILD_MINUTES = 300


class JobKey(NamedTuple):
    """What tells one job, and its result, from the others."""

    suite: str
    architecture: str
    variant: str | None = None
    shard: str | None = None  # Such as 2/4.

    @property
    def parts(self) -> list[str]:
        return [part.replace("/", "of") for part in self if part]

    @property
    def title(self) -> str:
        details = [self.variant, self.shard and f"shard {self.shard}"]
        return ", ".join(filter(None, [f"{self.suite} on {self.architecture}", *details]))

    @property
    def variables(self) -> dict[str, str]:
        """Those that make `nox -s SUITE` run this variant and shard alone."""
        chosen = {"ATTN_QA_VARIANT": self.variant, "ATTN_QA_SHARD": self.shard}
        return {name: value for name, value in chosen.items() if value}


@dataclass(frozen=True)
class Job:
    suite: Suite
    architecture: Architecture
    when: tuple[Trigger, ...]
    timeout_minutes: int
    variant: str | None = None
    shard: str | None = None

    @property
    def id(self) -> str:
        return re.sub(r"[^\w-]", "_", "--".join(self.key.parts))

    @property
    def title(self) -> str:
        return self.key.title

    @property
    def key(self) -> JobKey:
        return JobKey(self.suite.name, self.architecture.name, self.variant, self.shard)

    @property
    def command(self) -> str:
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.key.variables.items()]
        return " ".join([*settings, f"nox -s {self.suite.name}"])

    @property
    def covered(self) -> bool:
        return self.architecture.has_runner

    @property
    def self_hosted(self) -> bool:
        """A GPU runner is the repository's own, even when its label looks like one of GitHub's."""
        hosted = all(label.lower().startswith(_HOSTED_LABELS) for label in self.architecture.labels)
        return self.covered and (self.architecture.needs_gpu or bool(self.architecture.group) or not hosted)


def jobs(matrix: Matrix) -> list[Job]:
    return [
        Job(
            suite,
            matrix.architectures[name],
            matrix.when(suite),
            _timeout_minutes(matrix, suite),
            variant,
            shard,
        )
        for suite in matrix.suites.values()
        for name in suite.architectures
        for variant in matrix.variants(suite)
        for shard in shards(suite)
    ]


def shards(suite: Suite) -> tuple[str | None, ...]:
    return (
        tuple(f"{number}/{suite.shards}" for number in range(1, suite.shards + 1))
        if suite.shards > 1
        else (None,)
    )


def _timeout_minutes(matrix: Matrix, suite: Suite) -> int:
    """Longer than the suite's own timeout, which ends a hung test and still leaves a result."""
    externals = [external for name in suite.environment for external in matrix.environments[name].external]
    may_compile = any(not (external.index or external.wheel) for external in externals)
    return math.ceil(suite.timeout / 60) + (_BUILD_MINUTES if may_compile else _INSTALL_MINUTES)
