"""Tests' recorded durations, by which shards are balanced. They come from the commit, so all jobs agree."""

from pydantic import TypeAdapter, ValidationError

from attn_qa import files
from attn_qa.errors import QaError
from attn_qa.matrix import Matrix, Suite
from attn_qa.results import read_result, results_folder

_PYTEST_SPLIT_FILE = ".test_durations"


def recorded(matrix: Matrix, suite: Suite) -> dict[str, float]:
    """From pytest-split's file, and then from the suite's results in results/, the newest last."""
    durations: dict[str, float] = {}
    if (file := matrix.root / _PYTEST_SPLIT_FILE).exists():
        try:
            text = files.read(file, "a file of durations").decode("utf-8-sig")
            durations |= TypeAdapter(dict[str, float]).validate_json(text)
        except (ValidationError, UnicodeDecodeError):
            raise QaError(f"{file}: expected a JSON object of test ids and their seconds") from None
    kept = matrix.root / "results"
    # A folder that this run writes to changes between one shard and the next.
    paths = [] if results_folder(matrix) == kept else sorted(kept.glob(f"{suite.name}.*.json"))
    for result in sorted(map(read_result, paths), key=lambda result: result.finished):
        durations |= result.durations
    return durations
