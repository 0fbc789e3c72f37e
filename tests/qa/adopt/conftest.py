"""A new user's machine: a copy of this repository, its wheels, and no network."""

import os
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import tiny_wheels
from ci_project import Output, attn_qa, commit_all, write_files
from packaging.requirements import Requirement
from uv import find_uv_bin

CHECKOUT = Path(__file__).parents[3]
PACKAGED = ("pyproject.toml", "README.md", "LICENSE", "attn", "qa")
# Stand-ins: they show what init locks and what the witness counts, and are no kernel.
FA4 = {
    "flash_attn/cute/__init__.py": "from .interface import flash_attn_func\n",
    "flash_attn/cute/interface.py": (
        "def _flash_attn_fwd(q): return q\ndef flash_attn_func(q): return _flash_attn_fwd(q)\n"
    ),
}


class User:
    def __init__(self, folder):
        self.folder, self.checkout = folder, CHECKOUT
        self.repository, self.wheels = folder / "repository", folder / "wheels"
        self.variables = {name: os.environ[name] for name in ("HOME", "LANG", "TMPDIR") if name in os.environ}
        self.variables |= {
            "PATH": os.pathsep.join([str(Path(sys._base_executable).parent), os.defpath]),
            "ATTN_QA_WHEELHOUSE": str(self.wheels),
            "UV_CACHE_DIR": str(folder / "uv"),
            "UV_FIND_LINKS": str(self.wheels),
            "UV_OFFLINE": "1",
            "UV_NO_CONFIG": "1",
            # Every test installs the same packages into new venvs. They need not compile them each time.
            "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
        }

    def run(self, *command, cwd=None, **variables):
        done = subprocess.run(
            command,
            cwd=cwd or self.folder,
            env=self.variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return Output(done.returncode, done.stdout)

    def uv(self, *arguments):
        return self.run(find_uv_bin(), *arguments).succeeded()

    def requirement(self, name, route):
        if route == "git":
            return f"{name} @ git+{self.repository.as_uri()}" + ("#subdirectory=qa" * (name == "attn-qa"))
        (wheel,) = (self.folder / "dist").glob(f"{name.replace('-', '_')}-*.whl")
        return str(wheel)

    def install(self, name, route, *options):
        """Into a venv of its own. Returns the folder of its commands."""
        venv = self.folder / f"{name}-from-{route}"
        if not venv.exists():
            self.uv("venv", f"--python={sys.executable}", venv)
            self.uv("pip", "install", f"--python={venv}", *options, self.requirement(name, route))
        return venv / "bin"


def fill_wheelhouse(folder):
    needed = [Requirement(text).name for text in metadata.requires("attn-qa")]
    tiny_wheels.pytest_wheelhouse(
        folder, "hatchling", "editables", *(name for name in needed if name != "uv")
    )
    # Repacking leaves programs out, so uv's wheel gets one that starts the real uv.
    uv = metadata.distribution("uv")
    files = {str(file): file.read_binary() for file in uv.files if file.match("uv/*.py")}
    files[f"uv-{uv.version}.data/scripts/uv"] = f'#!/bin/sh\nexec {shlex.quote(find_uv_bin())} "$@"\n'
    tiny_wheels.build_wheel(folder, "uv", uv.version, files)
    for version in ("2.9.1", "2.11.0", "2.12.0"):
        tiny_wheels.build_wheel(folder, "torch", version)
    tiny_wheels.build_wheel(folder, "flash-attn-4", "4.0.0b43", FA4, requires=["torch"])
    tiny_wheels.build_wheel(folder, "nvidia-cutlass-dsl", "4.9.0", extras=["cu13"])
    tiny_wheels.build_wheel(folder, "quack-kernels", "0.6.5")


@pytest.fixture(scope="session")
def user(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("user"))
    user.repository.mkdir()
    for name in PACKAGED:
        if (CHECKOUT / name).is_dir():
            shutil.copytree(
                CHECKOUT / name, user.repository / name, ignore=shutil.ignore_patterns("__pycache__", ".*")
            )
        else:
            shutil.copy(CHECKOUT / name, user.repository)
    commit_all(user.repository)
    fill_wheelhouse(user.wheels)
    for source in (user.repository, user.repository / "qa"):
        user.uv("build", f"--python={sys.executable}", f"--out-dir={user.folder / 'dist'}", source)
    return user


@pytest.fixture
def init(tmp_path, capsys, monkeypatch):
    """Write files into the current folder, and run init there. Its output comes back unwrapped."""
    monkeypatch.chdir(tmp_path)

    def run(files, *options, lock=False):
        write_files(tmp_path, files)
        done = attn_qa(capsys, "init", *(() if lock else ["--no-lock"]), *options)
        return Output(done.code, " ".join(done.text.split()))

    return run
