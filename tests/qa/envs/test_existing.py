"""The machine's own Python is audited, and never changed."""

import sys

import pytest
import tiny_wheels

from attn_qa import envs

CUTE = "flash_attn/cute/interface.py"


@pytest.fixture
def install(project):
    python = project.root / "image" / "bin" / "python"
    project.uv("venv", f"--python={sys.executable}", "image")
    project.configure(existing=True, executable="image/bin/python")
    project.wheel("flash-attn", "2.8.3", {"flash_attn/__init__.py": "", CUTE: "early = True"})
    project.wheel("flash-attn-4", "4.0.0b43", {CUTE: ""})

    def install(*names):
        for name in names:
            project.uv("pip", "install", "--reinstall", f"--python={python}", name)

    return install


def test_nothing_is_locked_or_written_and_its_versions_are_given(project, install):
    install("flash-attn")
    project.configure(generation="fa2")
    before = sorted(project.root.rglob("*"))
    venv = project.prepare()
    assert (venv.versions, venv.lock_hash) == (
        {"flash-attn": "2.8.3"},
        envs.lock_hash(project.matrix, "main"),
    )
    assert "no lock" in project.succeeds("lock") + project.succeeds("lock", "--check")
    assert sorted(project.root.rglob("*")) == before


def test_a_generation_that_is_missing_or_not_named_breaks_it(project, install):
    project.configure(generation="fa4")
    assert "no FA4 is installed" in project.broken()
    install("flash-attn", "flash-attn-4==4.0.0b43")
    assert "list fa2 in `alongside`" in project.broken()
    project.configure(alongside=["fa2"])
    assert project.prepare().versions.keys() == {"flash-attn", "flash-attn-4"}
    install("flash-attn")
    assert f"flash-attn has overwritten {CUTE} of flash-attn-4" in project.broken()


def test_a_project_that_was_installed_from_another_checkout_breaks_it(project, install):
    project.configure(project="editable")
    for folder in (project.folder / "baked", project.root):
        tiny_wheels.write_package(folder, "mine")
    install(f"--editable={project.folder / 'baked'}")
    assert f"holds no package from {project.root}" in project.broken()
    install("--editable=.")
    assert project.prepare().versions == {"mine": "1.0"}


def test_another_python_or_none_breaks_it(project, install):
    project.configure(python="3.9")
    assert "and the matrix says 3.9" in project.broken()
    project.set(ATTN_QA_IMAGE_PYTHON="missing")
    assert "Cannot run missing" in project.broken()


def test_a_field_that_only_a_lock_could_follow_is_refused(project):
    project.configure(existing=True, overrides=["triton==3.0"])
    assert "nothing is installed into an `existing` Python" in project.fails("check")
