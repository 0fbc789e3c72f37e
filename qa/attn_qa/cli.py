"""The `attn-qa` command: find the subcommand's module and report its errors."""

import argparse
import importlib
import itertools
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from attn_qa import masking
from attn_qa.errors import Interrupted, QaError
from attn_qa.process import guarded_output, interruptible, say, spell_out

COMMANDS = {
    "run": "witness the kernels that any command calls, and check their answers",
    "fuzz": "search kernels for calls that they get wrong, and write a script for each",
    "init": "write a matrix, environments, a noxfile and a workflow into a repository",
    "check": "check the matrix, and that every test file has a suite",
    "floors": "write min_passed and min_calling from the counts of passing results",
    "lock": "pin each environment's packages, with hashes",
    "wheelhouse": "gather the wheels that a machine with no network needs",
    "clean": "free the venvs, built wheels and kernel caches that no matrix uses",
    "plan": "list the CI jobs",
    "generate": "write the workflow, the ownership table and the hardware page",
    "table": "write the suite ownership table",
    "workflow": "write the GitHub Actions workflow",
    "gate": "judge a folder of results against the plan",
    "hardware": "write which suite last passed on which hardware",
    "compare": "replay a recording in each environment: its speed, error, memory and refusals",
    "canary": "run a suite on the newest packages, and find the one that breaks it",
    "schema": "write the JSON Schema of matrix.yaml, for editors",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(spell_out(masking.mask(message)))


def _parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="attn-qa", description="Test attention code from one matrix.")
    _add_matrix_option(parser, default=Path("matrix.yaml"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    own = list(itertools.takewhile(lambda word: word != "--", arguments))  # The rest is the user's command.
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        _add_matrix_option(command, default=argparse.SUPPRESS)
        if name in own:  # Only the command that runs pays for its imports.
            module = importlib.import_module(f"attn_qa.commands.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    return parser


def _add_matrix_option(parser: argparse.ArgumentParser, default: object) -> None:
    parser.add_argument("--matrix", type=Path, default=default, metavar="FILE", help="default: ./matrix.yaml")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    masking.learn_variables(os.environ)
    masking.learn_command(arguments)
    try:
        with interruptible():
            args = _parser(arguments).parse_args(arguments)
            with guarded_output():
                return int(args.run(args))
    except BrokenPipeError:  # The reader, such as `head`, has what it wanted.
        return 1
    except (QaError, OSError) as error:
        say(f"attn-qa: {error}")
        return 1
    except Interrupted as interruption:
        say(f"attn-qa: {interruption}")
        return interruption.exit_code
    except Exception:  # A fault of ours. Python prints it once the guard is gone.
        sys.excepthook = lambda *error: say("".join(traceback.format_exception(*error)).rstrip())
        raise
