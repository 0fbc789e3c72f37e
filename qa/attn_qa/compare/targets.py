"""Which of a matrix's environments can replay a recording here, and how each is started."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from attn_qa import envs
from attn_qa.compare.worker import Target
from attn_qa.envs.variants import each_variant
from attn_qa.errors import QaError
from attn_qa.matrix import Matrix, choices
from attn_qa.run import driver, hardware, variables

SHOWN = ("flash-attn", "flash-attn-3", "flash-attn-4", "nvidia-cutlass-dsl", "torch")
Candidate = tuple[Matrix, str]  # The matrix at one variant, and an environment's name.


@dataclass(frozen=True)
class Host:
    """The one device that every environment gets."""

    machine: hardware.Machine
    gpu: hardware.Device | None

    @staticmethod
    def find(device: str) -> "Host":
        if device == "cpu":
            return Host(hardware.Machine(), None)
        machine = hardware.detect()
        if not machine.visible:
            raise QaError(f"the calls are for a GPU, and this machine has {machine}; or pass --device cpu")
        return Host(machine, machine.visible[0])

    @property
    def capability(self) -> tuple[int, int] | None:
        major, _, minor = self.gpu.capability.partition(".") if self.gpu else ("", "", "")
        return (int(major), int(minor)) if self.gpu else None

    @property
    def variables(self) -> dict[str, str]:
        if self.gpu is None:
            return {"CUDA_VISIBLE_DEVICES": ""}
        return {"CUDA_VISIBLE_DEVICES": self.gpu.uuid} if self.machine.mixed else {}

    def __str__(self) -> str:
        return self.gpu.name if self.gpu else "the CPU"


def candidates(matrix: Matrix) -> dict[str, Candidate]:
    """By label: NAME, or NAME.VARIANT."""
    return {each.environments[name].label: (each, name) for each, name in each_variant(matrix)}


def named(known: dict[str, Candidate], names: Sequence[str]) -> list[str]:
    """An environment's name stands for all of its variants."""
    labels = []
    for wanted in names:
        if not (found := [label for label, (_, name) in known.items() if wanted in (label, name)]):
            raise QaError(f"no environment is named {wanted}; {choices(wanted, known)}")
        labels += found
    return list(dict.fromkeys(labels))


def obstacle(matrix: Matrix, name: str, host: Host) -> str | None:
    """Why the environment is left out unless it is asked for. One that no suite uses is tried."""
    with contextlib.suppress(QaError):  # Building the environment will say what is wrong with its lock.
        if "torch" not in envs.pinned_versions(matrix, name):
            return "no torch in the lock"
    suites = [suite for suite in matrix.suites.values() if name in suite.environment]
    launching = [suite for suite in suites if not suite.launches_nothing]
    if suites and not launching:
        return "no suite launches a kernel there"
    gpus = (
        hardware.Machine((host.gpu,) * max(suite.gpus for suite in suites)) if host.gpu and suites else None
    )
    placed = [
        suite
        for suite in launching
        if hardware.place(suite, hardware.architectures_of(matrix, suite), gpus or hardware.Machine())
    ]
    if suites and not placed:
        return f"no suite runs it on {host}"
    needs = placed and driver.too_old(matrix, placed[0], host.machine.driver)
    return f"needs {needs}" if needs else None


def target(matrix: Matrix, name: str, venv: envs.Venv, host: Host) -> Target:
    environment = matrix.environments[name]
    hub = environment.hub_kernel
    return Target(
        environment.label,
        venv.python,
        {
            **variables.inherited(matrix),
            **(variables.existing(venv.python) if environment.existing else variables.activated(venv.path)),
            **environment.variables,
            **host.variables,
        },
        environment.generation,
        (hub.repository, hub.revision) if hub else None,
        {package: venv.versions[package] for package in SHOWN if package in venv.versions},
        tuple(venv.concessions.values()),
    )
