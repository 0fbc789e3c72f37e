"""The `attn` command. Only a command's own subprocesses import torch."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from attn import doctor
from attn.bench import commands

_COMMANDS = {
    "doctor": ("find what is wrong with an attention stack, and its repair", doctor.configure, doctor.run),
    "bench": ("time attn beside each backend called directly", commands.configure_bench, commands.bench),
    "tune": ("time the backends on this GPU, and prefer the fastest", commands.configure_tune, commands.tune),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="attn")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (summary, configure, run) in _COMMANDS.items():
        command = choices.add_parser(name, help=summary, description=summary)
        configure(command)
        command.set_defaults(run=run)
    args = parser.parse_args(arguments)
    try:
        status: int = args.run(args)
    except KeyboardInterrupt:
        return 130
    return status
