import itertools
import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from attn_qa import files

SAMPLES = {
    files.RESULT: (Path(__file__).parents[1] / "released/v0_1/result.json").read_text(),
    files.REPORT: '{"version": 1, "command": [], "exit_status": 0, "problems": [], "kernels": []}',
    files.RECORDING: '{"version": 1, "left_out": {}, "calls": []}',
    files.JUNIT: "<?xml version='1.0' encoding='utf-8'?>\n<testsuites />",
    files.MATRIX: "version: 1\nsuites:\n  a: {}\n",
}
OTHERS = ["import torch\n", '{"version": 1, "command": "make"}', "[1, 2]", "\0\1", "<svg/>"]


def python(code, **options):
    prelude = "from pathlib import Path; from attn_qa import files\n"
    return subprocess.run([sys.executable, "-c", prelude + code], check=False, **options)


@pytest.mark.parametrize("kind", SAMPLES, ids=lambda kind: kind.name)
def test_only_a_file_of_the_same_kind_or_an_empty_one_is_replaced_or_deleted(tmp_path, kind):
    path = tmp_path / "file"
    for other in [*OTHERS, *(text for each, text in SAMPLES.items() if each != kind)]:
        path.write_text(other)
        with pytest.raises(files.FileError, match=f"is not {kind.name}"):
            files.check_writable(path, kind)
        with pytest.raises(files.FileError, match="would be lost"):
            files.write(path, SAMPLES[kind], kind)
        files.delete(path, kind)
        assert path.read_text() == other
    for same in ("", SAMPLES[kind] + "\n", SAMPLES[kind][:-2]):
        path.write_text(same)
        files.check_writable(path, kind)
        assert path.read_text() == same
        files.write(path, SAMPLES[kind], kind)
        assert path.read_text() == SAMPLES[kind]
    files.delete(path, kind)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("nameless_drafts", [True, False])
def test_a_full_disk_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch, nameless_drafts):
    if not nameless_drafts:
        monkeypatch.delattr(os, "O_TMPFILE")
    files.write(path := tmp_path / "file", "old", files.OWN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(files.FileError, match=f"cannot write {path}: File too large"):
            files.write(path, "new" * 100, files.OWN)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (os.listdir(tmp_path), path.read_text()) == (["file"], "old")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_in_the_middle_leaves_the_old_file_and_no_draft(tmp_path, number):
    (tmp_path / "file").write_text("old")
    code = f"import os; os.fsync = lambda _: os.kill(os.getpid(), {int(number)})\n"
    done = python(code + "files.write(Path('file'), 'new', files.OWN)", cwd=tmp_path, capture_output=True)
    assert done.returncode == -number
    assert (os.listdir(tmp_path), (tmp_path / "file").read_text()) == (["file"], "old")


def test_a_link_and_a_mode_are_kept(tmp_path):
    link, real = tmp_path / "link", tmp_path / "real"
    link.symlink_to("real")
    files.write(link, "old", files.OWN)
    real.chmod(0o640)
    files.write(link, "new", files.OWN)
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (True, "new", 0o640)


def test_a_fifo_and_a_device_are_written_and_stay(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    (null := tmp_path / "null").symlink_to(os.devnull)
    for path, action in itertools.product((fifo, null), (files.check_writable, files.delete)):
        action(path, files.REPORT)
    writer = threading.Thread(target=files.write, args=(fifo, "text", files.REPORT))
    writer.start()
    assert fifo.read_text() == "text"
    writer.join()
    files.write(null, "text", files.REPORT)
    assert (fifo.is_fifo(), null.is_char_device()) == (True, True)


def test_stdout_that_leads_to_a_file_is_added_to(tmp_path):
    (log := tmp_path / "log").write_text("before\n")
    code = "out = Path('/dev/stdout'); files.delete(out, files.OWN); files.write(out, 'ours', files.REPORT)"
    with log.open("a") as output:
        python(code, stdout=output)
    assert log.read_text() == "before\nours"


@pytest.mark.parametrize(("name", "cause"), [(".", "is a folder"), ("file/below", "Not a directory")])
def test_a_path_that_cannot_be_written_is_named_beforehand(tmp_path, name, cause):
    (tmp_path / "file").touch()
    with pytest.raises(files.FileError, match=cause):
        files.check_writable(tmp_path / name, files.REPORT)


def test_what_is_past_the_limit_is_neither_read_nor_written(tmp_path):
    with pytest.raises(files.FileError, match="limit of 20 MB for a recording"):
        files.read(Path("/dev/zero"), files.RECORDING)
    with pytest.raises(files.FileError, match="limit of 1 MB for a matrix"):
        files.write(tmp_path / "matrix.yaml", "#" * 1_000_001, files.MATRIX)
    assert not os.listdir(tmp_path)
