"""What version 0.1 (commit ce616b1) stored and offered must keep working. v0_1/ is never regenerated."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import public_interface as interface
import pytest
from ci_project import attn_qa
from released_files import holds

from attn_qa import envs, matrix
from attn_qa.envs.wheelhouse.manifest import read_manifest
from attn_qa.results import read_result

ROOT = Path(__file__).parents[3]
RELEASED = Path(__file__).parent / "v0_1"
INTERFACE, RESULT, PLAN = (
    json.loads((RELEASED / f"{name}.json").read_text()) for name in ("interface", "result", "plan")
)


def test_a_matrix_and_a_lock_keep_their_hashes():
    loaded = matrix.load(RELEASED / "matrix.yaml")
    assert loaded.hash == RESULT["matrix_hash"]
    assert envs.current_lock(loaded, "fa3").hash == RESULT["environments"][0]["lock_hash"]


def test_a_result_opens_whole():
    assert holds(read_result(RELEASED / "result.json").model_dump(mode="json"), RESULT)


def test_a_manifest_opens_whole():
    stored = json.loads((RELEASED / "wheel.whl.manifest.json").read_text())
    assert holds(read_manifest(RELEASED / "wheel.whl").model_dump(mode="json"), stored)


def test_the_plan_keeps_its_jobs(capsys):
    assert holds(
        json.loads(attn_qa(capsys, "plan", "--json", "--matrix", RELEASED / "matrix.yaml").text), PLAN
    )


def test_a_pass_stays_on_the_hardware_page(capsys, tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    (tmp_path / "results").mkdir()
    shutil.copy(RELEASED / "result.json", tmp_path / "results")
    attn_qa(capsys, "hardware", "--matrix", tmp_path / "matrix.yaml").succeeded()
    assert "77 passed" in (tmp_path / "docs" / "hardware.md").read_text()


@pytest.mark.parametrize(("name", "released"), INTERFACE["parameters"].items(), ids=INTERFACE["parameters"])
def test_a_signature_only_grows(name, released):
    now = interface.parameters(name)
    positional = [each[0] for each in released if each[1] != "KEYWORD_ONLY"]
    assert [each[0] for each in now[: len(positional)]] == positional
    assert {(each[0], each[1]) for each in released} <= {(each[0], each[1]) for each in now}
    assert {each[0] for each in now if each[2]} <= {each[0] for each in released if each[2]}
    assert set(INTERFACE["members"].get(name, ())) <= set(interface.members(name))


@pytest.mark.parametrize(("command", "released"), INTERFACE["flags"].items(), ids=INTERFACE["flags"])
def test_a_command_keeps_its_flags(command, released):
    assert set(released) <= set(interface.flags(command))


def test_this_repository_keeps_its_nox_targets():
    listed = subprocess.check_output(
        [sys.executable, "-m", "nox", "--list", "--json", "-k", "not nothing"], cwd=ROOT
    )
    own = {"here", "table", "lint", "tests", "bench", "compatibility"}
    released = own | set(matrix.load(RELEASED / "matrix.yaml").suites)
    assert released <= {target["session"] for target in json.loads(listed)}
