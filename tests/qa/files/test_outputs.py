"""No command replaces or deletes a file that is the user's."""

import json
import os
import time
from pathlib import Path

import pytest
from ci_project import attn_qa, write_files
from init_project import FA4_TEST
from tiny_wheels import build_wheel

from attn_qa import files
from attn_qa.files import folders
from attn_qa.model.job import JobKey
from attn_qa.run import slots

CALL = {"device": "cpu", "dtype": "float32", "layout": "dense", "heads": 1, "kv_heads": 1, "dim": 8}
CALL |= {"value_dim": 8, "batch": 1, "queries": [8], "keys": [8], "kernel": "flash", "forward": 1}


def test_schema_given_the_matrix_says_how_to_validate_it(ci):
    before = Path("matrix.yaml").read_bytes()
    ci.run("schema", "matrix.yaml").failed("attn-qa check --matrix matrix.yaml")
    assert Path("matrix.yaml").read_bytes() == before


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("schema package.json", "package.json"),
        ("table --output train.py", "train.py"),
        ("hardware --output requirements.txt", "requirements.txt"),
        ("gate results --summary Makefile", "Makefile"),
        ("lock plain", "envs/plain.txt"),
        *(("compare calls.json -e plain --output my", f"my.{suffix}") for suffix in ("md", "svg", "json")),
    ],
)
def test_an_output_leaves_a_file_of_another_kind(ci, command, name):
    write_files(ci.root, {name: "mine\n", "calls.json": json.dumps({"version": 1, "calls": [CALL]})})
    ci.run(*command.split()).failed(name, "would be lost")
    assert Path(name).read_text() == "mine\n"


def test_an_output_follows_its_own_earlier_one(ci):
    Path("schema").write_text(ci.run("schema").succeeded() + "\n")
    ci.run("schema", "schema").succeeded("wrote schema")
    for _ in range(2):
        ci.gate("--summary", "summary")
    assert Path("summary").read_text().count("## Gate failed") == 2


@pytest.mark.parametrize(
    ("name", "options"), [(".github/workflows/attn-qa.yml", []), ("setup.py", ["--matrix", "setup.py"])]
)
def test_init_by_force_writes_nothing_if_a_file_of_another_kind_is_in_the_way(
    tmp_path, capsys, monkeypatch, name, options
):
    write_files(tmp_path, FA4_TEST | {name: "# mine\n"})
    monkeypatch.chdir(tmp_path)
    attn_qa(capsys, "init", "--force", "--no-lock", "--package", "torch==2.11.0", *options).failed("be lost")
    assert (Path(name).read_text(), Path("envs").exists()) == ("# mine\n", False)


def test_a_run_discards_only_its_own_earlier_files(ci):
    path = ci.result("l0", "cpu")
    path.with_suffix(".log").write_text("a log with no header")
    slots.discard(ci.results, JobKey("l0", "cpu"))
    assert not os.listdir(ci.results)
    write_files(ci.results, dict.fromkeys(["l0.cpu.json", "l0.cpu.log"], "mine"))
    with pytest.raises(files.FileError, match="is not a result"):
        slots.discard(ci.results, JobKey("l0", "cpu"))
    assert [each.read_text() for each in ci.results.iterdir()] == ["mine", "mine"]


def test_adopting_a_wheel_keeps_the_users_own_of_that_name(project):
    project.configure(generation="fa2", external=[{"name": "flash-attn", "version": "2.8.3"}])
    own = project.wheel("flash-attn", "2.8.3", {"own.py": ""})
    before, other = own.read_bytes(), build_wheel(project.root, "flash-attn", "2.8.3")
    project.succeeds("wheelhouse", "--adopt", other, "--origin=ours", "--complete", "--torch=2.11.0")
    assert {path.read_bytes() for path in project.wheels.rglob("*.whl")} == {before, other.read_bytes()}


def test_clean_keeps_all_that_it_cannot_tell_it_made(project):
    home = project.root / ".nox"
    theirs = [
        *("wheels/cu130/torch.whl", "wheels/mine-1-0123456789abcdef/a/mine.whl", "scratch-notes/a.txt"),
        *("scratch-notebook/a.txt", "fa4-kernels/2024_01_15/a.o", "canary/results/mine/runs/1/a.json"),
        *("canary/results/mine/notes.txt", "venvs/old/pyvenv.cfg", "venvs/old.preparing"),
    ]
    write_files(home, dict.fromkeys(theirs, "mine"))
    before = sorted(home.rglob("*"))
    for path in before:
        os.utime(path, (time.time() - 400 * 24 * 3600,) * 2)
    assert "kept wheels/cu130: nothing shows that attn-qa made it" in project.succeeds("clean", "--days", "0")
    assert sorted(home.rglob("*")) == before


def test_a_build_keeps_the_users_venv_and_log_of_that_name(project):
    home = project.root / ".nox"
    write_files(home, {"venvs/main/pyvenv.cfg": "mine", "logs/main.log": "mine"})
    project.lock()
    assert "is not a venv that attn-qa made" in project.broken()
    assert os.listdir(home / "venvs/main") == ["pyvenv.cfg"]
    assert (home / "logs/main.log").read_text().startswith("mine")


def test_a_home_from_before_there_were_marks_is_rebuilt_and_cleaned(project):
    home = project.root / ".nox"
    project.lock()
    (project.prepare().path / folders.MARK).unlink()
    project.configure(exclude=["other"])
    project.lock()
    (project.prepare().path / folders.MARK).unlink()
    result = (Path(__file__).parents[1] / "released/v0_1/result.json").read_text()
    write_files(home, {"canary/results/suite/main/1/a.json": result, "logs/main.log": "Using CPython 3.11"})
    Path("matrix.yaml").write_text(Path("matrix.yaml").read_text().replace("main", "renamed"))
    project.succeeds("clean", "--days", "0")
    assert [path for path in home.rglob("*") if path.is_file() and "uv-cache" not in path.parts] == []


def test_the_canary_keeps_a_folder_that_is_not_its_own(project):
    write_files(project.root / ".nox", {"canary/results/suite/main/notes.txt": "mine"})
    project.lock()
    assert "would be lost" in project.fails("canary", "suite")
    assert Path(".nox/canary/results/suite/main/notes.txt").read_text() == "mine"
