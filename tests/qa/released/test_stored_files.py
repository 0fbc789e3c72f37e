"""Files that attn-qa wrote at commit a5953bf must keep opening, whole. They are never regenerated."""

import json
from pathlib import Path

import pytest
from released_files import holds

from attn_qa import matrix
from attn_qa.compare import workload
from attn_qa.compare.records import Comparison
from attn_qa.results import read_result
from attn_qa.watch.report import Report

STORED = Path(__file__).parent / "a5953bf"
READERS = {
    "result": read_result,
    "recording": workload.read,
    "comparison": lambda path: Comparison.model_validate_json(path.read_bytes()),
    "report": lambda path: Report.model_validate_json(path.read_bytes()),
}


def test_the_matrix_keeps_its_hash():
    assert matrix.load(STORED / "matrix.yaml").hash == read_result(STORED / "result.json").matrix_hash


@pytest.mark.parametrize("name", READERS)
def test_a_file_opens_whole(name):
    path = STORED / f"{name}.json"
    assert holds(READERS[name](path).model_dump(mode="json"), json.loads(path.read_text()))
