import os
import shutil
import time

import pytest
from tiny_wheels import build_wheel

from attn_qa import envs
from attn_qa.envs.build import usage
from attn_qa.files import folders


@pytest.fixture
def home(project):
    project.set(ATTN_QA_HOME=project.folder / "home")
    project.lock()
    project.prepare()
    return project.folder / "home"


def rename(project, name):
    matrix = project.root / "matrix.yaml"
    matrix.write_text(matrix.read_text().replace("main", name))


def make_idle(*paths):
    for path in paths:
        os.utime(path, (time.time() - 31 * 24 * 3600,) * 2)


def test_a_renamed_environment_goes_with_all_its_files_and_nothing_else_does(project, home):
    others = [home / "python/bin", home / "venvs/notes", home / "scratch-new"]
    leftovers = [home / "scratch-old", home / "fa4-kernels/4.0_4.4_0.4"]
    for folder in (*others, *leftovers):
        folder.mkdir(parents=True)
    folders.mark(leftovers[0])
    make_idle(*others[:2], leftovers[0])
    assert "kept venvs/main" in project.succeeds("clean")
    assert not any(folder.exists() for folder in leftovers)
    assert project.prepare().reused
    rename(project, "renamed")
    assert "would remove venvs/main" in project.succeeds("clean", "--dry-run")
    assert (home / "venvs/main/attn-qa.json").exists()
    project.succeeds("clean")
    assert not list(home.rglob("main*"))
    assert all(folder.exists() for folder in others)


def test_a_variant_that_is_dropped_goes(project, home):
    for version in ("1", "2"):
        project.wheel("torch", version)
    project.configure(vary={"torch": ["1", "2"]})
    project.lock("torch")
    kept, dropped = (project.prepare(variant=f"torch-{version}").path for version in ("1", "2"))
    project.configure(vary={"torch": ["1"]})
    project.succeeds("clean")
    assert [path.exists() for path in (kept, dropped, home / "venvs/main")] == [True, False, False]


def test_another_repositorys_venv_stays_while_its_matrix_may_need_it(project, home):
    other = shutil.copytree(project.root, project.folder / "other")
    project.root, ours = other, project.root
    project.prepare()
    project.root = ours
    rename(project, "renamed")
    assert f"{other}/matrix.yaml uses it" in project.succeeds("clean")
    (other / "matrix.yaml").write_text("version: 2")
    assert "cannot be read" in project.succeeds("clean")
    shutil.rmtree(other)
    assert "removed venvs/main" in project.succeeds("clean")


def test_a_venv_in_use_stays(project, home):
    with envs.prepare(project.matrix, "main") as venv:
        rename(project, "renamed")
        assert "a run is using it" in project.succeeds("clean")
        assert venv.python.exists()


def test_a_venv_whose_users_are_unknown_goes_only_when_it_has_long_been_idle(project, home):
    usage.beside(home / "venvs/main", "users").unlink()
    rename(project, "renamed")
    assert "another repository may use it" in project.succeeds("clean")
    make_idle(home / "venvs/main")
    assert "removed venvs/main" in project.succeeds("clean")


def test_a_wheel_stays_while_it_is_held_or_asked_for(project, home):
    wheel = build_wheel(project.root, "flash-attn", "2.8.3")
    external = [{"name": "flash-attn", "version": "2.8.3", "wheel": wheel.name}]
    project.configure(generation="fa2", external=external)
    project.lock()
    project.prepare()
    assert "a venv holds it" in project.succeeds("clean", "--days", "0")
    rename(project, "renamed")
    assert "kept wheels/flash-attn-2.8.3" in project.succeeds("clean")
    assert "would remove wheels/" in project.succeeds("clean", "--days", "0", "--dry-run")
    project.configure(generation="none", external=[])
    project.succeeds("clean")
    assert not list((home / "wheels").iterdir())
