"""Writing a workflow's YAML, so that the matrix's text stays text."""

import re
from typing import Any

import yaml

Mapping = dict[str, Any]


def literal(text: str) -> str:
    """Keep GitHub from evaluating an expression inside the matrix's text."""
    return text.replace("${{", "${{ '${{' }}")


def expression(text: str) -> str:
    return f"${{{{ {text} }}}}"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    # GitHub reads YAML 1.2, to which 1e3 and 0o7 are numbers. PyYAML would leave them bare.
    style = "|" if "\n" in text else "'" if re.match(r"[-+.]?\d", text) else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=style)


_Dumper.add_representer(str, _represent_text)


def dump(data: Mapping) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)
