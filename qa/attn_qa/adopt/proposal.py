"""A first matrix, and its text."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

COMPILED = frozenset({"flash-attn", "flash-attn-3"})  # They go in after the lock, as `external` packages.
FA4_STACK = ("flash-attn-4", "nvidia-cutlass-dsl", "quack-kernels")
PYTORCH_INDEX = "https://download.pytorch.org/whl"
LEVELS = {"none": "L0", "fa2": "L0", "fa3": "L3", "fa4": "L3"}
OWN_PYTHON = f"3.{sys.version_info.minor}"

_INTRODUCTION = """\
# Which tests run on which GPU, each suite with one FlashAttention generation.
# `attn-qa check` checks this file, and `attn-qa schema` describes every field.
# After a change, run `attn-qa lock` and `attn-qa workflow`.
"""
_COMMENTS = {
    "architectures": "# `runner` is `none`, or a CI runner's labels, such as [self-hosted, h100].\n",
    "environments": "# Each is an `existing` Python, or a venv from a `uv_lock` or from envs/NAME.in.\n",
    "suites": "# Each is a nox target. `directions: [forward, backward]` requires backward calls too.\n",
}


def lines_text(lines: Sequence[str]) -> str:
    return "".join(f"{line}\n" for line in dict.fromkeys(lines))


def without_empty(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if value}


@dataclass
class Proposal:
    python: str
    architectures: dict[str, dict[str, Any]] = field(default_factory=dict)
    environments: dict[str, dict[str, Any]] = field(default_factory=dict)
    suites: dict[str, dict[str, Any]] = field(default_factory=dict)
    kernels: dict[str, dict[str, Any]] = field(default_factory=dict)
    test_folders: list[str] = field(default_factory=list)
    pass_variables: list[str] = field(default_factory=list)
    submodules: bool = False
    files: dict[str, str] = field(default_factory=dict)  # By their names in envs/.

    def text(self, runner: Sequence[str], container: str | None, install: Sequence[str]) -> str:
        """`runner` and `container` are the GPUs', or the CPU's where no suite needs a GPU."""
        on_gpus = any(self.architectures.values())
        machine = {"runner": list(dict.fromkeys(runner)) or "none" * on_gpus, "container": container}
        # attn-qa itself needs 3.11.
        python = OWN_PYTHON if self.python.startswith("3.10") else self.python
        sections = {
            "version": 1,
            "architectures": {
                name: record | without_empty(machine) if record or not on_gpus else record
                for name, record in self.architectures.items()
            },
            "environments": self.environments,
            "suites": self.suites,
            **without_empty({"kernels": self.kernels, "pass_variables": self.pass_variables}),
            "test_folders": self.test_folders,
            "ci": without_empty({"install": list(install), "python": python, "submodules": self.submodules}),
        }
        parts = [_COMMENTS.get(name, "") + _dump({name: value}) for name, value in sections.items()]
        return _INTRODUCTION + "\n".join(parts)


class _Dumper(yaml.SafeDumper):
    """Short lists stay on one line, and nothing becomes an alias."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_list(dumper: _Dumper, items: list[Any]) -> yaml.SequenceNode:
    is_short = len(str(items)) < 100
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_short)


_Dumper.add_representer(list, _represent_list)


def _dump(data: dict[str, Any]) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)
