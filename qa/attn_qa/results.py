"""Where results are kept, and how they are written and read."""

import json
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from attn_qa.errors import QaError
from attn_qa.model.job import JobKey
from attn_qa.model.matrix import Matrix
from attn_qa.model.result import FORMAT_VERSION, Result


class UnreadableResult(QaError):
    pass


@dataclass(frozen=True)
class ResultFolder:
    results: dict[JobKey, list[Result]]  # The newest last.
    unreadable: list[str]


def results_folder(matrix: Matrix) -> Path:
    """Not under ATTN_QA_HOME: that outlives a CI job, and would hand the next one old results."""
    return Path(os.environ.get("ATTN_QA_RESULTS") or matrix.root / ".nox" / "results").expanduser().absolute()


def result_path(folder: Path, key: JobKey) -> Path:
    """The JUnit file and the log lie beside it, ending in .xml and .log."""
    return folder / f"{'.'.join(key.parts)}.json"


def discard_result(folder: Path, key: JobKey) -> None:
    for suffix in (".json", ".xml", ".log"):
        result_path(folder, key).with_suffix(suffix).unlink(missing_ok=True)


def write_result(result: Result, folder: Path) -> Path:
    path = result_path(folder, result.key)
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


def read_folder(folder: Path) -> ResultFolder:
    results, unreadable = defaultdict(list), []
    for path in sorted(folder.rglob("*.json")):
        try:
            result = read_result(path)
        except UnreadableResult as error:
            unreadable.append(str(error))
        else:
            results[result.key].append(result)
    for runs in results.values():
        # Of two that ended together, the one that did not pass counts.
        runs.sort(key=lambda result: (result.finished, result.status != "passed"))
    return ResultFolder(dict(results), unreadable)
