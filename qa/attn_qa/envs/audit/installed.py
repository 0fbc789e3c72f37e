"""What is really in a site-packages folder, read from its files without running its Python."""

import contextlib
import csv
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.utils import canonicalize_name

from attn_qa.envs.files import text_hash
from attn_qa.model.kernel import GENERATIONS

KERNEL_TOOLCHAIN = ("nvidia-cutlass-dsl", "quack-kernels", "nvidia-cudnn-frontend")


def is_kernel_package(name: str) -> bool:
    return name in GENERATIONS or name.startswith(KERNEL_TOOLCHAIN)


@dataclass
class Distribution:
    name: str
    version: str
    info: Path

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @cached_property
    def metadata(self) -> PathDistribution:
        return PathDistribution(self.info)

    @cached_property
    def record(self) -> str:
        path = self.info / "RECORD"
        return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""

    @cached_property
    def identity(self) -> str:
        """Differs between two builds of one version."""
        return f"{self.version} {text_hash(self.record)[:16]}"

    @cached_property
    def files(self) -> list[list[str]]:
        """RECORD's rows: path, hash, size. Bytecode is left out, since Python rewrites it."""
        return list(self._rows())

    @cached_property
    def paths(self) -> list[str]:
        return [row[0] for row in self._rows()]

    def _rows(self) -> Iterator[list[str]]:
        with contextlib.suppress(csv.Error):  # A garbled RECORD no longer has its identity.
            for row in csv.reader(self.record.splitlines()):
                if len(row) == 3 and not row[0].endswith(".pyc"):
                    yield row


def distributions(folder: Path) -> list[Distribution]:
    found = []
    for entry in sorted(os.listdir(folder)) if folder.is_dir() else ():
        if entry.endswith(".dist-info"):
            name, _, version = entry.removesuffix(".dist-info").rpartition("-")
            found.append(Distribution(canonicalize_name(name), version, folder / entry))
    return found


def by_name(folder: Path) -> dict[str, Distribution]:
    return {distribution.name: distribution for distribution in distributions(folder)}
