"""Real installers damage copies of this environment, and the doctor's commands repair them."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import pytest

FA2, FA4 = "flash-attn 2.8.3.post2", "flash-attn-4 4.0.0b43"
UV = Path(sys.executable).with_name("uv")


def uv_pip(python, verb, *arguments, **options):
    subprocess.run([UV, "pip", verb, "--quiet", f"--python={python}", *arguments], check=True, **options)


@pytest.fixture(scope="session")
def fa2_wheel(tmp_path_factory):
    """FA2's real Python files and no extension, from its published sdist."""
    folder = tmp_path_factory.mktemp("fa2")
    flags = {"FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE", "FLASH_ATTENTION_FORCE_BUILD": "TRUE"}
    # With no cache: a later install of this version would be given the hollow build.
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-cache-dir", f"--wheel-dir={folder}"]
    command = [sys.executable, "-m", "pip", "wheel", *options, FA2.replace(" ", "==")]
    subprocess.run(command, env=os.environ | flags, check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture
def python():
    """A venv of hard links to this one's files. Installers replace files, and never write through them."""
    with tempfile.TemporaryDirectory(prefix=".copy-", dir=Path(sys.prefix).parent) as folder:
        venv.create(folder, symlinks=True)
        source = Path(sysconfig.get_path("purelib"))
        target = Path(folder, source.relative_to(sys.prefix))
        # ATen is thousands of torch's headers, and with no pip the doctor prescribes uv.
        # Another worker may be writing bytecode, whose temporary file would vanish during the copy.
        unwanted = shutil.ignore_patterns("ATen", "attn_qa_plugin*", "pip", "pip-*", "*.pyc.*")
        shutil.copytree(source, target, copy_function=os.link, ignore=unwanted, dirs_exist_ok=True)
        yield Path(folder, "bin", "python")


def stand_in_for_the_extension(python):
    """FA2's extension takes hours to build, and an import asks nothing of it."""
    next(python.parents[1].glob("lib/*/site-packages")).joinpath("flash_attn_2_cuda.py").write_text("pass")


def assert_healthy_fa4(examination):
    assert (examination.status, examination.report["findings"]) == (0, [])
    assert [part["state"] for part in examination.report["generations"].values()] == [
        *("absent", "absent", "usable")
    ]


def test_fa2_installed_over_fa4(doctor, python, fa2_wheel):
    uv_pip(python, "install", "--no-deps", fa2_wheel)
    stand_in_for_the_extension(python)
    found = doctor(python)
    assert (found.status, found.kinds) == (1, ["shared-files"])
    clash = found.finding("shared-files")
    assert f"{FA2} and {FA4} both own 20 files" in clash["message"]
    assert f"those of {FA4} were overwritten" in clash["message"]
    assert any(file.endswith("flash_attn/cute/interface.py") for file in clash["files"])
    assert found.generation("fa2")["state"] == "usable"
    assert found.generation("fa4")["state"] == "broken"
    assert "AttributeError" in found.generation("fa4")["cause"]

    found.repair("shared-files")
    assert_healthy_fa4(doctor(python))


def test_fa2_uninstalled_afterwards(doctor, python, fa2_wheel):
    uv_pip(python, "install", "--no-deps", fa2_wheel)
    uv_pip(python, "uninstall", "flash-attn")
    found = doctor(python, "--require", "fa4")
    assert (found.status, found.kinds) == (1, ["missing-files"])
    assert f"{FA4} is installed, and lacks 20 files" in found.finding("missing-files")["message"]
    assert "fa4 is required, and is broken: ModuleNotFoundError" in found.stderr

    found.repair("missing-files")
    assert_healthy_fa4(doctor(python, "--require", "fa4"))


def test_fa4_uninstalled_afterwards_and_fa2_with_no_extension(doctor, python, fa2_wheel):
    uv_pip(python, "install", "--no-deps", fa2_wheel)
    uv_pip(python, "uninstall", "flash-attn-4")
    found = doctor(python)
    assert (found.status, found.kinds) == (1, ["missing-files", "no-extension"])
    assert f"{FA2} is installed, and lacks 20 files" in found.finding("missing-files")["message"]
    assert found.generation("fa4")["state"] == "absent"

    found.repair("missing-files")
    found = doctor(python)
    assert (found.status, found.kinds) == (1, ["no-extension"])
    assert found.generation("fa2")["cause"] == "ModuleNotFoundError: No module named 'flash_attn_2_cuda'"
    build = found.finding("no-extension")["repair"][-1]
    assert "FLASH_ATTENTION_SKIP_CUDA_BUILD=FALSE" in build
    assert build.endswith("flash-attn==2.8.3.post2")


def test_an_old_fa4_on_a_new_dsl(doctor, python):
    uv_pip(python, "install", "--no-deps", "flash-attn-4==4.0.0b11")
    found = doctor(python)
    assert (found.status, found.kinds) == (1, ["incompatible-versions"])
    assert "found nvidia-cutlass-dsl 4.9.0" in found.finding("incompatible-versions")["message"]
    assert "ThrMma" in found.generation("fa4")["cause"]

    found.repair("incompatible-versions")
    assert_healthy_fa4(doctor(python))


def test_the_cute_folder_of_fa2_is_not_taken_for_fa4(python, fa2_wheel):
    uv_pip(python, "uninstall", "flash-attn-4")
    uv_pip(python, "install", "--no-deps", fa2_wheel)
    stand_in_for_the_extension(python)
    script = """
import sys, attn, pytest
status = attn.status()
assert status["fa4"] == attn.Status(False, None, "not installed"), status
assert status["fa2"].usable, status
assert "flash_attn.cute" not in sys.modules
with pytest.raises(AttributeError):
    import flash_attn.cute
"""
    subprocess.run([python, "-c", script], check=True)
