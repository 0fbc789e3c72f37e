"""Faults of the machine and the network, staged with real processes."""

import contextlib
import shlex
import socket
import subprocess

import psutil
import pytest
import tiny_wheels
from tiny_project import evaluate


@pytest.fixture
def locked(project):
    project.wheel("alpha", files={"alpha/__init__.py": "VALUE = 1", "alpha/data": "0" * 2**21})
    project.lock("alpha")
    return project


@pytest.fixture
def silent_index():
    """It accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(120)
        yield server, f"http://127.0.0.1:{server.getsockname()[1]}/simple"


def test_a_build_that_is_killed_leaves_no_process_and_is_done_again(locked, silent_index, capsys):
    server, address = silent_index
    locked.use_index(address)
    with locked.start_preparing() as run, contextlib.closing(server.accept()[0]):
        installers = psutil.Process(run.pid).children(recursive=True)
        run.kill()
        assert installers
        _, alive = psutil.wait_procs(installers, timeout=2)
        assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    locked.set(ATTN_QA_WHEELHOUSE=locked.wheels)
    assert evaluate(locked.prepare(), "load('alpha').VALUE") == 1
    assert "its last build did not finish" in capsys.readouterr().err


def test_two_runs_at_once_build_once_and_hold_the_venv_together(locked):
    with locked.start_preparing() as first, locked.start_preparing() as second:
        assert sorted(run.stdout.readline() for run in (first, second)) == ["built\n", "reused\n"]
    assert (first.returncode, second.returncode) == (0, 0)


def test_a_rebuild_waits_for_the_suite_that_uses_the_venv(locked):
    venv = locked.prepare()
    locked.wheel("beta")
    with locked.start_preparing() as user:
        assert user.stdout.readline() == "reused\n"
        locked.lock("beta")
        with locked.start_preparing() as rebuilder:
            assert rebuilder.stderr.readline() == "Waiting for the suites that use main to end.\n"
            assert evaluate(venv, "load('alpha').VALUE") == 1
            user.stdin.close()
            assert rebuilder.stdout.readline() == "built\n"


def test_a_full_disk_is_named_and_the_next_run_recovers(locked):
    disk = locked.folder / "disk"
    disk.mkdir()
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    small = f"mount -t tmpfs -o size=512k tmpfs {shlex.quote(str(disk))}"
    if subprocess.run([*mount, small], capture_output=True).returncode:
        pytest.skip("cannot mount a small disk without user namespaces")
    locked.set(ATTN_QA_HOME=disk)
    grow = f"mount -t tmpfs -o remount,size=16m tmpfs {shlex.quote(str(disk))}"
    with locked.start_preparing(*mount, f'{small} && ! "$@" && {grow} && "$@"', "sh") as run:
        output, errors = run.communicate()
    assert "No space left on device" in errors
    assert "Traceback" not in errors
    assert (run.returncode, output) == (0, "built\n")


@pytest.mark.parametrize("served", [False, True])
def test_a_wheel_with_the_wrong_hash_is_refused(locked, served):
    locked.wheel("alpha", files={"alpha/__init__.py": "VALUE = 2"})
    locked.set(UV_CACHE_DIR=locked.folder / "empty")  # Or uv would take the right wheel from its cache.
    with tiny_wheels.serve_index(locked.wheels) as address:
        if served:
            locked.use_index(address)
        message = locked.broken()
    assert "Hash mismatch for `alpha==1.0`" in message
    assert "command: " in message


def test_an_index_that_does_not_answer_is_named(locked, silent_index):
    _, address = silent_index
    before = locked.lock_file.read_bytes()
    locked.use_index(address)
    locked.set(UV_HTTP_TIMEOUT=1, UV_HTTP_RETRIES=0)
    for message in (locked.broken(), locked.fails("lock", "--upgrade")):
        assert f"{address}/alpha/" in message
        assert "timed out" in message
    assert locked.lock_file.read_bytes() == before
    locked.succeeds("lock", "--check")


def test_a_home_that_cannot_be_made_is_named(locked):
    locked.set(ATTN_QA_HOME=locked.lock_file / "home")
    assert "Not a directory" in locked.broken()
