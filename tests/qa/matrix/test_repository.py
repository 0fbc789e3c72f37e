"""This repository's own matrix and noxfile."""

import json
import re
import tomllib
from pathlib import Path

import nox.project
import pytest

from attn_qa.matrix import load
from attn_qa.model.globs import matches

ROOT = Path(__file__).parents[3]
SCHEMA = json.loads((ROOT / "qa/matrix.schema.json").read_text())


def test_the_noxfile_asks_for_attn_qas_dependencies():
    declared = tomllib.loads((ROOT / "qa/pyproject.toml").read_text())["project"]["dependencies"]
    assert nox.project.load_toml(ROOT / "noxfile.py")["dependencies"] == declared


def test_fa4_meets_context_parallelism_in_one_suite_only():
    matrix = load(ROOT / "matrix.yaml")
    suites = [s for s in matrix.suites.values() if matrix.generation(s) == "fa4" and s.context_parallel]
    assert [suite.name for suite in suites] == ["l3_fa4_cp"]


@pytest.mark.parametrize("record", ["Matrix", *SCHEMA["$defs"]])
def test_every_field_has_a_row_under_its_records_heading_in_the_manual(record):
    heading = {"Matrix": "Top level", "External": "External package"}.get(record, record)
    sections = re.findall(
        r"^#+ (.*)\n((?:(?!#).*\n)*)", (ROOT / "docs/reference/matrix.md").read_text(), re.MULTILINE
    )
    (text,) = (text for title, text in sections if squashed(title) == squashed(heading))
    first_cells = " ".join(re.findall(r"^\| ([^|]*)", text, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == set(SCHEMA["$defs"].get(record, SCHEMA)["properties"])


def squashed(title):
    return title.replace(" ", "").lower()


@pytest.mark.parametrize(
    ("path", "run", "spared"),
    [
        ("attn/backends/flash/fa4.py", "l3_fa4 l3_fa4_sm90 l3_fa4_compile", "l3_fa3"),
        ("attn/backends/flash/fa3.py", "l3_fa3 l1_fa3_cp", "l3_fa4_sm90"),
        ("attn/backends/flash/binding.py", "l0_fa2 l3_fa3 l3_fa4_sm90", "l0_flex"),
        ("attn/parallel/ring.py", "l1_cpu_cp l1_fa2_cp l1_fa3_cp l3_fa3_cp l3_fa4_cp", "l0_fa2"),
        ("envs/cpu.txt", "l0_transformers", "l0_fa2"),
    ],
)
def test_a_source_file_is_in_the_paths_of_the_suites_that_run_it(path, run, spared):
    assert (ROOT / path).exists()
    matched = {
        name for name, suite in load(ROOT / "matrix.yaml").suites.items() if matches(suite.paths, path)
    }
    assert set(run.split()) <= matched
    assert spared not in matched
