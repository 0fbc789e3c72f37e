"""`attn-qa run` around commands that need no torch. tests/qa/witness has those that do."""

import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
import time
import venv

import pytest
from ci_project import attn_qa, write_files

from attn_qa import files
from attn_qa.watch import recording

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
    before = sorted(tmp_path.glob("env/**/*"))
    script = f'env/bin/python -B -c "{CALL}; print(OWN, input())"; exit 3'
    done = run("--expect", "fa2", "--", "sh", "-c", script, input="typed")
    assert (done.returncode, done.stdout) == (3, "own typed\n")
    assert "fa2" in done.stderr
    assert "expected" not in done.stderr
    assert sorted(tmp_path.glob("env/**/*")) == before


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


COUNTS = """
import signal
numbers = [signal.SIGTERM, signal.SIGQUIT]
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print("ready", flush=True)
signal.sigwait(numbers)
print("again" if signal.sigtimedwait(numbers, 1) else "once")
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGQUIT])
def test_a_signal_to_the_whole_group_comes_once(number):
    command = [*RUN, "--", sys.executable, "-c", COUNTS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert process.stdout.readline() == "ready\n"
        os.kill(process.pid, signal.SIGSTOP)  # So that a second signal could not merge with the first.
        os.killpg(process.pid, number)
        time.sleep(0.1)
        os.kill(process.pid, signal.SIGCONT)
        assert (process.stdout.read(), process.wait()) == ("once\n", 0)


def test_ctrl_c_ends_a_shells_loop_once_the_report_is_out():
    ours, theirs = pty.openpty()
    job = [*RUN, "--", sys.executable, "-c", "import time; print('ready', flush=True); time.sleep(5)"]
    loop = ["setsid", "--ctty", "bash", "-c", 'for round in 1 2; do "$@"; done', "bash", *job]
    with subprocess.Popen(
        loop, stdin=theirs, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as shell:
        assert shell.stdout.readline() == "ready\n"
        os.write(ours, b"\x03")
        more, report = shell.communicate()
    assert (more, "the command exited with status 130" in report) == ("", True)
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize("budget", ["-1", "101", "nan", "much"])
def test_a_budget_must_be_a_percentage(budget):
    done = subprocess.run([*RUN, f"--budget={budget}", "--", "true"], capture_output=True, text=True)
    assert (done.returncode, "expected a number from 0 to 100" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--expect", "FA3", "--", "true"], 1, "did you mean fa3?"),
        (["--expect", "fa3:backwards", "--", "true"], 1, "no kernel is named fa3:backwards"),
        (["--expect", "math:backward", "--", "true"], 1, "math has no backward entry point"),
        (["--expect", "a b:c", "--", "true"], 1, "expected module:function"),
        (["--verify", "--allow-unverified", " ", "--", "true"], 1, "--allow-unverified is empty"),
        (["--json", "a.json", "--record", "./a.json", "--", "true"], 1, "both name a.json"),
        (["--verify"], 1, "no command is given"),
        (["--", "no-such-program"], 127, "cannot start no-such-program"),
    ],
)
def test_a_bad_request_is_named(capsys, monkeypatch, tmp_path, arguments, code, message):
    monkeypatch.chdir(tmp_path)
    output = attn_qa(capsys, "run", *arguments)
    assert (output.code, message in output.text) == (code, True), output.text


@pytest.mark.parametrize(
    ("start", "passes"),
    [
        ("RANK={rank} WORLD_SIZE=2 $0 -c '{code}'", True),
        ('$0 -c \'import os; os.environ.update(RANK="{rank}", WORLD_SIZE="2"); {code}\'', True),
        ("RANK={rank} WORLD_SIZE=2 $0 -c 'if {rank}: {code}'", False),
    ],
    ids=["launched", "spawned", "rank 0 is silent"],
)
@pytest.mark.parametrize("pod", [{"RANK": "0", "WORLD_SIZE": "1"}, {"RANK": "2", "WORLD_SIZE": "3"}], ids=str)
def test_a_launcher_that_inherits_a_pods_rank_is_no_rank(run, start, passes, pod):
    script = "; ".join(["$0 -c pass", *(start.format(rank=rank, code=CALL) for rank in (0, 1))])
    done = run("--expect", "fa2", "--", "sh", "-c", script, sys.executable, env=os.environ | pod)
    assert done.returncode == (not passes), done.stderr
    assert passes or "not witnessed in rank 0 of 2\n" in done.stderr


@pytest.mark.parametrize("option", ["--json", "--record", "--save-faults"])
@pytest.mark.parametrize("command", [[], ["--", "true"]], ids=["no command", "a command"])
def test_an_output_whose_name_was_forgotten_leaves_the_script_alone(capsys, tmp_path, option, command):
    write_files(tmp_path, {"train.py": "print('mine')"})
    attn_qa(capsys, "run", "--verify", option, tmp_path / "train.py", *command).failed("train.py")
    assert (tmp_path / "train.py").read_text() == "print('mine')"


def test_a_request_that_fails_leaves_no_earlier_report(run, tmp_path):
    assert run("--json", "report.json", "--", "true").returncode == 0
    assert run("--json", "report.json", "--expect", "typo", "--", "true").returncode == 1
    assert not (tmp_path / "report.json").exists()


def test_secrets_are_masked_in_the_report_and_the_command_gets_them(run, tmp_path):
    argument, variable = "hf_" + "a1B2" * 8, "wb_" + "c3D4" * 8
    test = "import os\ndef test_it(): pass\nglobals()['test_' + os.environ['WANDB_API_KEY']] = test_it"
    write_files(tmp_path, {"test_it.py": test})
    script = f"echo --hf-token={argument}; $0 -m pytest -q"
    variables = os.environ | {"WANDB_API_KEY": variable}
    done = run("--json", "r.json", "--expect", "fa2", "--", "sh", "-c", script, sys.executable, env=variables)
    assert argument in done.stdout
    for text in (done.stderr, (tmp_path / "r.json").read_text()):
        assert ("****" in text, argument in text, variable in text) == (True, False, False)


def test_a_temporary_folder_with_a_colon_is_named(run, tmp_path):
    (tmp_path / "a:b").mkdir()
    done = run("--expect", "fa2", "--", "true", env=os.environ | {"TMPDIR": str(tmp_path / "a:b")})
    assert (done.returncode, "PYTHONPATH cannot hold a colon" in done.stderr) == (1, True)


def accepting(done):
    """The options that a failed run has asked for."""
    return [
        word for line in done.stderr.splitlines() for word in shlex.split(line.partition("that, add ")[2])
    ]


@pytest.mark.parametrize(
    ("code", "reasons"),
    [
        ("pass", ["no call was verified"]),
        (CALL, ["torch was not imported, in fa2 forward", "no call was verified"]),
    ],
    ids=["no kernel", "no check"],
)
def test_a_run_that_verified_nothing_is_red_until_that_is_accepted_by_name(run, code, reasons):
    done = run("--verify", "--", sys.executable, "-c", code)
    assert done.returncode == 1
    assert re.findall(r"unverified: (.*)\. To accept", done.stderr) == reasons
    assert "PYTHONPATH" not in done.stderr
    assert run("--verify", *accepting(done)[:-2], "--", sys.executable, "-c", code).returncode == 1
    assert run("--verify", *accepting(done), "--", sys.executable, "-c", code).returncode == 0


# As torch does, to whoever looks from outside.
LOADS_TORCH = (
    "import mmap, time; f = open('libtorch_python.so', 'r+'); m = mmap.mmap(f.fileno(), 0); time.sleep(.7)"
)


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        ("ulimit -f 0; $0 -B eval.py", "a process could not report to TMPDIR: File too large"),
        ("rm -r $ATTN_QA_RUN; $0 -c pass", "a process could not report to TMPDIR: its folder was deleted"),
        ("$0 -I eval.py", "a process ran without the witness: python -I eval.py"),
        ("PYTHONPATH=. $0 eval.py", "a process ran without the witness: python eval.py"),
        ("env -i $0 eval.py", "a process ran without the witness: python eval.py"),
        ("$0 again.py", "a process ran without the witness: python again.py"),
        ("sleep 9 >/dev/null 2>&1 &", "a process outlived the command: sleep 9"),
        (f"{sys.executable} -m pytest test_crash.py; true", "pytest ended before it had finished"),
    ],
    ids=["full", "deleted", "-I", "PYTHONPATH", "env -i", "exec", "background", "crash"],
)
def test_a_later_process_that_could_not_be_watched_is_no_pass(run, tmp_path, second, reason):
    venv.create(tmp_path / "env", symlinks=True)
    again = "import os, sys; os.environ.pop('PYTHONPATH', 0) and os.execv(sys.executable, sys.orig_argv)"
    scripts = {"eval.py": LOADS_TORCH, "again.py": f"{LOADS_TORCH}; {again}", "libtorch_python.so": "x"}
    scripts["test_crash.py"] = "import os\ndef test_it(): os._exit(3)"
    write_files(tmp_path, scripts)
    done = run("--forbid", "math", "--", "sh", "-c", f"$0 -c pass; {second}", "env/bin/python")
    assert (done.returncode, f"unverified: {reason}." in done.stderr) == (1, True), done.stderr


def test_a_job_in_the_background_that_soon_ends_is_judged(run):
    script = f"$0 -c 'import time; time.sleep(0.5); {CALL}' >/dev/null 2>&1 &"
    assert (
        "fa2 is forbidden, and it ran"
        in run("--forbid", "fa2", "--", "sh", "-c", script, sys.executable).stderr
    )


def test_a_recording_of_too_many_calls_is_thinned_to_fit_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LIMIT", 10_000)
    call = {"device": "cpu", "dtype": "float32", "layout": "dense", "heads": 1, "kv_heads": 1, "batch": 1}
    fields = {"kernel": "flash", "direction": "forward", "with_backward": False, "count": 1}
    sizes = ({"dim": 8, "value_dim": 8, "queries": [n], "keys": [n]} for n in range(1, 501))
    joined = recording.join(("recorded", fields | {"call": call | each}) for each in sizes)
    recording.write(joined, tmp_path / "calls.json")
    assert 5_000 < (tmp_path / "calls.json").stat().st_size <= 10_000
    assert len(joined.calls) + sum(joined.left_out.values()) == 500


def test_a_rank_that_starts_a_world_of_its_own_is_still_a_rank(run):
    child = f"import os, sys; os.system(f'WORLD_SIZE=1 {{sys.executable}} call.py'); {CALL}"
    script = f"""echo '{CALL}' >call.py; export WORLD_SIZE=2; RANK=0 $0 -c "{child}"; RANK=1 $0 -c 0"""
    done = run("--expect", "fa2", "--", "sh", "-c", script, sys.executable)
    assert "it was not witnessed in rank 1 of 2\n" in done.stderr
