"""Writing a workflow's YAML, so that the matrix's text stays text."""

import re
from dataclasses import dataclass
from typing import Any

import yaml

Mapping = dict[str, Any]


def literal(text: str) -> str:
    """Keep GitHub from evaluating an expression inside the matrix's text."""
    return text.replace("${{", "${{ '${{' }}")


def expression(text: str) -> str:
    return f"${{{{ {text} }}}}"


@dataclass(frozen=True)
class Shared:
    """A mapping that is written where it first stands, and by its name after that."""

    name: str
    content: Mapping


class _Dumper(yaml.SafeDumper):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.shared: dict[str, yaml.Node] = {}

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def generate_anchor(self, node: yaml.Node) -> str:
        return next(name for name, shared in self.shared.items() if shared is node)

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    # GitHub reads YAML 1.2, to which 1e3 and 0o7 are numbers. PyYAML would leave them bare.
    style = "|" if "\n" in text else "'" if re.match(r"[-+.]?\d", text) else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=style)


def _represent_shared(dumper: _Dumper, shared: Shared) -> yaml.Node:
    return dumper.shared.setdefault(shared.name, dumper.represent_dict(shared.content))


def _represent_list(dumper: _Dumper, items: list[Any]) -> yaml.Node:
    one_line = all(isinstance(item, str) for item in items)
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=one_line)


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(list, _represent_list)
_Dumper.add_representer(Shared, _represent_shared)


def dump(data: Mapping) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)
