"""What a suite or a command stores and prints holds no secret, and no code that steers a terminal."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_wheels
import yaml

from attn_qa import cli, process
from attn_qa.compare import worker
from attn_qa.results import read_result

SECRETS = {
    "declared": "Zq8mW3xKp0Lr7Tn5Vb2Yc9Hd4Fg6Js1A",
    "passed on": "hf_uIoPaSdFgHjKlZxCvBnMqWeRtY",
    "in the matrix": "k3y-9f8e7d6c5b4a39281706",
    "argument": "arg-0a1b2c3d4e5f6a7b8c9d",
    "after the dashes": "late-5t4r3e2w1q0p9o8i7u",
}
TESTS = """
import os, sys, pytest

def download(name, token):
    print(token, os.environ["HF_TOKEN"], os.environ["WANDB_API_KEY"], sys.argv)
    assert token == "another"

def test_download():
    download("model", os.environ["LICENCE"])

def test_skipped():
    pytest.skip("\\x1b[2Jno " + os.environ["LICENCE"])
"""


def leaks(text):
    pieces = (secret[at : at + 8] for secret in SECRETS.values() for at in range(len(secret) - 7))
    return [piece for piece in pieces if piece in text]


def test_a_failing_suite_shows_and_stores_no_secret(project):
    tiny_wheels.pytest_wheelhouse(project.wheels)
    project.configure(variables={"WANDB_API_KEY": SECRETS["in the matrix"]})
    matrix = yaml.safe_load(Path("matrix.yaml").read_text())
    matrix["suites"]["suite"]["args"] = ["-rs", "--hf-token", SECRETS["argument"]]
    matrix |= {"pass_variables": ["HF_*"], "ci": {"secrets": {"LICENCE": ["suite"], "ODD": ["suite"]}}}
    project.write("matrix.yaml", yaml.safe_dump(matrix))
    project.write("noxfile.py", "import attn_qa\nattn_qa.register()\n")
    options = "def pytest_addoption(parser): parser.addoption('--hf-token'), parser.addoption('--password')"
    project.write("tests/conftest.py", options)
    project.write("tests/test_it.py", TESTS)
    project.lock("pytest")
    (temporary := project.folder / "a:b ü").mkdir()
    project.set(LICENCE=SECRETS["declared"], HF_TOKEN=SECRETS["passed on"], ODD="cpu", TMPDIR=temporary)
    command = [sys.executable, "-m", "nox", "-s", "suite", "--", f"--password={SECRETS['after the dashes']}"]
    shown = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    stored = Path(".nox/results/suite.cpu.json")
    result = read_result(stored)
    assert (result.architecture, result.counts.failed, result.counts.skipped) == ("cpu", 1, 1), shown
    assert "token = '****'" in shown
    assert "\\x1b[2Jno ****" in shown
    assert "\x1b" not in shown
    for text in (shown, *(stored.with_suffix(suffix).read_text() for suffix in (".json", ".xml", ".log"))):
        assert not leaks(text)


def test_the_gate_masks_a_result_before_it_clips_and_escapes_it(ci, monkeypatch):
    secret = SECRETS["passed on"]
    failure = {"test": "test_\x1b[2J", "message": "x" * 995 + secret + "x" * 2000, "file": "a.py", "line": 1}
    ci.result("l0", "cpu", status="failed", reasons=[f"got {secret}"], failures=[failure])
    monkeypatch.setenv("HF_TOKEN", secret)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    shown = ci.gate("--summary", "summary.md").failed("::error ")
    for text in (shown, Path("summary.md").read_text()):
        assert "got ****" in text
        assert secret[:5] not in text
        assert "\x1b" not in text


def test_an_awkward_secret_changes_no_verdict_and_no_generated_file(ci, monkeypatch):
    ci.matrix["ci"]["secrets"] = {name: ["l0"] for name in "ABCDE"}
    ci.matrix["suites"]["l0"]["allowed_skips"] = ["needs network"]
    ci.commit()
    before = ci.run("plan", "--json").succeeded()
    ci.run("table").succeeded()
    for name, value in zip("ABCDE", ["1", "network", "passed", ci.head, "pull request"], strict=True):
        monkeypatch.setenv(name, value)
    ci.result("l0", "cpu", skip_reasons={"needs network": 1})
    ci.gate().succeeded()
    ci.run("table", "--check").succeeded()
    assert json.loads(ci.run("plan", "--json").succeeded()) == json.loads(before)


def test_a_refusal_of_the_matrix_or_the_arguments_is_masked(ci, capsys):
    ci.matrix["suites"]["l0"]["args"] = f"--hf-token={SECRETS['argument']}"
    ci.matrix["suites"]["l0"]["\x1b[2J"] = 1
    ci.save()
    ci.run("check").failed("found '--hf-token=****'", "\\x1b[2J")
    with pytest.raises(SystemExit):
        cli.main(["check", "--password", SECRETS["declared"]])
    assert "--password ****" in capsys.readouterr().err


def test_any_print_inside_a_command_is_masked(ci, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRETS["passed on"])
    monkeypatch.setattr("attn_qa.commands.check.run", lambda _: print(SECRETS["passed on"], "\x07") or 0)
    assert ci.run("check").succeeded() == "**** \\x07\n"


def test_a_tool_that_fails_is_masked_in_its_error_and_its_log(tmp_path):
    script = f'printf %.9s "$API_TOKEN"; sleep 0.2; echo {SECRETS["declared"][9:]}; exit 1'
    with pytest.raises(process.CommandFailed) as raised:
        process.run(
            ["sh", "-c", script], title="tool", env={"API_TOKEN": SECRETS["declared"]}, log=tmp_path / "a"
        )
    assert not leaks(str(raised.value))
    assert (tmp_path / "a").read_text().endswith("log\n****\n")


def test_a_manifest_holds_no_credentials(project):
    project.configure(generation="fa2", external=[{"name": "flash-attn", "version": "2.8.3"}])
    wheel = tiny_wheels.build_wheel(project.root, "flash-attn", "2.8.3")
    origin = f"https://me:{SECRETS['declared']}@host.invalid/a?token={SECRETS['argument']}"
    project.succeeds("wheelhouse", "--adopt", wheel, "--origin", origin, "--complete", "--torch=2.11.0")
    (manifest,) = project.wheels.glob("*.json")
    assert json.loads(manifest.read_text())["origin"] == "https://host.invalid/a?token=****"


def test_colours_that_were_asked_for_are_echoed_and_no_other_code(capsys):
    process.run(["printf", "\x1b[32mok\x1b[0m\x1b[2J\x1b[8m"], title="", env={"FORCE_COLOR": "1"}, echo=True)
    assert capsys.readouterr().out == "\x1b[32mok\x1b[0m\\x1b[2J\\x1b[8m"


def test_a_replay_that_crashes_is_masked_in_its_reason_and_its_log(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "SERVER", "import os; exit('error: ' + os.environ['HF_TOKEN'])")
    target = worker.Target("main", Path(sys.executable), {"HF_TOKEN": SECRETS["passed on"]}, "none")
    with pytest.raises(worker.Lost, match=r"error: \*\*\*\*$"):
        worker.Worker(target, tmp_path, tmp_path / "main.log", 30).ask("start")
    assert (tmp_path / "main.log").read_text().endswith("error: ****\n")
