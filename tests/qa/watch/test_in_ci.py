"""`attn-qa run` under GitHub Actions."""

import os
import subprocess
import sys

import pytest
from ci_project import write_files

TESTS = """\
import pytest, flash_attn_2_cuda as fa
def test_calls(): fa.fwd()
def test_skips(): pytest.skip("needs <b>two</b> GPUs")
def test_fails():
    assert False, "100% wrong\\n::warning::forged, with hunter2-hunter2"
"""


@pytest.fixture
def run(tmp_path):
    files = {"sub/flash_attn_2_cuda.py": "def fwd(): pass", "sub/tests/test_it.py": TESTS, ".git/HEAD": ""}
    write_files(tmp_path, files | {"summary": "Earlier\n"})
    in_ci = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}

    def run(*options, tests=(), **variables):
        command = [sys.executable, "-m", "pytest", "-qq", "--tb=no", "--no-summary", *tests]
        return subprocess.run(
            [sys.executable, "-m", "attn_qa", "run", *options, "--", *command],
            cwd=tmp_path / "sub",
            env=os.environ | in_ci | {"HF_TOKEN": "hunter2-hunter2"} | variables,
            capture_output=True,
            text=True,
        )

    return run


def test_the_summary_and_the_annotations_name_each_fault(run, tmp_path):
    done = run("--expect", "fa3")
    summary = (tmp_path / "summary").read_text()
    assert summary.startswith("Earlier\n## attn-qa run: failed\n")
    for text in ("1 passed, 1 failed, 1 skipped", "| fa2 |", "expected fa3", "`needs <b>two</b> GPUs`"):
        assert text in summary
    unmet, failure = (line for line in done.stderr.splitlines() if line.startswith("::error"))
    assert unmet == "::error title=attn-qa run::expected fa3, and it was not witnessed"
    assert ",file=sub/tests/test_it.py,line=4::AssertionError: 100%25 wrong%0A  ::warning::" in failure
    assert "::" not in done.stdout
    assert "hunter2" not in summary + done.stderr


def test_a_variable_of_any_name_that_a_test_quotes_is_masked(run, tmp_path):
    write_files(tmp_path, {"sub/tests/test_it.py": "import os\ndef test_it(): assert 0, os.environ['LOGIN']"})
    done = run(LOGIN="open-sesame")
    assert "AssertionError: ****" in done.stderr
    assert "sesame" not in (tmp_path / "summary").read_text() + done.stderr


def test_a_pass_has_a_summary_and_no_annotation(run, tmp_path):
    done = run(tests=["-k", "calls"])
    assert (done.returncode, "::error" in done.stderr) == (0, False)
    assert "## attn-qa run: passed" in (tmp_path / "summary").read_text()


def test_a_summary_out_of_reach_does_not_fail_the_job(run, tmp_path):
    done = run(tests=["-k", "calls"], GITHUB_STEP_SUMMARY=str(tmp_path / "summary" / "below a file"))
    assert (done.returncode, "no job summary was written" in done.stderr) == (0, True)


def test_nothing_is_written_elsewhere(run, tmp_path):
    assert "::error" not in run(GITHUB_ACTIONS="").stderr
    assert (tmp_path / "summary").read_text() == "Earlier\n"
