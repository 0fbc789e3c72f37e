"""The measured table as stored in table.json, and the stacks that it should hold."""

import json
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

PATH = Path(__file__).with_name("table.json")
FORMAT_VERSION = 1

FA4_RELEASES = ("4.0.0b11", "4.0.0b24", "4.0.0b26", "4.0.0b33", "4.0.0b43")
DSL_WITH_QUACK = (
    ("4.4.2", "0.4.1"),
    ("4.5.3", "0.5.0"),
    ("4.6.0.dev0", "0.5.3"),
    ("4.6.0", "0.5.0"),  # a quack left behind
    ("4.6.0", "0.6.1"),
    ("4.6.2", "0.6.4"),
    ("4.6.2", "0.6.5"),  # a quack that moved alone
    ("4.7.1", "0.6.5"),
    ("4.9.0", "0.6.5"),
)


class Stack(NamedTuple):
    fa4: str
    dsl: str
    quack: str

    @property
    def versions(self) -> dict[str, str]:
        return {"flash-attn-4": self.fa4, "nvidia-cutlass-dsl": self.dsl, "quack-kernels": self.quack}

    def __str__(self) -> str:
        return ", ".join(f"{name} {version}" for name, version in self.versions.items())


STACKS = tuple(Stack(fa4, dsl, quack) for dsl, quack in DSL_WITH_QUACK for fa4 in FA4_RELEASES)


class Cell(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    stack: Stack
    failed_at: Literal["import", "forward", "backward"] | None
    error: str | None
    measured_with: str


def load(path: Path = PATH) -> dict[Stack, Cell]:
    document = json.loads(path.read_bytes())
    if (found := document.get("version")) != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {found!r}; this release reads {FORMAT_VERSION}")
    return {cell.stack: cell for cell in map(Cell.model_validate, document["cells"])}


def render(cells: dict[Stack, Cell]) -> str:
    """One cell a line, so that a new measurement reads well as a diff."""
    lines = ",\n".join(json.dumps(cells[stack].model_dump()) for stack in STACKS if stack in cells)
    return f'{{"version": {FORMAT_VERSION}, "cells": [\n{lines}\n]}}\n'
