import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from ci_project import commit_all

from attn_qa import process
from attn_qa.errors import QaError
from attn_qa.results import read_result

# A child in a session of its own, whose own child it abandons.
STRAYS = """
import subprocess, sys, time
def start_strays():
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
    abandon = f"from subprocess import *; print(Popen({sleeper}, stdout=DEVNULL, start_new_session=True).pid)"
    orphan = int(subprocess.check_output([sys.executable, "-c", abandon]))
    child = subprocess.Popen(sleeper, start_new_session=True, env={})
    with open("partial", "w") as file:
        print(os.getpid(), child.pid, orphan, file=file)
    os.rename("partial", "pids")
def test_hang():
    start_strays()
    time.sleep(600)
"""


def wait_for_pids(project, nox):
    while not (project.root / "pids").exists():
        assert nox.poll() is None, nox.communicate()[0]
        time.sleep(0.02)
    return [int(pid) for pid in (project.root / "pids").read_text().split()]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def supervising(script, folder, options):
    """Another Python, which runs a shell script with `process.run` and prints how it ended."""
    call = f"process.run(['sh', '-c', {script!r}], title='script', check=False, {options})"
    command = [sys.executable, "-c", f"from attn_qa import process; print({call}.ending)"]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, start_new_session=True)


def alive(pids):
    pids = set(pids)
    processes = psutil.process_iter(["status"])
    return [p.pid for p in processes if p.pid in pids and p.info["status"] != psutil.STATUS_ZOMBIE]


def test_a_hung_test_times_out_and_leaves_no_process(project):
    project.tests(STRAYS)
    for timeout in (3, 15, 60):  # On a busy machine the first may end before the test has started.
        project.suite(timeout=timeout)
        run = project.nox()
        if (project.root / "pids").exists():
            break
    result = run.ended("failed", "timed out in tests/test_it.py::test_hang", f"timeout is {timeout} s")
    assert [failure.file for failure in result.failures] == ["tests/test_it.py"]
    assert alive(wait_for_pids(project, None)) == []


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT], ids=lambda number: number.name
)
def test_a_signal_fails_the_suite_and_leaves_no_process(project, number):
    project.tests(STRAYS)
    nox = project.start("nox", "-s", "suite")
    pids = wait_for_pids(project, nox)
    nox.send_signal(number)
    project.wait(nox).ended("failed", f"interrupted by {number.name}")
    assert alive(pids) == []


def test_neither_a_process_nor_an_earlier_pass_outlives_a_run_that_is_killed(project):
    project.tests("def test_fine(): pass")
    project.nox().passed()
    project.tests(STRAYS)
    nox = project.start("nox", "-s", "suite")
    pids = wait_for_pids(project, nox)
    nox.kill()
    assert project.wait(nox).result is None
    assert not (project.results / "suite.cpu.xml").exists()
    wait_until(lambda: not alive(pids))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGUSR1], ids=lambda number: number.name)
def test_a_signal_to_the_whole_group_leaves_no_child_of_a_talkative_command(tmp_path, number):
    script = "setsid env -i sleep 600 & echo $$ $! > partial; mv partial pids; while echo more; do :; done"
    with supervising(script, tmp_path, "echo=False") as supervisor:
        wait_until((tmp_path / "pids").exists)
        os.killpg(supervisor.pid, number)
    wait_until(lambda: not alive(map(int, (tmp_path / "pids").read_text().split())))


def test_a_stalled_reader_does_not_hold_up_the_timeout(tmp_path):
    script = "seq 100000; echo $$ > partial; mv partial pids; sleep 600"
    with supervising(script, tmp_path, "echo=True, timeout=2") as supervisor:
        wait_until((tmp_path / "pids").exists)
        wait_until(lambda: not alive([int((tmp_path / "pids").read_text())]))
        *lines, ending = supervisor.stdout.read().splitlines()
    assert list(map(int, lines)) == list(range(1, 100001))
    assert ending.startswith(b"timed out")


def test_a_stalled_reader_of_progress_does_not_either(monkeypatch):
    monkeypatch.setattr(process, "PROGRESS_SECONDS", 0)
    reader, writer = os.pipe()
    with open(reader), open(writer, "w") as stalled, contextlib.redirect_stderr(stalled):
        assert process.run(["yes"], title="x" * 2000, timeout=0.5, check=False).timed_out


def test_a_reader_that_leaves_does_not_stop_the_command(tmp_path):
    with supervising("seq 100000; touch done", tmp_path, "echo=True") as supervisor:
        supervisor.stdout.close()
    assert supervisor.returncode == 0
    assert (tmp_path / "done").exists()


