"""Environments that are built from a project's own uv.lock."""

import shutil
import subprocess
import sys

import pytest
import tiny_wheels
from tiny_project import evaluate
from tiny_wheels import build_wheel, write_package

from attn_qa import envs

TWO_TORCHES = """
[project.optional-dependencies]
cpu = ["torch"]
gpu = ["torch"]
[dependency-groups]
dev = ["linter"]
test = ["tester"]
[tool.uv]
conflicts = [[{{extra = "cpu"}}, {{extra = "gpu"}}]]
sources.torch = [{{index = "cpu", extra = "cpu"}}, {{index = "gpu", extra = "gpu"}}]
index = [{{name = "cpu", url = "{}", explicit = true}}, {{name = "gpu", url = "{}", explicit = true}}]
"""
WORKSPACE = """
[tool.uv]
workspace.members = ["libs/*"]
sources.rope = {workspace = true}
override-dependencies = ["alpha==1.0"]
"""


@pytest.fixture(autouse=True)
def packages(project, index):
    for name in ("alpha", "linter", "rope"):
        project.wheel(name)
    project.wheel("tester", requires=["alpha", "plugin"])
    project.wheel("plugin")
    project.configure(uv_lock="uv.lock")


def uv_lock(folder):
    subprocess.run([sys.executable, "-m", "uv", "lock", "-q", "-p", sys.executable], cwd=folder, check=True)


def test_extras_choose_between_explicit_indexes_and_groups_can_be_chosen(project):
    for build in ("cpu", "gpu"):  # One version in both, so that only the index tells them apart.
        build_wheel(project.folder / build, "torch", files={"torch.py": f"BUILD = {build!r}"})
        build_wheel(project.folder / build, "alpha", files={"alpha.py": "raise SystemExit('a stranger')"})
    serve = tiny_wheels.serve_index
    with serve(project.folder / "cpu") as cpu, serve(project.folder / "gpu") as gpu:
        write_package(project.root, "mine", requires=["alpha"], settings=TWO_TORCHES.format(cpu, gpu))
        uv_lock(project.root)
        for build, groups, tool in [("cpu", None, "linter"), ("gpu", ["test"], "tester")]:
            project.configure(extras=[build], dependency_groups=groups)
            venv = project.prepare()
            assert evaluate(venv, "[load('torch').BUILD, load('alpha').__version__]") == [build, "1.0"]
            assert venv.versions.keys() & {"linter", "tester"} == {tool}
    project.configure(extras=["cpu", "gpu"])
    assert "incompatible" in project.broken()
    project.configure(extras=["gpu"])
    write_package(project.root, "mine", requires=["alpha"], settings=TWO_TORCHES.format(cpu, f"{gpu}/new"))
    assert "torch is to come from the index gpu, and is locked from elsewhere" in project.broken()


def test_a_workspace_in_a_subfolder_gives_its_members_and_names_a_missing_one(project):
    top = write_package(project.root / "python", "mine", requires=["rope", "alpha>=2"], settings=WORKSPACE)
    write_package(top / "libs/rope", "rope")
    write_package(top / "libs/tool", "tool", requires=["linter"])
    uv_lock(top)
    project.configure(uv_lock="python/uv.lock", project="editable", project_path="python")
    venv = project.prepare()
    assert venv.versions.keys() == {"mine", "rope", "alpha"}
    assert evaluate(venv, "load('rope').OURS")

    project.configure(members=["tool"], project_path="python/libs/tool")
    assert project.prepare().versions.keys() == {"tool", "linter"}
    project.configure(members=["tol"])
    assert "did you mean tool" in project.broken()

    project.configure(members=[], project_path="python")
    shutil.rmtree(top / "libs/rope")
    (top / "libs/rope").mkdir()
    project.succeeds("lock", "--check")
    assert "takes rope from ./python/libs/rope, where there is no package" in project.broken()


def test_added_packages_are_locked_beside_it_and_move_none_of_its_pins(project):
    write_package(project.root, "mine", requires=["alpha"])
    uv_lock(project.root)
    before, digest = (project.root / "uv.lock").read_bytes(), envs.lock_hash(project.matrix, "main")
    project.wheel("alpha", "2.0")
    project.wheel("tester", "2.0", requires=["alpha>=2"])
    project.configure(add=["tester"])
    assert "tester is asked for and not locked. Run `attn-qa lock`" in project.broken()
    project.succeeds("lock")
    venv = project.prepare()
    assert venv.versions == {"alpha": "1.0", "tester": "1.0", "plugin": "1.0"}
    assert digest != venv.lock_hash == envs.lock_hash(project.matrix, "main")
    assert (project.root / "uv.lock").read_bytes() == before

    write_package(project.root, "mine", requires=["alpha>=2"])
    uv_lock(project.root)
    assert project.prepare().versions == venv.versions | {"alpha": "2.0"}
    project.succeeds("lock", "--upgrade-package", "tester")
    write_package(project.root, "mine", requires=["alpha<2"])
    uv_lock(project.root)
    assert "tester 2.0 requires alpha>=2, and uv.lock leads to 1.0" in project.broken()


def test_an_external_package_keeps_the_dependencies_that_the_project_locked(project):
    project.wheel("flash-attn", "2.8.3", requires=["alpha"])
    wheel = build_wheel(project.root / "own", "flash-attn", "2.8.3+ours", requires=["alpha"])
    write_package(project.root, "mine", requires=["flash-attn"])
    uv_lock(project.root)
    external = {"name": "flash-attn", "version": "2.8.3", "wheel": f"own/{wheel.name}"}
    project.configure(generation="fa2", external=[external])
    project.succeeds("lock")
    venv = project.prepare()
    assert (venv.versions, venv.concessions) == ({"alpha": "1.0", "flash-attn": "2.8.3+ours"}, {})


def test_what_uv_builds_without_isolation_is_built_against_each_locked_torch(project):
    sources = write_package(project.folder / "kernel", "kernel", {}, copies={"kernel.py": "built_for"})
    files = {path.name: path.read_text() for path in sources.iterdir()}
    files["backend.py"] += "import torch\nopen('built_for', 'w').write(f'TORCH = {torch.__version__}')\n"
    tiny_wheels.build_sdist(project.wheels, "kernel", "1.0", files)
    for tool in ("setuptools", "wheel", "ninja", "packaging", "psutil"):
        project.wheel(tool)
    for version, setting in [
        (1.0, 'no-build-isolation-package = ["kernel"]'),
        (2.0, 'extra-build-dependencies.kernel = [{requirement = "torch", match-runtime = true}]'),
    ]:
        project.wheel("torch", str(version))
        needs = ["kernel", f"torch=={version}"]
        write_package(project.root, "mine", requires=needs, settings=f"[tool.uv]\n{setting}")
        uv_lock(project.root)
        assert evaluate(project.prepare(), "load('kernel').TORCH") == version


def test_a_python_that_the_lock_is_not_for_is_refused(project):
    write_package(project.root, "mine")
    uv_lock(project.root)
    lock = project.root / "uv.lock"
    lock.write_text(lock.read_text().replace(">=3.11", ">=3.29"))
    assert "Python >=3.29 cannot be found" in project.broken()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"overrides": ["alpha==2"]}, "cannot change a uv.lock"),
        ({"uv_lock": None, "add": ["pytest"]}, "list them in envs/main.in"),
        ({"uv_lock": None, "members": ["tool"]}, "add `uv_lock`"),
    ],
)
def test_check_refuses_a_field_that_would_do_nothing(project, fields, cause):
    project.configure(**fields)
    assert cause in project.fails("check")
