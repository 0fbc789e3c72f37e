"""What the doctor found. `Report` is also the format of `--json`."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict, computed_field

# Each generation's distribution, under its names from the newest to the oldest.
GENERATIONS = {"fa2": ("flash-attn",), "fa3": ("flash-attn-3", "flashattn-hopper"), "fa4": ("flash-attn-4",)}
REQUIRABLE = (*GENERATIONS, "torch", "gpu")


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Gpu(Record):
    name: str
    capability: tuple[int, int]


class Component(Record):
    state: Literal["absent", "usable", "broken"]
    version: str | None = None
    cause: str | None = None
    # Whether a kernel ran and was right. Without a GPU that suits it, "usable" means that it imports.
    launched: bool = False


class Finding(Record):
    kind: str
    severity: Literal["error", "warning"] = "error"
    message: str
    files: list[str] = []
    repair: list[str] = []  # shell commands, in order


class Report(Record):
    version: Literal[1] = 1
    python: str
    python_version: str
    driver: str | None
    gpus: list[Gpu]
    cuda: str | None
    torch: Component
    generations: dict[str, Component]
    packages: dict[str, str]
    findings: list[Finding]
    required: list[str]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def unmet(self) -> dict[str, str]:
        """What `--require` asked for in vain, and why."""
        parts = {"torch": self.torch, "gpu": Component(state="usable" if self.gpus else "absent")}
        parts |= self.generations
        return {
            name: ": ".join(filter(None, (parts[name].state, parts[name].cause)))
            for name in self.required
            if parts[name].state != "usable"
        }

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        if self.required:
            return not self.unmet
        return all(finding.severity != "error" for finding in self.findings)
