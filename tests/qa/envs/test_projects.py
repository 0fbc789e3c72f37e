"""Other people's repositories: their package, their uv.lock and their git pins."""

import shutil

import pytest
from tiny_project import commit_all, evaluate

from attn_qa import envs

PYPROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "{name}"
version = "0.1"
requires-python = ">=3.11"
dependencies = {dependencies}
"""
SETUP = """
import setuptools, torch
extension = setuptools.Extension("mine._C", ["mine/kernel.cpp"], include_dirs=torch.__path__)
setuptools.setup(name="mine", version="0.1", packages=["mine"], ext_modules=[extension])
"""
KERNEL = """
#include <Python.h>
#include <numeric>
#include <vector>
#include "version.h"

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};
PyMODINIT_FUNC PyInit__C() {
    std::vector<int> terms{TORCH_MINOR, ADDEND};
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "VALUE", std::accumulate(terms.begin(), terms.end(), 0));
    return module;
}
"""


@pytest.fixture
def mine(project, backends):
    project.wheel("alpha", "1.0")
    project.wheel("alpha", "2.0")
    project.write("pyproject.toml", PYPROJECT.format(name="mine", dependencies=["alpha"]))
    project.write("mine/__init__.py", "VALUE = 1")
    project.lock("alpha==1.0")
    return project


@pytest.mark.parametrize("mode", ["editable", "wheel"])
def test_the_project_goes_in_as_asked_and_follows_the_checkout(mine, mode):
    mine.configure(project=mode)
    venv = mine.prepare()
    assert venv.versions == {"alpha": "1.0", "mine": "0.1"}
    assert evaluate(venv, "load('mine').__file__").startswith(str(venv.path)) == (mode == "wheel")
    assert "build" not in mine.prepare().timings
    mine.write("mine/__init__.py", "VALUE = 22")
    again = mine.prepare()
    assert (again.reused, "build" in again.timings) == (True, mode == "wheel")
    assert evaluate(again, "load('mine').VALUE") == 22
    mine.configure(project="none")
    assert mine.prepare().versions == {"alpha": "1.0"}


@pytest.mark.parametrize("line", ["./helper", "-e ./helper"])
def test_a_local_package_in_the_lock_follows_the_checkout(project, backends, line):
    project.write("helper/pyproject.toml", PYPROJECT.format(name="helper", dependencies=[]))
    project.write("helper/helper/__init__.py", "VALUE = 1")
    project.set(ATTN_QA_HOME=project.folder / "home")
    project.lock(line)
    project.prepare()
    assert project.prepare().reused
    project.write("helper/helper/__init__.py", "VALUE = 22")
    assert evaluate(project.prepare(), "load('helper').VALUE") == 22
    project.root = shutil.copytree(project.root, project.folder / "another checkout")
    project.write("helper/helper/__init__.py", "VALUE = 333")
    assert evaluate(project.prepare(), "load('helper').VALUE") == 333


def test_a_conflict_between_the_project_and_the_lock_is_named(mine):
    mine.configure(project="editable")
    mine.prepare()
    mine.write("pyproject.toml", PYPROJECT.format(name="renamed", dependencies=["alpha>=2", "beta"]))
    mine.write("renamed/__init__.py", "")
    message = mine.broken()
    assert "mine 0.1" not in message
    assert "the project, renamed 0.1, requires alpha>=2, and envs/main.in leads to 1.0" in message
    assert "requires beta, which the lock lacks" in message


def test_a_project_cannot_replace_a_pin(mine):
    mine.write("pyproject.toml", PYPROJECT.format(name="alpha", dependencies=[]))
    mine.write("alpha/__init__.py", "")
    mine.configure(project="wheel")
    assert "would replace the alpha that environment main pins" in mine.broken()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[project]\nrequires-python = 3.11", "pyproject.toml: project.requires-python"),
        ("[project]\nrequires-python = 'three'", "'three'"),
        ("[project]\ndependencies = 'alpha'", "pyproject.toml: project.dependencies"),
        ("[build-system]\nrequires = [1]", "pyproject.toml: build-system.requires.0"),
    ],
)
def test_a_mistake_in_the_projects_own_file_is_named(project, text, cause):
    project.write("pyproject.toml", text)
    project.write("envs/main.in", "")
    assert cause in project.fails("lock")


def test_a_project_that_is_not_there_is_named(project):
    project.configure(project="editable")
    project.lock()
    assert "say `project: none`" in project.broken()


@pytest.mark.parametrize("mode", ["editable", "wheel"])
def test_a_cpp_extension_is_built_against_the_locked_torch(project, backends, mode):
    for minor in (11, 12):
        project.wheel(
            "torch",
            f"2.{minor}",
            {"torch/__init__.py": "", "torch/version.h": f"#define TORCH_MINOR {minor}"},
        )
    project.write("setup.py", SETUP)
    project.write("mine/__init__.py", "")
    project.write("mine/kernel.cpp", KERNEL.replace("ADDEND", "100"))
    project.configure(project=mode)
    project.lock("torch==2.11")
    venv = project.prepare()
    assert evaluate(venv, "load('mine._C').VALUE") == 111
    assert venv.versions.keys() == {"mine", "torch"}
    assert "build" not in project.prepare().timings
    if mode == "editable":
        project.write("mine/kernel.cpp", KERNEL.replace("ADDEND", "200"))
    else:
        project.lock("torch==2.12")
    assert evaluate(project.prepare(), "load('mine._C').VALUE") == (211 if mode == "editable" else 112)


def test_a_uv_lock_with_extras_is_used_and_left_alone(project, backends):
    for name in ("alpha", "fast", "docs", "tester"):
        project.wheel(name)
    extras = '[project.optional-dependencies]\nfast = ["fast"]\ndocs = ["docs"]\n'
    extras += '[dependency-groups]\ndev = ["tester"]'
    project.write("pyproject.toml", PYPROJECT.format(name="mine", dependencies=["alpha"]) + extras)
    project.write("mine/__init__.py", "")
    project.uv("lock")
    before = (project.root / "uv.lock").read_bytes()
    project.wheel("alpha", "2.0")
    project.configure(uv_lock="uv.lock", extras=["fast"], project="editable")

    project.succeeds("lock")
    venv = project.prepare()
    assert venv.versions == {"alpha": "1.0", "fast": "1.0", "tester": "1.0", "mine": "0.1"}
    assert venv.lock_hash == envs.lock_hash(project.matrix, "main")
    project.configure(extras=["docs"])
    assert envs.lock_hash(project.matrix, "main") != venv.lock_hash
    project.configure(extras=["nonesuch"])
    assert "nonesuch" in project.broken()
    project.configure(extras=[])
    project.write("pyproject.toml", PYPROJECT.format(name="mine", dependencies=["alpha>=2"]) + extras)
    assert "alpha>=2 is asked for, and 1.0 is locked. Run `uv lock`" in project.fails("lock", "--check")
    assert (project.root / "uv.lock").read_bytes() == before


def test_a_git_pin_stays_on_its_commit_and_travels_in_a_wheelhouse(project, backends, index):
    upstream = project.folder / "upstream"
    project.write("../upstream/pyproject.toml", PYPROJECT.format(name="kernels", dependencies=["alpha"]))
    project.wheel("alpha")

    def commit(value):
        project.write("../upstream/kernels/__init__.py", f"VALUE = {value}")
        return commit_all(upstream)

    pinned = commit(1)
    project.lock(f"kernels @ git+{upstream.as_uri()}@main")
    commit(2)
    project.succeeds("lock", "main")
    assert envs.pinned_versions(project.matrix, "main") == {"alpha": "1.0", "kernels": f"git {pinned[:12]}"}
    assert evaluate(project.prepare(), "load('kernels').VALUE") == 1

    project.succeeds("lock", "--upgrade-package", "kernels")
    project.succeeds("wheelhouse", project.folder / "carried")
    shutil.rmtree(upstream)
    project.set(ATTN_QA_WHEELHOUSE=project.folder / "carried", ATTN_QA_HOME=project.folder / "other")
    project.set(UV_CACHE_DIR=project.folder / "empty")
    assert evaluate(project.prepare(), "load('kernels').VALUE") == 2
