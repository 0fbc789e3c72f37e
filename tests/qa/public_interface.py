"""attn-qa's public names, signatures and flags, as plain data."""

import argparse
import importlib
import inspect

from attn_qa import cli


def parameters(name):
    module, _, attribute = name.rpartition(".")
    value = getattr(importlib.import_module(module), attribute)
    if hasattr(value, "model_fields"):
        fields = value.model_fields.items()
        return [[key, "KEYWORD_ONLY", field.is_required()] for key, field in fields]
    if not (inspect.isfunction(value) or hasattr(value, "__dataclass_fields__")):
        return []
    found = inspect.signature(value).parameters.values()
    return [[each.name, each.kind.name, each.default is each.empty] for each in found]


def members(name):
    module, _, attribute = name.rpartition(".")
    value = getattr(importlib.import_module(module), attribute)
    ours = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("attn_qa")]
    return sorted({key for base in ours for key in vars(base) if not key.startswith(("_", "model_"))})


def flags(command):
    assert command in cli.COMMANDS
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(f"attn_qa.commands.{command}").configure(parser)
    return sorted(flag for action in parser._actions for flag in action.option_strings or [action.dest])
