"""The text of a first matrix."""

from collections.abc import Mapping
from typing import Any

import yaml

_INTRODUCTION = """\
# Which tests run on which GPU, each suite with one FlashAttention generation.
# `attn-qa check` checks this file, and `attn-qa schema` describes every field.
# After a change, run `attn-qa lock` and `attn-qa workflow`.
"""
_COMMENTS = {
    "architectures": "# `runner` is `none`, or a CI runner's labels, such as [self-hosted, h100].\n",
    "environments": "# Each is one venv, with the packages of its `uv_lock`, or else of envs/NAME.in.\n",
    "suites": "# Each is a nox target. `directions: [forward, backward]` requires backward calls too.\n",
}


def without_empty(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if value}


def matrix_text(sections: Mapping[str, Any]) -> str:
    parts = [_COMMENTS.get(name, "") + _dump({name: value}) for name, value in sections.items()]
    return _INTRODUCTION + "\n".join(parts)


class _Dumper(yaml.SafeDumper):
    """Lists of words stay on one line, and only a long one becomes an alias."""

    def ignore_aliases(self, data: Any) -> bool:
        return not isinstance(data, list) or len(data) < 10


def _represent_list(dumper: _Dumper, items: list[Any]) -> yaml.SequenceNode:
    is_short = len(str(items)) < 100 or items[0] in ("torchrun", "python")
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_short)


_Dumper.add_representer(list, _represent_list)


def _dump(data: dict[str, Any]) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)
