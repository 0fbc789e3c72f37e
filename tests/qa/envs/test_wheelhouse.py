import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from tiny_project import evaluate

PYPROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
[project]
name = "mine"
version = "0.1"
"""


def test_a_wheelhouse_builds_the_environment_and_the_project_with_no_index(project, index, backends):
    project.wheel("alpha", requires=["beta"])
    project.wheel("beta")
    project.write("pyproject.toml", PYPROJECT)
    project.write("mine/__init__.py", "VALUE = 1")
    project.configure(project="editable")
    project.lock("alpha")
    project.succeeds("wheelhouse")
    project.wheels.rename(project.folder / "gone")
    project.set(ATTN_QA_WHEELHOUSE=project.root / "wheelhouse", UV_CACHE_DIR=project.folder / "empty")
    assert evaluate(project.prepare(), "[load('mine').VALUE, load('beta').__version__]") == [1, "1.0"]


@pytest.mark.parametrize(("python", "extra"), [("3.11", ["legacy-1.0-py3"]), ("3.13", [])])
def test_wheels_and_markers_follow_the_other_machines_python(project, index, python, extra):
    for minor in (11, 12, 13):
        project.wheel("alpha", requires=["legacy; python_version < '3.12'"], tag=f"cp3{minor}-none-any")
    project.wheel("legacy")
    project.lock("alpha")
    project.succeeds("wheelhouse", "out", "--python", python)
    found = sorted(wheel.name.removesuffix("-none-any.whl") for wheel in (project.root / "out").iterdir())
    assert found == [f"alpha-1.0-cp{python.replace('.', '')}", *extra]


def test_a_wheel_that_was_cut_short_is_fetched_again(project, index):
    wheel = project.wheel("alpha")
    project.lock("alpha")
    project.write(f"wheelhouse/{wheel.name}", "cut short")
    project.succeeds("wheelhouse")
    assert (project.root / "wheelhouse" / wheel.name).read_bytes() == wheel.read_bytes()


def test_a_wheel_that_the_wheelhouse_lacks_is_named(project):
    wheel = project.wheel("alpha")
    project.lock("alpha")
    wheel.unlink()
    assert "alpha" in project.broken()


def test_the_tools_install_with_pip_alone(project, index):
    needs = [Requirement(text).name for text in metadata.requires("attn-qa")]
    for name in needs:
        project.wheel(name, "9999")
    project.lock()
    project.succeeds("wheelhouse", "out", "--tools")
    pip = [sys.executable, "-m", "pip", "--isolated", "install", "-q", "--no-index", "--no-compile"]
    subprocess.run([*pip, "-f", "out", "--target", "tools", "attn-qa"], check=True)
    assert {"attn_qa", "nox", "uv"} <= {path.name for path in (project.root / "tools").iterdir()}
    assert (project.root / "tools/bin/attn-qa").exists()
    assert (project.root / "tools/attn_qa/envs/wheelhouse/gathering.py").exists()
