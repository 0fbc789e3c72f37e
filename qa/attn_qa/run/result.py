"""The record that each run of a suite leaves, and where it is kept."""

import json
import os
from pathlib import Path
from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, NonNegativeInt, ValidationError

from attn_qa.errors import QaError
from attn_qa.matrix import Direction, Generation, Kernel, Matrix

FORMAT_VERSION = 1

Status = Literal["passed", "failed", "broken", "not run"]
# No matrix can permit the last two: arguments after `--`, and packages other than the lock's.
ConcessionKind = Literal[
    "cut_down_wheel", "image_torch", "shared_gpu", "dirty_tree", "extra_args", "unlocked"
]


class UnreadableResult(QaError):
    pass


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Concession(_Record):
    """A way in which the run fell short of what the matrix describes."""

    kind: ConcessionKind
    detail: str


class Gpu(_Record):
    name: str
    capability: str  # Such as "9.0".


class EnvironmentReport(_Record):
    name: str
    lock_hash: str
    python: str  # Its version.
    versions: dict[str, str]
    manifests: tuple[dict[str, Any], ...] = ()


class Counts(_Record):
    collected: NonNegativeInt = 0
    passed: NonNegativeInt = 0
    failed: NonNegativeInt = 0  # Errors in set-up, teardown and collection too.
    skipped: NonNegativeInt = 0
    xfailed: NonNegativeInt = 0
    deselected: NonNegativeInt = 0


class Failure(_Record):
    test: str
    message: str
    file: str | None = None  # From the matrix's folder.
    line: int | None = None  # From 1.


class KernelCalls(_Record):
    """The completed calls of one kernel in one direction, in one rank or outside any."""

    kernel: Kernel
    direction: Direction
    calls: NonNegativeInt
    rank: int | None = None
    world_size: int | None = None


class Result(_Record):
    version: Literal[1] = 1
    suite: str
    architecture: str
    generation: Generation
    status: Status
    reasons: tuple[str, ...] = ()  # Why it did not pass.
    commit: str | None
    matrix_hash: str
    started: AwareDatetime
    finished: AwareDatetime
    command: str
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    environments: tuple[EnvironmentReport, ...] = ()
    counts: Counts = Counts.model_construct()
    skip_reasons: dict[str, int] = {}
    failures: tuple[Failure, ...] = ()
    launches_nothing: bool = False
    kernel_calls: tuple[KernelCalls, ...] = ()
    calls_by_test: dict[str, dict[str, int]] = {}  # {test: {"fa4 forward": calls}}
    concessions: tuple[Concession, ...] = ()
    timings: dict[str, float] = {}  # Seconds.

    def calls(self, kernel: str, direction: str) -> int:
        """Over all ranks."""
        return sum(c.calls for c in self.kernel_calls if (c.kernel, c.direction) == (kernel, direction))


def results_folder(matrix: Matrix) -> Path:
    """Not under ATTN_QA_HOME: that outlives a CI job, and would hand the next one old results."""
    return Path(os.environ.get("ATTN_QA_RESULTS") or matrix.root / ".nox" / "results").expanduser().absolute()


def result_path(folder: Path, suite: str, architecture: str) -> Path:
    """The JUnit file and the log lie beside it, ending in .xml and .log."""
    return folder / f"{suite}.{architecture}.json"


def discard_result(folder: Path, suite: str, architecture: str) -> None:
    for suffix in (".json", ".xml", ".log"):
        result_path(folder, suite, architecture).with_suffix(suffix).unlink(missing_ok=True)


def write_result(result: Result, folder: Path) -> Path:
    path = result_path(folder, result.suite, result.architecture)
    folder.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        partial.write_text(result.model_dump_json(indent=1) + "\n", encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return path


def read_result(path: Path) -> Result:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UnreadableResult(f"{path}: not a result: {error}") from None
    version = data.get("version") if isinstance(data, dict) else None
    if type(version) is not int or version != FORMAT_VERSION:
        raise UnreadableResult(f"{path}: result version {version!r}; this attn-qa reads {FORMAT_VERSION}")
    try:
        return Result.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise UnreadableResult(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
