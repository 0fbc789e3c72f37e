"""`attn doctor`: find what is wrong with an environment's attention stack, and how to repair it.

This process never imports torch or a kernel library. Probes do, in subprocesses that may crash or hang.
"""

from __future__ import annotations

import argparse
import math
import os
import shutil
import sys

from attn.doctor.examine import examine
from attn.doctor.probing import CannotExamine, Prober
from attn.doctor.render import show
from attn.doctor.report import REQUIRABLE
from attn.masking import masked


def configure(parser: argparse.ArgumentParser, python: str = sys.executable) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--require",
        action="extend",
        type=_requirements,
        default=[],
        metavar="NAME",
        help=f"exit 0 exactly when these are usable: {', '.join(REQUIRABLE)}; may be repeated",
    )
    parser.add_argument(
        "--python",
        default=python,
        metavar="PATH",
        help="the interpreter or venv to examine, which need not have attn (default: %(default)s)",
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=120.0,
        metavar="SECONDS",
        help="when a probe counts as hung (default: 120)",
    )


def run(args: argparse.Namespace) -> int:
    try:
        report = examine(Prober(_interpreter(args.python), args.timeout), list(dict.fromkeys(args.require)))
    except CannotExamine as error:
        print(masked(f"error: {error}"), file=sys.stderr)
        return 2
    if args.json:
        print(report.model_dump_json(indent=2))
    else:
        show(report)
    for name, reason in report.unmet.items():
        print(f"error: {name} is required, and is {reason}", file=sys.stderr)
    return 0 if report.ok else 1


def _interpreter(given: str) -> str:
    found = shutil.which(os.path.join(given, "bin", "python") if os.path.isdir(given) else given)
    if found is None:
        raise CannotExamine(f"--python: {given} is neither an interpreter nor a venv")
    return os.path.abspath(found)  # not resolved: a venv's python is a link out of it


def _requirements(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    for name in names:
        if name not in REQUIRABLE:
            raise argparse.ArgumentTypeError(f"got {name!r}; expected one of {', '.join(REQUIRABLE)}")
    return names


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86400:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a number above 0, up to 86400")
    return seconds
