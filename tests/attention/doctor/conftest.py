import json
import os
import subprocess
import sys
from typing import NamedTuple

import pytest


class Examination(NamedTuple):
    status: int
    report: dict
    stderr: str

    @property
    def kinds(self):
        return [finding["kind"] for finding in self.report["findings"]]

    def finding(self, kind):
        (found,) = [finding for finding in self.report["findings"] if finding["kind"] == kind]
        return found

    def generation(self, name):
        return self.report["generations"][name]

    def repair(self, kind):
        """Run the commands as someone would who pasted them into a shell."""
        commands = self.finding(kind)["repair"]
        assert commands
        subprocess.run("\n".join(commands), shell=True, check=True)


@pytest.fixture(autouse=True)
def _in_an_empty_folder_with_uv_at_hand(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)


@pytest.fixture
def doctor():
    def examine(venv, *arguments):
        command = [sys.executable, "-m", "attn", "doctor", "--json", "--python", venv, *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.stdout, done.stderr
        return Examination(done.returncode, json.loads(done.stdout), done.stderr)

    return examine
