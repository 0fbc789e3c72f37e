"""Where results are kept, and how they are written and read."""

import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from attn_qa import files, masking
from attn_qa.errors import QaError
from attn_qa.model.job import JobKey
from attn_qa.model.matrix import Matrix
from attn_qa.model.result import FORMAT_VERSION, Result

FOLDER_LIMIT = 200 * files.MB
_KEPT_WHEN_LARGE = 100
_SAMPLED = 1000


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


def write_result(result: Result, path: Path) -> None:
    for each in _ever_shorter(masking.mask_record(result)):
        if len(content := each.model_dump_json(indent=1).encode() + b"\n") <= files.LIMIT:
            break
    files.write(path, content, files.RESULT)


def _ever_shorter(result: Result) -> Iterator[Result]:
    """A result must stay within the limit that it is read by. What goes here, no verdict rests on."""
    yield result
    kept = slice(_KEPT_WHEN_LARGE)
    result = result.model_copy(update={"failures": result.failures[kept], "reasons": result.reasons[kept]})
    yield result
    result = result.model_copy(update={"calls_by_test": {}, "not_calling": result.not_calling[kept]})
    yield result
    yield result.model_copy(update={"durations": {}})


def read_result(path: Path) -> Result:
    try:
        data = json.loads(files.read(path, files.RESULT))
    except files.FileError as error:
        raise UnreadableResult(str(error)) from None
    except (OSError, ValueError, RecursionError) as error:
        raise UnreadableResult(f"{path}: not a result: {error}") from None
    version = data.get("version") if isinstance(data, dict) else None
    if type(version) is not int or version != FORMAT_VERSION:
        raise UnreadableResult(f"{path}: result version {version!r}; this attn-qa reads {FORMAT_VERSION}")
    try:
        Result.model_validate(_beginnings(data))  # pydantic lists every fault, and millions fill the memory.
        return Result.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise UnreadableResult(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _beginnings(data: Any, depth: int = 4) -> Any:
    if depth and isinstance(data, dict):
        return {key: _beginnings(item, depth - 1) for key, item in itertools.islice(data.items(), _SAMPLED)}
    if depth and isinstance(data, list):
        return [_beginnings(item, depth - 1) for item in data[:_SAMPLED]]
    return data


def read_folder(folder: Path) -> ResultFolder:
    results, unreadable = defaultdict(list), []
    size = 0
    for path in sorted(folder.rglob("*.json")):
        try:
            if files.is_stream(path):  # It might never end.
                raise UnreadableResult(f"{path}: not a result: it is no regular file")
            result = read_result(path)
        except UnreadableResult as error:
            unreadable.append(str(error))
        else:
            results[result.key].append(result)
            if (size := size + path.stat().st_size) > FOLDER_LIMIT:
                raise QaError(f"{folder}: its results pass the limit of {FOLDER_LIMIT // files.MB} MB in all")
    for runs in results.values():
        # Of two that ended together, the one that did not pass counts.
        runs.sort(key=lambda result: (result.finished, result.status != "passed"))
    return ResultFolder(dict(results), unreadable)
