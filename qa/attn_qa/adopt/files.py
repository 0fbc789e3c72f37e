"""The text of a first matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from attn_qa.adopt.environments import Draft
from attn_qa.adopt.sources import Sources, TestFile
from attn_qa.adopt.stack import OWN_PYTHON, Stack
from attn_qa.matrix import Generation
from attn_qa.model.suite import ALWAYS

_INTRODUCTION = """\
# Which tests run on which GPU, each suite with one FlashAttention generation.
# `attn-qa check` checks this file, and `attn-qa schema` describes every field.
# After a change, run `attn-qa lock` and `attn-qa workflow`.
"""
_COMMENTS = {
    "architectures": "# `runner` is `none`, or a CI runner's labels, such as [self-hosted, h100].\n",
    "environments": "# Each is one venv. Its packages are in envs/NAME.in, and `attn-qa lock` pins them.\n",
    "suites": "# Each is a nox target. `directions: [forward, backward]` requires backward calls too.\n",
}


@dataclass(frozen=True)
class Kind:
    environment: str
    suite: str
    architecture: str
    capability: str | None


KINDS: dict[Generation, Kind] = {
    "none": Kind("cpu", "l0_cpu", "cpu", None),
    "fa2": Kind("fa2", "l0_fa2", "sm80_up", ">=8.0"),
    "fa3": Kind("fa3", "l3_fa3", "sm90", "==9.0"),
    "fa4": Kind("fa4", "l3_fa4", "sm90_up", ">=9.0"),
}


def share_tests(sources: Sources, generations: Sequence[Generation]) -> dict[Generation, list[str]]:
    """Give every test file to a suite: those of the generations that it imports, or else the CPU's."""
    kernels: list[Generation] = [generation for generation in generations if generation != "none"]

    def owners(test: TestFile) -> Sequence[Generation]:
        if not kernels or not (test.generations or test.mentions_cuda):
            return ["none"]
        return [generation for generation in kernels if generation in test.generations] or kernels

    shares: dict[Generation, list[str]] = {}
    for generation in KINDS:
        files = [str(test.path) for test in sources.tests if generation in owners(test)]
        # A suite on a GPU can run the CPU's tests too. Owning the folders, it also owns future files.
        alone = list(kernels or ["none"]) == [generation]
        if alone or (generation in kernels and len(files) in (0, len(sources.tests))):
            shares[generation] = list(sources.test_folders)
        elif files:
            shares[generation] = files
    return shares


def matrix_text(
    stack: Stack,
    sources: Sources,
    shares: dict[Generation, list[str]],
    drafts: dict[Generation, Draft],
    *,
    runner: Sequence[str],
    install: Sequence[str],
) -> str:
    kinds = [KINDS[generation] for generation in shares]
    ci_python = OWN_PYTHON if stack.python == "3.10" else stack.python  # attn-qa itself needs 3.11.
    sections: dict[str, Any] = {
        "version": 1,
        "architectures": {kind.architecture: _architecture(kind, runner) for kind in kinds},
        "environments": {KINDS[generation].environment: each.record for generation, each in drafts.items()},
        "suites": {KINDS[name].suite: _suite(stack, KINDS[name], tests) for name, tests in shares.items()},
        "test_folders": [folder for folder in sources.test_folders if not folder.endswith(".py")],
        "ci": {"install": list(install), "python": ci_python},
    }
    parts = [_COMMENTS.get(name, "") + _dump({name: value}) for name, value in sections.items()]
    return _INTRODUCTION + "\n".join(parts)


def _architecture(kind: Kind, runner: Sequence[str]) -> dict[str, Any]:
    return (
        {"capability": kind.capability, "runner": list(dict.fromkeys(runner)) or "none"}
        if kind.capability
        else {}
    )


def _suite(stack: Stack, kind: Kind, tests: list[str]) -> dict[str, Any]:
    suite: dict[str, Any] = {
        "level": kind.suite[:2].upper(),
        "environment": kind.environment,
        "architectures": [kind.architecture],
        "tests": tests,
    }
    if not stack.project.installable:
        suite["args"] = ["-o", "pythonpath=. src"]
    if kind.capability:
        suite |= {"when": list(ALWAYS), "canary": True}
    return suite


class _Dumper(yaml.SafeDumper):
    """Lists of words stay on one line."""


def _represent_list(dumper: _Dumper, items: list[Any]) -> yaml.SequenceNode:
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=len(str(items)) < 100)


_Dumper.add_representer(list, _represent_list)


def _dump(data: dict[str, Any]) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)
