"""Getting the doctor, or attn, onto an image must leave the image's torch alone."""

import json
import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

REPOSITORY = Path(__file__).parents[3]
TORCH = """
from types import SimpleNamespace
__version__, version = "2.8.0", SimpleNamespace(cuda=None)
"""


def files_of(image):
    """But for the bytecode that any import leaves."""
    files = (path for path in image.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path: path.lstat().st_mtime_ns for path in files}


@pytest.mark.parametrize(
    ("version", "supported"),
    [
        ("2.9.0a0+50eac811a6.nv25.9", True),
        ("2.11.0a0+nv26.2", True),
        ("2.9.0.dev20250801", True),
        ("2.8.0", False),
    ],
)
def test_prerelease_builds_of_images_meet_the_requirement_on_torch(version, supported):
    needs = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    (torch,) = [requirement for requirement in map(Requirement, needs) if requirement.name == "torch"]
    assert torch.specifier.contains(version) == supported


def test_the_readme_installs_nothing_into_a_broken_image():
    (row,) = [
        line for line in (REPOSITORY / "README.md").read_text().splitlines() if "image that broke" in line
    ]
    assert "`uvx --from ./doctor attn-doctor`" in row
    assert "pip install" not in row


def test_the_doctor_runs_from_uvx_and_changes_no_file_of_the_image(tmp_path):
    image = tmp_path / "image"
    venv.create(image, symlinks=True)
    site = next(image.glob("lib/*/site-packages"))
    (site / "torch.py").write_text(TORCH)
    (site / "torch-2.8.0.dist-info").mkdir()
    (site / "torch-2.8.0.dist-info/METADATA").write_text(
        "Metadata-Version: 2.1\nName: torch\nVersion: 2.8.0\n"
    )
    before = files_of(image)

    uvx = [sys.executable, "-m", "uv", "tool", "run", "--isolated", "--refresh-package=attn-doctor"]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    variables["PATH"] = os.pathsep.join([str(image / "bin"), os.defpath])
    command = [*uvx, "--from", REPOSITORY / "doctor", "attn-doctor", "--json"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["python"], report["torch"]["version"]) == (str(image / "bin/python"), "2.8.0")
    assert files_of(image) == before
