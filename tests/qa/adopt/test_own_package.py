"""init installs a project only if it builds, and leaves it so that it still does."""

import subprocess
import sys
import zipfile

import pytest
from init_project import PLAIN_TEST, checked, pyproject
from uv import find_uv_bin

TESTS = {"tests/test_a.py": PLAIN_TEST}
HATCHLING = "[build-system]\nrequires = ['hatchling']\nbuild-backend = 'hatchling.build'"


@pytest.mark.parametrize(
    ("files", "packed"),
    [
        ({"app/__init__.py": "", "app/inner/a.py": ""}, {"app/__init__.py", "app/inner/a.py"}),
        ({"app.py": "", "setup.cfg": "[flake8]\nselect = E"}, {"app.py"}),
    ],
)
def test_automatic_discovery_builds_the_same_wheel_beside_envs(init, tmp_path, files, packed):
    init(pyproject() | files | TESTS).succeeded("setup.cfg now names your code")
    assert "setup.cfg now" not in init({}).succeeded()
    assert (tmp_path / "setup.cfg").read_text().startswith(files.get("setup.cfg", "[options]"))
    options = ["--wheel", "--offline", "--no-build-isolation", f"--python={sys.executable}"]
    subprocess.run([find_uv_bin(), "build", *options], check=True)
    names = zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).namelist()
    assert {name for name in names if ".dist-info" not in name} == packed
    assert checked().environments["cpu"].project == "editable"


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (pyproject() | {"chat/a.py": "", "runs/a.sh": ""}, "several top-level names (chat, runs)"),
        (pyproject(rest="[tool.uv]\npackage = false") | {"src/mine/a.py": ""}, "it is no package"),
        (pyproject(rest=HATCHLING) | {"other/a.py": ""}, "no package named mine"),
        ({"pyproject.toml": "[tool.ruff]"}, "describes no package"),
    ],
)
def test_a_project_that_never_built_is_not_installed(init, tmp_path, files, reason):
    init(files | TESTS).succeeded(reason)
    environment = checked().environments["cpu"]
    assert environment.project == "none"
    assert environment.variables == ({"PYTHONPATH": ".:src"} if (tmp_path / "src").exists() else {})
    assert not (tmp_path / "setup.cfg").exists()