def test_text_that_the_encoding_lacks_is_escaped(project):
    project.tests("def test_it():\n    print('\\u6ce8\\u610f')\n    pytest.skip('\\u529b')")
    project.suite(args=["-s"])
    run = project.nox(PYTHONIOENCODING="latin-1")
    assert run.result.skip_reasons == {"\u529b": 1}
    assert "Traceback" not in run.output
    assert r"\u6ce8\u610f" in run.output
    gate = project.wait(
        project.start("attn_qa", "gate", ".nox/results", "--commit=a", PYTHONIOENCODING="ascii")
    )
    assert "Traceback" not in gate.output
    assert r"\u529b" in gate.output


def test_a_command_that_cannot_start_is_named_and_leaves_no_watchdog():
    before = psutil.Process().children()
    with pytest.raises(QaError, match="cannot start no-such-program"):
        process.run(["no-such-program"], title="starting")
    process.run(["true"], title="starting")
    assert psutil.Process().children() == before


def test_a_command_that_succeeds_leaves_nothing_behind_either():
    finished = process.run(["sh", "-c", "setsid sleep 600 & echo $!"], title="start")
    assert alive([int(finished.output)]) == []


def test_a_failure_gives_the_tail_the_command_and_the_log(tmp_path):
    command = [sys.executable, "-c", "print(*range(100), sep='\\n'); raise SystemExit(3)"]
    with pytest.raises(process.CommandFailed) as raised:
        process.run(command, title="counting", log=tmp_path / "log")
    lines = str(raised.value).splitlines()
    assert lines[:2] == ["counting exited with status 3:", "70"]
    assert lines[-2].startswith(f"command: {sys.executable} -c")
    assert (tmp_path / "log").read_text().splitlines()[1:] == [str(number) for number in range(100)]


def test_a_long_command_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(process, "PROGRESS_SECONDS", 0)
    process.run(["sh", "-c", "echo object 1 of 73; sleep 0.5"], title="building")
    assert "object 1 of 73" in capsys.readouterr().err


def test_a_failure_does_not_repeat_an_index_password():
    with pytest.raises(process.CommandFailed) as raised:
        process.run(["false", "--index-url=https://me:secret@mirror.invalid/simple"], title="fetching")
    assert "secret" not in str(raised.value)
    assert "https://****@mirror.invalid/simple" in str(raised.value)


def test_a_character_that_arrives_in_two_parts_is_echoed_whole(capsys):
    process.run(["sh", "-c", r"printf '\303'; sleep 0.2; printf '\251'"], title="printing", echo=True)
    assert capsys.readouterr().out == "é"


def test_a_runner_that_cancels_a_job_finds_every_process_by_its_variable(project):
    project.tests(STRAYS.replace(", env={}", ""))
    nox = project.start("nox", "-s", "suite", RUNNER_TRACKING_ID=f"job-{os.getpid()}")
    pids = wait_for_pids(project, nox)
    marks = [psutil.Process(pid).environ().get("RUNNER_TRACKING_ID") for pid in pids]
    nox.terminate()
    project.wait(nox)
    assert marks == [f"job-{os.getpid()}"] * 3


MEETING = """
import time
def test_it():
    role = os.environ["ROLE"]
    open(role, "w").close()
    while not os.path.exists(f"{role} may end"):
        time.sleep(0.02)
    assert role == "passes", "the wrong answer"
"""


@pytest.mark.parametrize("order", [("fails", "passes"), ("passes", "fails")], ids=" first, ".join)
def test_of_two_runs_at_once_the_failure_survives_the_later_pass(project, order):
    project.tests(MEETING)
    project.matrix["pass_variables"] = ["ROLE"]
    project.suite()
    project.write(".gitignore", "passes*\nfails*")
    commit_all(project.root)
    runs = {}
    for role in order:
        runs[role] = project.start("nox", "-s", "suite", ROLE=role)
        wait_until((project.root / role).exists)
    for role in ("fails", "passes"):
        project.write(f"{role} may end", "")
        assert project.wait(runs[role]).code == (role == "fails")
    logs = {read_result(path).status: path.with_suffix(".log") for path in project.results.glob("*.json")}
    assert "AssertionError: the wrong answer" in logs["failed"].read_text()
    assert "the wrong answer" not in logs["passed"].read_text()
    gate = project.gate()
    assert (gate.code, "another run of this job failed meanwhile" in gate.output) == (1, True)

    project.nox(ROLE="passes").passed()
    assert {path.stem for path in project.results.iterdir()} == {"suite.cpu"}
