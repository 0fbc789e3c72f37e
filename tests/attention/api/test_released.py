"""What attn 0.1.0 stored still opens, and what it offered is still there. Never regenerate `released/`."""

import argparse
import importlib
import inspect
import json
from pathlib import Path

import pydantic
import pytest
import torch

from attn import cli
from attn.bench.records import Results
from attn.doctor.report import Report
from attn.selection import rankings

RELEASED = Path(__file__).parent / "released"
INTERFACE = json.loads((RELEASED / "interface.json").read_text())
REMOVED = {  # in 0.2.0, as CHANGELOG.md says
    "attn.backends.base:Backend.differentiates_itself",
    "attn.backends.base:Backend.reads_gradient_like_output",
}


def assert_holds(now, then, where="top level"):
    """Fields may have been added, but none lost or changed."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value, f"{where}.{key}")
    elif isinstance(then, list):
        for index, (one, other) in enumerate(zip(now, then, strict=True)):
            assert_holds(one, other, f"{where}.{index}")
    else:
        assert now == then, where


@pytest.mark.parametrize(("name", "kind"), [("tuning", rankings.TuningFile), ("bench", Results)])
def test_a_stored_measurement_opens_whole(name, kind):
    path = RELEASED / f"{name}.json"
    opened = pydantic.TypeAdapter(kind).dump_python(rankings.read(path, kind), mode="json")
    assert_holds(opened, json.loads(path.read_text()))


def test_stored_results_are_reported(capsys):
    assert cli.main(["bench", "--report", str(RELEASED / "bench.json")]) == 0
    assert {"small,", "tiny-packed,", "remark."} <= set(capsys.readouterr().out.split())


def test_a_stored_doctors_report_opens_whole():
    stored = json.loads((RELEASED / "doctor.json").read_text())
    given = {key: value for key, value in stored.items() if key not in Report.model_computed_fields}
    assert_holds(Report.model_validate(given).model_dump(mode="json"), stored)


def find(name):
    module, _, path = name.partition(":")
    found = importlib.import_module(module)
    for part in path.split("."):
        found = getattr(found, part)
    return found


def parameters(function):
    """Each as its name, its kind, and its default if it has one."""
    return [
        " ".join([each.name, each.kind.name, *[repr(each.default)] * (each.default is not each.empty)])
        for each in inspect.signature(function).parameters.values()
    ]


def test_every_name_is_still_there():
    assert set(INTERFACE["__all__"]) <= set(find("attn:__all__"))
    for name in set(INTERFACE["names"]) - REMOVED:
        find(name)


@pytest.mark.parametrize("name", sorted(REMOVED))
def test_what_nothing_consulted_is_gone(name):
    with pytest.raises(AttributeError):
        find(name)


@pytest.mark.parametrize("name", [name for name in INTERFACE["signatures"] if name not in REMOVED])
def test_a_signature_only_grows(name):
    then, now = INTERFACE["signatures"][name], parameters(find(name))
    positional = [each for each in then if "POSITIONAL" in each]
    assert now[: len(positional)] == positional
    assert set(then) <= set(now)
    required = [each for each in set(now) - set(then) if len(each.split()) == 2 and "VAR_" not in each]
    assert not required


def test_a_backend_need_define_nothing_more():
    assert find("attn.backends.base:Backend").__abstractmethods__ <= set(INTERFACE["abstract"])


@pytest.mark.parametrize("name", INTERFACE["operators"])
def test_an_operator_serves_programs_that_were_exported_with_it(name):
    importlib.import_module("attn.library")
    schema = getattr(torch.ops.attn, name).default._schema
    assert schema.is_backward_compatible_with(torch._C.parse_schema(INTERFACE["operators"][name]))


def flags(command, monkeypatch):
    seen = []

    def stop(parser, *_):
        seen.extend(flag for action in parser._actions for flag in action.option_strings)

    monkeypatch.setattr(argparse.ArgumentParser, "print_help", stop)
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    return seen


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_a_command_keeps_its_flags(command, monkeypatch):
    assert set(INTERFACE["flags"][command]) <= set(flags(command, monkeypatch))
