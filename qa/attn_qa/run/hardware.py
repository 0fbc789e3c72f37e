"""Find the GPUs without starting CUDA, and decide where a suite can run."""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from attn_qa.matrix import Architecture, Matrix, Suite


@dataclass(frozen=True)
class Device:
    index: str
    uuid: str
    name: str
    capability: str


@dataclass(frozen=True)
class Machine:
    visible: tuple[Device, ...] = ()
    driver: str | None = None
    note: str = ""  # Why GPUs are missing or hidden.
    mixed: bool = False  # Whether its GPUs, hidden ones included, are of several kinds.

    def __str__(self) -> str:
        gpus = ", ".join(f"{device.name} (capability {device.capability})" for device in self.visible)
        return (gpus or "no GPU") + (f" ({self.note})" if self.note else "")


@dataclass(frozen=True)
class Placement:
    """The architecture that a run counts for, and the GPUs that it gets."""

    architecture: Architecture
    machine: Machine = Machine()
    devices: tuple[Device, ...] = ()

    @property
    def capability(self) -> str | None:
        return self.devices[0].capability if self.devices else None

    @property
    def variables(self) -> dict[str, str]:
        # CUDA numbers unlike GPUs by speed and nvidia-smi by bus, so only UUIDs mean the same to both.
        if self.devices and self.machine.mixed:
            return {"CUDA_VISIBLE_DEVICES": ",".join(device.uuid for device in self.devices)}
        return {}


class _NoDriver(Exception):
    pass


def _nvidia_smi(*arguments: str) -> str:
    try:
        done = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=30)
    except FileNotFoundError:
        raise _NoDriver("no NVIDIA driver: nvidia-smi is not on PATH") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _NoDriver(f"nvidia-smi did not answer: {error}") from None
    if done.returncode:
        raise _NoDriver(f"no working NVIDIA driver: {' '.join((done.stdout + done.stderr).split())}")
    return done.stdout


def detect() -> Machine:
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    if selection == "":
        return Machine(note="CUDA_VISIBLE_DEVICES is empty")
    try:
        text = _nvidia_smi("--query-gpu=index,uuid,name,compute_cap,driver_version", "--format=csv,noheader")
        rows = re.findall(r"^(\d+), (\S+), (.+), (\d+\.\d+), (\S+)\s*$", text, re.MULTILINE)
        devices = [Device(*row[:4]) for row in rows]
        visible = devices if selection is None else _selected(devices, selection)
    except _NoDriver as error:
        return Machine(note=str(error))
    if not devices:
        return Machine(note=f"nvidia-smi lists none: {text.strip()!r}")
    note = f"CUDA_VISIBLE_DEVICES={selection}" if len(visible) < len(devices) else ""
    return Machine(tuple(visible), rows[0][4], note, mixed=len({device.name for device in devices}) > 1)


def detect_for(architectures: list[Architecture]) -> Machine:
    return detect() if any(each.needs_gpu for each in architectures) else Machine()


def _selected(devices: list[Device], selection: str) -> list[Device]:
    """As CUDA reads it: indexes or UUID prefixes, up to the first entry that names no GPU."""
    chosen: list[Device] = []
    for entry in map(str.strip, selection.split(",")):
        matches = [
            device
            for device in (_mig_instances(devices) if entry.startswith("MIG-") else devices)
            if entry == device.index or (entry.startswith(("GPU-", "MIG-")) and device.uuid.startswith(entry))
        ]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen


def _mig_instances(devices: list[Device]) -> list[Device]:
    listings = re.split(r"^GPU \d+:", _nvidia_smi("-L"), flags=re.MULTILINE)[1:]
    return [
        Device(device.index, uuid, device.name, device.capability)
        for device, listing in zip(devices, listings, strict=False)
        for uuid in re.findall(r"MIG-[\w-]+", listing)
    ]


def _fewest_gpus(suite: Suite) -> int:
    return 1 if suite.context_parallel else suite.gpus  # Ranks can share one.


def _breadth(architecture: Architecture) -> tuple[bool, int]:
    capabilities = (f"{major}.{minor}" for major in range(5, 20) for minor in range(10))
    return not architecture.needs_gpu, sum(map(architecture.accepts, capabilities))


def place(suite: Suite, architectures: list[Architecture], machine: Machine) -> Placement | None:
    """The narrowest of `architectures` that `machine` is. Of two as narrow, the first."""
    for architecture in sorted(architectures, key=_breadth) if len(architectures) > 1 else architectures:
        if not architecture.needs_gpu:
            return Placement(architecture)
        accepted = [device for device in machine.visible if architecture.accepts(device.capability)]
        for first in accepted:
            alike = tuple(device for device in accepted if device.capability == first.capability)
            if len(alike) >= _fewest_gpus(suite):
                return Placement(architecture, machine, alike)
    return None


def needs(suite: Suite, architectures: list[Architecture]) -> str:
    count = "a GPU" if _fewest_gpus(suite) == 1 else f"{suite.gpus} GPUs"
    kinds = [
        f"{each.gpus_in_words} ({each.name})"
        if each.gpus_in_words
        else f"capability {each.capability} ({each.name})"
        for each in architectures
    ]
    return f"{count}: {'; or '.join(kinds)}"


def cannot_share(suite: Suite, placement: Placement, extra_args: Sequence[str]) -> str | None:
    """Why the suite's processes could not all reach a GPU. MPS lets them share one in any mode."""
    steps = [step for name in suite.environment for step in suite.steps_in(name)]
    workers = max(_workers([*(step.command or ()), *step.args, *extra_args]) for step in steps)
    processes = max(workers, suite.gpus if suite.context_parallel else 1)
    mps = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps", "control")
    if not 0 < len(placement.devices) < processes or mps.exists():
        return None
    try:
        modes = _nvidia_smi("--query-gpu=uuid,compute_mode", "--format=csv,noheader")
    except _NoDriver:
        return None
    if not any(f"{device.uuid}, Exclusive_Process" in modes for device in placement.devices):
        return None
    return (
        f"{processes} processes would share the GPUs, and in EXCLUSIVE_PROCESS mode each admits one. "
        "Have their owner set the DEFAULT compute mode or start MPS, or start fewer processes"
    )


def _workers(words: Sequence[str]) -> int:
    """Those of pytest-xdist. The last option wins."""
    counts = re.findall(r"(?:^| )(?:-n[ =]?|--numprocesses[ =])(\d+|auto|logical)(?= |$)", " ".join(words))
    return 1 if not counts else int(counts[-1]) if counts[-1].isdigit() else os.cpu_count() or 1


def architectures_of(matrix: Matrix, suite: Suite) -> list[Architecture]:
    return [matrix.architectures[name] for name in suite.architectures]


def runnable(matrix: Matrix, machine: Machine) -> list[str]:
    return [
        name
        for name, suite in matrix.suites.items()
        if place(suite, architectures_of(matrix, suite), machine)
    ]
