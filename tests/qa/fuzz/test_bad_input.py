import pytest

from attn_qa.cli import main
from attn_qa.errors import QaError
from attn_qa.matrix import loads

MATRIX = """
version: 1
architectures: {cpu: {}, gpu: {capability: ">=8.0"}}
environments: {env: {generation: none}}
suites:
  search: {level: L0, environment: env, architectures: [cpu], %s}
"""


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("fuzz: 60", "no kernel to search"),
        ("fuzz: 60, witness: [te]", "te cannot be searched"),
        ("fuzz: 60, witness: [cudnn]", "only on a GPU"),
        ("fuzz: 60, witness: [flash], tests: [tests]", "either it or `fuzz`"),
        ("fuzz: 1800, witness: [flash]", "fewer seconds than its timeout"),
        ("tests: [tests], allowed_faults: [hidden-rows]", "expected `fuzz` too"),
    ],
)
def test_a_suite_that_cannot_search_is_refused(fields, message):
    with pytest.raises(QaError, match=message):
        loads(MATRIX % fields)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fa5"], "fa5 cannot be searched"),
        (["fa3", "--device", "cpu"], "fa3 needs a GPU"),
        (["--seconds", "nan"], "--seconds is nan"),
        (["--workers", "0"], "--workers is 0"),
        (["--python", "absent"], "absent is no executable file"),
        (["--json", "train.py"], "would be lost"),
        (["--save-faults", "train.py"], "expected a folder"),
        (["--workload", "train.py"], "expected a file from `attn-qa run --record`"),
    ],
)
def test_bad_arguments_are_named_and_lose_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("print(1)\n")
    assert main(["fuzz", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert (tmp_path / "train.py").read_text() == "print(1)\n"


def test_a_python_without_torch_is_no_pass(tmp_path, capsys):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\necho \"ModuleNotFoundError: No module named 'torch'\" >&2; exit 1\n")
    python.chmod(0o755)
    assert main(["fuzz", "math", "--device", "cpu", "--python", str(python)]) == 1
    assert "math cannot be searched: its process ended with exit status 1: Module" in capsys.readouterr().out
