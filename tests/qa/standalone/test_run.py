"""`attn-qa run` around commands that need no torch. tests/witness has those that do."""

import json
import os
import pty
import signal
import subprocess
import sys
import venv

import pytest
from ci_project import attn_qa, write_files

KERNEL = {"flash_attn_2_cuda.py": "def fwd(): pass\ndef bwd(): pass"}
CALL = "import flash_attn_2_cuda as fa; fa.fwd()"
RUN = [sys.executable, "-m", "attn_qa", "run"]


@pytest.fixture
def run(tmp_path):
    write_files(tmp_path, KERNEL)

    def run(*arguments, **options):
        return subprocess.run([*RUN, *arguments], cwd=tmp_path, capture_output=True, text=True, **options)

    return run


def test_a_script_keeps_its_streams_and_status_and_its_venv_is_unchanged(run, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    write_files(site, {"sitecustomize.py": "import builtins; builtins.OWN = 'own'"})
    files = sorted(tmp_path.glob("env/**/*"))
    script = f'env/bin/python -B -c "{CALL}; print(OWN, input())"; exit 3'
    done = run("--expect", "fa2", "--", "sh", "-c", script, input="typed")
    assert (done.returncode, done.stdout) == (3, "own typed\n")
    assert "fa2" in done.stderr
    assert "expected" not in done.stderr
    assert sorted(tmp_path.glob("env/**/*")) == files


@pytest.mark.parametrize(
    ("options", "code", "problem"),
    [
        (["--expect", "fa2", "--forbid", "fa2:backward", "--expect", "json:dumps"], 0, "attn-qa: passed"),
        (["--expect", "fa2:backward"], 1, "expected fa2 backward, and it was not witnessed"),
        (["--forbid", "fa2"], 1, "fa2 is forbidden, and it ran"),
    ],
)
def test_expectations_decide_the_status(run, options, code, problem):
    done = run(*options, "--", sys.executable, "-c", f"{CALL}; import json; json.dumps(1)")
    assert (done.returncode, problem in done.stderr) == (code, True), done.stderr


def test_every_rank_of_this_machine_must_call(run):
    ranks = f'export WORLD_SIZE=16; RANK=8 "$0" -c "{CALL}"; RANK=9 "$0" -c pass'
    done = run("--expect", "fa2", "--", "sh", "-c", ranks, sys.executable)
    assert done.returncode == 1
    assert "it was not witnessed in rank 9 of 16\n" in done.stderr


def test_a_child_with_a_python_path_of_its_own_is_followed(run):
    child = f"subprocess.run([sys.executable, '-c', {CALL!r}], env=os.environ | dict(PYTHONPATH='src'))"
    done = run("--expect", "fa2", "--", sys.executable, "-c", f"import os, subprocess, sys; {child}")
    assert done.returncode == 0, done.stderr


def test_under_pytest_only_passing_tests_count(run, tmp_path):
    tests = f"import pytest\n{CALL}\ndef test_calls(): fa.fwd()\ndef test_idle(): pass\n"
    write_files(tmp_path, {"test_it.py": tests + "@pytest.mark.xfail\ndef test_wrong(): assert fa.bwd()"})
    done = run("--json", "out/report.json", "--expect", "fa2:backward", "--", sys.executable, "-m", "pytest")
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (done.returncode, report["exit_status"], report["kernels"][0]["tests"]) == (
        1,
        0,
        ["test_it.py::test_calls"],
    )
    assert "these calls do not count: made in a test that did not pass" in done.stderr
    assert "1 passing tests did not call fa2: test_it.py::test_idle" in done.stderr
    assert "attn" not in done.stdout.replace(str(tmp_path), "")


@pytest.mark.parametrize(("options", "code"), [([], 0), (["--forbid", "math"], 1)])
def test_a_python_that_cannot_be_watched_is_said_plainly(run, tmp_path, options, code):
    venv.create(
        tmp_path / "env", symlinks=True
    )  # A suite's own venv has a .pth file that starts the witness.
    done = run(*options, "--", "env/bin/python", "-I", "-c", "pass")
    assert (done.returncode, "Nothing could be watched" in done.stderr) == (code, True)


WAITS = """
import signal, time
for number in (signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda number, _: print("got", number, flush=True))
print("ready", flush=True)
time.sleep(60)
"""


def test_signals_reach_the_command_once():
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        ["setsid", "--ctty", *RUN, "--", sys.executable, "-c", WAITS],
        stdin=theirs,
        stdout=subprocess.PIPE,
        text=True,
    )
    with process:
        assert process.stdout.readline() == "ready\n"
        os.write(ours, b"\x03")  # Ctrl-C
        assert process.stdout.readline() == "got 2\n"
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "got 10\n"
        process.terminate()
        assert (process.wait(), process.stdout.read()) == (128 + signal.SIGTERM, "")
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--expect", "FA3", "--", "true"], 1, "did you mean fa3?"),
        (["--expect", "fa3:backwards", "--", "true"], 1, "no kernel is named fa3:backwards"),
        (["--expect", "math:backward", "--", "true"], 1, "math has no backward entry point"),
        (["--expect", "a b:c", "--", "true"], 1, "expected module:function"),
        (["--verify"], 1, "no command is given"),
        (["--", "no-such-program"], 127, "cannot start no-such-program"),
    ],
)
def test_a_bad_request_is_named(capsys, monkeypatch, tmp_path, arguments, code, message):
    monkeypatch.chdir(tmp_path)
    output = attn_qa(capsys, "run", *arguments)
    assert (output.code, message in output.text) == (code, True), output.text
