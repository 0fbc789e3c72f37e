"""The CI jobs that a matrix asks for: one for each suite on each of its architectures."""

import math
from dataclasses import dataclass

from attn_qa.model.architecture import Architecture
from attn_qa.model.fields import Trigger
from attn_qa.model.matrix import Matrix
from attn_qa.model.suite import Suite

_HOSTED_LABELS = ("ubuntu-", "macos-", "windows-")
_INSTALL_MINUTES = 30
# A runner's first job may have to compile FlashAttention 2: about 4.5 core-hours.
_BUILD_MINUTES = 300


@dataclass(frozen=True)
class Job:
    suite: Suite
    architecture: Architecture
    when: tuple[Trigger, ...]
    timeout_minutes: int

    @property
    def id(self) -> str:
        return f"{self.suite.name}--{self.architecture.name}"

    @property
    def title(self) -> str:
        return f"{self.suite.name} on {self.architecture.name}"

    @property
    def key(self) -> tuple[str, str]:
        return self.suite.name, self.architecture.name

    @property
    def command(self) -> str:
        return f"nox -s {self.suite.name}"

    @property
    def covered(self) -> bool:
        return self.architecture.has_runner

    @property
    def self_hosted(self) -> bool:
        """A GPU runner is the repository's own, even when its label looks like one of GitHub's."""
        hosted = all(label.lower().startswith(_HOSTED_LABELS) for label in self.architecture.labels)
        return self.covered and (self.architecture.needs_gpu or not hosted)

    def due(self, event: Trigger) -> bool:
        """`label` stands for a pull request that carries the label, so it is a pull request too."""
        return event in self.when or (event == "label" and "pull_request" in self.when)


def jobs(matrix: Matrix) -> list[Job]:
    return [
        Job(suite, matrix.architectures[name], matrix.when(suite), _timeout_minutes(matrix, suite))
        for suite in matrix.suites.values()
        for name in suite.architectures
    ]


def _timeout_minutes(matrix: Matrix, suite: Suite) -> int:
    """Longer than the suite's own timeout, which ends a hung test and still leaves a result."""
    externals = [external for name in suite.environment for external in matrix.environments[name].external]
    may_compile = any(external.index is None for external in externals)
    return math.ceil(suite.timeout / 60) + (_BUILD_MINUTES if may_compile else _INSTALL_MINUTES)
