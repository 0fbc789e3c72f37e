import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

QA = Path(__file__).parents[3] / "qa"
sys.path.append(str(QA))  # This environment has torch, and no attn-qa.


@pytest.fixture(scope="session")
def outside_any_run():
    """Unlike the rest of tests/qa, these keep their suite's variables, such as the GPUs to use."""


@pytest.fixture
def witnessed(tmp_path):
    """Run a script under this checkout's `attn-qa run`. Returns the finished process and the report."""

    def run(files, *options):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        command = [sys.executable, "-m", "attn_qa", "run", "--json", "report.json", *options]
        variables = os.environ | {"PYTHONPATH": str(QA), "HF_HUB_OFFLINE": "1"}
        done = subprocess.run(
            [*command, "--", sys.executable, "script.py"],
            cwd=tmp_path,
            env=variables,
            capture_output=True,
            text=True,
        )
        report = json.loads((tmp_path / "report.json").read_text())
        assert report["exit_status"] == 0, done.stderr
        return done, report

    return run
