"""No file is lost, none is read without limit, and no secret is kept."""

import json
import os
import stat
from pathlib import Path

import pytest

from attn import cli, files
from attn.bench import commands, imports, measure, tune
from attn.bench.records import Case, Machine, Outcome, Results
from attn.masking import masked
from attn.selection import rankings

RELEASED = Path(__file__).parents[1] / "api" / "released" / "bench.json"
ANY = files.Kind("a file", lambda content: True)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(commands, "supervise", lambda *_: pytest.fail("it began to measure"))


@pytest.mark.usefixtures("no_work")
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.json", '{"version": 1, "rate": 0.1}'),
        ("train.json", '{"version": 1, "profiles": []}'),
        ("train.md", "### With care\n\nMy notes.\n"),
        ("train.svg", "<svg><text>Loss</text></svg>"),
    ],
)
def test_a_file_of_another_kind_is_refused_before_any_work(name, content, capsys):
    Path(name).write_text(content)
    assert cli.main(["bench", "--device=cpu", "--output=train"]) == 2
    assert f"{name} exists, and is not" in capsys.readouterr().err
    if name != "train.json":
        assert cli.main(["bench", "--report", str(RELEASED), "--output=train"]) == 2
    assert {path.name: path.read_text() for path in Path().iterdir()} == {name: content}


@pytest.mark.usefixtures("no_work")
@pytest.mark.parametrize("name", ["uv", "uv.lock"])
def test_tuning_empties_no_file_of_another_kind(name, monkeypatch):
    Path(name).write_text("version = 1")
    monkeypatch.setenv("ATTN_TUNING_FILE", "uv")
    assert cli.main(["tune"]) == 2
    assert Path(name).read_text() == "version = 1"


def test_its_own_files_are_replaced():
    for runs in (2, 1, 1):
        assert cli.main(["bench", "--output=run", "--report", *[str(RELEASED)] * runs]) == 0
        assert Path("run.md").read_text().count("### With") == runs
    for note in ("first", "second"):
        tune.store(Path("run.json"), Results(1, "attn bench", 2, Machine("CPU", None, {}), [note]))
    assert rankings.read(Path("run.json"), Results).notes == ["second"]


def test_a_link_is_followed_and_the_mode_is_kept():
    Path("target").write_text("old")
    Path("target").chmod(0o640)
    Path("link").symlink_to("target")
    files.write(Path("link"), b"new", ANY)
    assert Path("link").is_symlink()
    assert (Path("target").read_text(), stat.S_IMODE(Path("target").stat().st_mode)) == ("new", 0o640)


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda name: os.symlink(name, name)])
def test_only_a_plain_file_is_replaced(make):
    make("odd")
    with pytest.raises(files.BadFile, match="odd exists"):
        files.write(Path("odd"), b"new", ANY)


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    Path("kept").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left on device: 'kept'"):
        files.write(Path("kept"), b"new", ANY)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"kept": "old"}


@pytest.mark.usefixtures("no_work")
@pytest.mark.parametrize(
    "arguments", [["bench", "--report=big"], ["bench", "--workload=big"], ["tune"]], ids=str
)
def test_a_file_that_is_too_large_is_refused_with_the_limit(arguments, capsys, monkeypatch):
    with open("big", "wb") as file:
        file.truncate(2**33)
    monkeypatch.setenv("ATTN_TUNING_FILE", "big")
    assert cli.main(arguments) == 2
    assert "big: it is larger than 20 MiB" in capsys.readouterr().err


def test_a_small_recording_of_a_huge_batch_is_refused(capsys):
    call = {"device": "cpu", "layout": "packed", "batch": 10**10, "queries": [1], "keys": [1], "forward": 1}
    Path("calls.json").write_text(json.dumps({"version": 1, "calls": [call]}))
    assert cli.main(["bench", "--workload=calls.json"]) == 2
    assert "over 16,777,216 sequences" in capsys.readouterr().err


def fail_with_a_secret(settings, progress, send):
    send(Machine("CPU", None, {}))
    failed = Outcome(failed=f"\x1b[2J no access with {os.environ['HF_TOKEN']}")
    send(Case("a", False, False, 1, small=True, outcomes={"attn": Outcome(1), "fa3": failed}))


def test_no_secret_or_escape_code_is_printed_or_stored(monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    monkeypatch.setattr(measure, "measure", fail_with_a_secret)
    monkeypatch.setattr(imports, "measure", lambda: None)
    assert (
        cli.main(["bench", "--device=cpu", "--output=run", "--note=from https://me:hunter2@a.invalid"]) == 1
    )
    for text in (capsys.readouterr().out, Path("run.json").read_text(), Path("run.md").read_text()):
        assert "x1b[2J no access with ****" in text
        assert not any(secret in text for secret in ("hf_abc", "hunter2", "\x1b", "u001b"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "train.py --hf-token=abc --api-key def --epochs 3",
            "train.py --hf-token=**** --api-key **** --epochs 3",
        ),
        ("PGPASSWORD='a b' psql", "PGPASSWORD=**** psql"),
        (
            "--url=https://a.invalid/x?X-Amz-Signature=abc&page=2",
            "--url=https://a.invalid/x?X-Amz-Signature=****&page=2",
        ),
        ("git+https://ghp_abc@a.invalid/x.git@1f2e", "git+https://****@a.invalid/x.git@1f2e"),
        ("401 for open/sesame, or open%2Fsesame", "401 for ****, or ****"),
        ("only its second line: bbbbbbbb", "only its second line: ****"),
        ("\x1b]0;title\x07\x9b\rover", r"\x1b]0;title\x07\x9b\rover"),
        ("git+ssh://git@a.invalid/x.git", None),
        ("--shape=keys=20,key_lengths=3+4 --max-tokens 409600 /run/agent.sock false", None),
    ],
)
def test_what_is_masked(text, expected, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:open%2Fsesame@a.invalid/simple")
    monkeypatch.setenv("DEPLOY_KEY", "aaaaaaaa\nbbbbbbbb")
    monkeypatch.setenv("MAX_TOKENS", "409600")
    monkeypatch.setenv("SSH_AUTH_SOCK", "/run/agent.sock")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    assert masked(text) == masked(masked(text)) == (expected or text)
