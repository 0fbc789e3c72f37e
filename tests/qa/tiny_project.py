"""A repository of tiny wheels with a uv cache of its own, driven through attn-qa's command and `prepare`."""

import contextlib
import io
import json
import os
import subprocess
import sys
import textwrap

import pytest
import tiny_wheels
import yaml

from attn_qa import cli, envs, matrix

PREPARE = """
import sys, pathlib
from attn_qa import envs, matrix
try:
    with envs.prepare(matrix.load(pathlib.Path("matrix.yaml")), "main") as venv:
        print("reused" if venv.reused else "built", flush=True)
        sys.stdin.read()
except envs.BrokenEnvironment as error:
    sys.exit(str(error))
"""


class TinyProject:
    """Its one environment is `main`, and `wheels` is its wheelhouse until `use_index`."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.root, self.wheels = folder, folder / "repository", folder / "wheels"
        self.monkeypatch = monkeypatch
        self.wheels.mkdir()
        self.environment = {}
        self.configure(generation="none")
        self.write("tests/test_it.py", "def test_it(): pass")
        for name in list(os.environ):
            if name.startswith(("UV_", "PIP_", "FLASH_ATT")):
                monkeypatch.delenv(name)
        self.set(ATTN_QA_WHEELHOUSE=self.wheels, UV_CACHE_DIR=folder / "uv", NO_PROXY="127.0.0.1")
        monkeypatch.chdir(self.root)

    def set(self, **variables):
        for name, value in variables.items():
            if value is None:
                self.monkeypatch.delenv(name, raising=False)
            else:
                self.monkeypatch.setenv(name, str(value))

    def use_index(self, address):
        self.set(ATTN_QA_WHEELHOUSE=None, UV_DEFAULT_INDEX=address)

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def configure(self, **fields):
        """A field that is None is removed."""
        merged = self.environment | fields
        self.environment = {name: value for name, value in merged.items() if value is not None}
        suite = {"level": "L3", "environment": "main", "architectures": ["cpu"], "tests": ["tests"]}
        document = {
            "version": 1,
            "architectures": {"cpu": {}},
            "environments": {"main": self.environment},
            "suites": {"suite": suite},
        }
        self.write("matrix.yaml", yaml.safe_dump(document, sort_keys=False))

    @property
    def matrix(self):
        return matrix.load(self.root / "matrix.yaml")

    @property
    def lock_file(self):
        return self.root / "envs" / "main.txt"

    def wheel(self, name, version="1.0", files=None, **options):
        return tiny_wheels.build_wheel(self.wheels, name, version, files, **options)

    def lock(self, *requirements):
        self.write("envs/main.in", "\n".join(requirements) + "\n")
        return self.succeeds("lock")

    def command(self, *arguments):
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            return cli.main(list(map(str, arguments))), output.getvalue()

    def succeeds(self, *arguments):
        status, output = self.command(*arguments)
        assert status == 0, output
        return output

    def fails(self, *arguments):
        status, output = self.command(*arguments)
        assert status != 0, output
        return output

    def prepare(self, capability=None, variant=None):
        with envs.prepare(self.matrix.for_variant(variant), "main", capability=capability) as venv:
            return venv

    def broken(self, capability=None):
        with pytest.raises(envs.BrokenEnvironment) as caught:
            self.prepare(capability)
        return str(caught.value)

    def start_preparing(self, *wrapper):
        """In a process of its own, which holds the venv until its input closes."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([*wrapper, sys.executable, "-c", PREPARE], text=True, **pipes)

    def uv(self, *arguments):
        """As a person would run it, behind attn-qa's back."""
        command = [sys.executable, "-m", "uv", *arguments, "--offline", "--no-index", "-f", self.wheels]
        subprocess.run(command, check=True, capture_output=True)


def commit_all(folder):
    """Commit all that `folder` holds, on the branch main of a repository that it makes if need be."""
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "Change"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def evaluate(venv, expression):
    """The value of `expression` in the venv's Python, where `load` imports a module."""
    code = f"import json; from importlib import import_module as load; print(json.dumps({expression}))"
    return json.loads(subprocess.check_output([venv.python, "-I", "-c", code]))
