"""Read a report of `attn-qa run`, and tell where its paths lie in this checkout."""

import codecs
import os
from dataclasses import dataclass
from pathlib import Path
from typing import get_args
from urllib.parse import unquote, urlsplit

from pydantic import ValidationError

from attn_qa import files, repository
from attn_qa.adopt.notes import listed
from attn_qa.errors import QaError
from attn_qa.matrix import Generation
from attn_qa.model.kernel import GENERATIONS
from attn_qa.model.observed import KernelUse, Observed, Package, Python
from attn_qa.watch.report import Report


@dataclass(frozen=True)
class Run:
    """A passing run in one Python."""

    file: Path
    report: Report
    seen: Observed
    python: Python
    root: Path  # The matrix's folder in this checkout.

    @property
    def root_then(self) -> Path:
        """The same folder on the machine that ran it."""
        return Path(self.seen.repository, self.root.relative_to(repository.root_of(self.root)))

    @property
    def folder(self) -> Path:
        """Where it was started, on that machine."""
        return Path(self.seen.repository, self.seen.folder)

    @property
    def packages(self) -> dict[str, Package]:
        return {package.name: package for package in self.python.packages}

    @property
    def project(self) -> Package | None:
        """The repository's own package, if it was installed from the checkout."""
        return next((each for each in self.python.packages if self.place_of(each) == "."), None)

    @property
    def generation_calls(self) -> list[KernelUse]:
        """Not those of a copy, such as vLLM's or one that was never installed."""
        calls = [each for each in self.seen.kernels if each.kernel in GENERATIONS.values()]
        return [each for each in calls if each.hub or (each.installed and each.package in GENERATIONS)]

    @property
    def generation(self) -> Generation:
        """The newest that ran."""
        ran = {each.kernel for each in self.generation_calls}
        return next((each for each in get_args(Generation)[::-1] if each in ran), "none")

    def inside(self, path: str | Path) -> str | None:
        """A path of that run, from the matrix's folder. None if it lies elsewhere."""
        absolute = Path(os.path.normpath(self.folder / path))
        return str(absolute.relative_to(self.root_then)) if absolute.is_relative_to(self.root_then) else None

    def place_of(self, package: Package) -> str | None:
        """Its wheel or folder, if that is in the checkout."""
        url = urlsplit(package.url or "")
        return self.inside(unquote(url.path)) if url.scheme == "file" else None


def read_run(file: Path, root: Path) -> Run:
    try:
        report = Report.model_validate_json(files.read(file, files.REPORT).removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        cause = " ".join([*map(str, error.errors()[0]["loc"]), error.errors()[0]["msg"]])
        raise QaError(f"{file} is no report of `attn-qa run --json`: {cause}") from None
    if not (seen := report.observed):
        raise QaError(f"{file} does not say what ran where. Run the command again under this attn-qa")
    if not report.passed or seen.counts.failed:
        cause = next(iter(report.problems), f"failed tests: {seen.counts.failed}" * bool(seen.counts.failed))
        cause = cause or f"exit status {report.exit_status}"
        raise QaError(f"{file} is of a run that failed ({cause}); expected one whose counts can be floors")
    if not seen.counts.passed:
        raise QaError(f"{file} is of a run in which no test passed")
    if len(seen.pythons) != 1:
        found = listed(each.executable for each in seen.pythons) or "no Python that could be watched"
        raise QaError(f"{file} is of a run in {found}; expected one Python. Put `attn-qa run` before each")
    if len(seen.capabilities) > 1:
        raise QaError(f"{file} is of a run on unlike GPUs; choose one kind with CUDA_VISIBLE_DEVICES")
    return Run(file, report, seen, seen.pythons[0], root.resolve())
