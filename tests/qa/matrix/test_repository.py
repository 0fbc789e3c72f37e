"""This repository's own matrix and noxfile."""

import re
import tomllib
from pathlib import Path

import nox.project
import pytest

from attn_qa.matrix import Architecture, Ci, Environment, External, Level, Matrix, Step, Suite, load

ROOT = Path(__file__).parents[3]


def test_the_noxfile_asks_for_attn_qas_dependencies():
    declared = tomllib.loads((ROOT / "qa/pyproject.toml").read_text())["project"]["dependencies"]
    assert nox.project.load_toml(ROOT / "noxfile.py")["dependencies"] == declared


def test_fa4_meets_context_parallelism_in_one_suite_only():
    matrix = load(ROOT / "matrix.yaml")
    suites = [s for s in matrix.suites.values() if matrix.generation(s) == "fa4" and s.context_parallel]
    assert [suite.name for suite in suites] == ["l3_fa4_cp"]


@pytest.mark.parametrize("record", [Matrix, Architecture, Environment, External, Level, Suite, Step, Ci])
def test_every_field_is_in_the_manual(record):
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/matrix.md").read_text()))
    assert {name for name, field in record.model_fields.items() if not field.exclude} <= documented
