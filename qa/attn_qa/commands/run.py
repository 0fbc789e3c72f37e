"""attn-qa run: witness any command, and check its kernels' answers."""

import argparse
import contextlib
import shutil
import sys
from pathlib import Path

from attn_qa.errors import QaError
from attn_qa.matrix import load
from attn_qa.model.kernel import BUILT_IN
from attn_qa.process import say
from attn_qa.report import page
from attn_qa.standalone import expectations, recording, report
from attn_qa.standalone.witness import Request, witness

_NOT_FOUND = 127  # As a shell has it.


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "attn-qa run [OPTION]... -- COMMAND..."
    parser.epilog = f"KERNEL is one of {', '.join(BUILT_IN)}, or module:function, or namespace::operator."
    parser.add_argument(
        "--expect",
        action="append",
        default=[],
        metavar="KERNEL[:backward]",
        help="fail unless it ran, in every rank; repeatable",
    )
    parser.add_argument(
        "--forbid", action="append", default=[], metavar="KERNEL", help="fail if it ran; repeatable"
    )
    parser.add_argument("--verify", action="store_true", help="check the kernels' answers against float64")
    parser.add_argument(
        "--save-faults",
        type=Path,
        metavar="DIR",
        help="verify, and save a script and tensors that repeat each wrong answer; they hold your data",
    )
    parser.add_argument(
        "--record",
        type=Path,
        metavar="FILE",
        help="write each distinct call's shapes, options and count there, for `attn-qa compare`",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report there")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND")


def run(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if args.json:  # Before hours of training, and so that no earlier report is left.
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text("")
    if not words:
        raise QaError("no command is given; expected one after `--`, as in `attn-qa run -- pytest`")
    if args.record:
        recording.check_writable(args.record)
    families = dict(BUILT_IN)
    if {
        name.partition(":")[0] for name in args.expect + args.forbid
    } - families.keys() and args.matrix.exists():
        families = load(args.matrix).families
    expected = [expectations.parse(text, families) for text in args.expect]
    forbidden = [expectations.parse(text, families) for text in args.forbid]
    families |= expectations.own_families(expected + forbidden, families)
    if not shutil.which(words[0]):
        say(f"attn-qa: cannot start {words[0]}: there is no such executable file")
        return _NOT_FOUND
    verify = args.verify or bool(args.save_faults)
    request = Request(words, families, expected, forbidden, verify, args.save_faults, args.record)
    found, calls, tests = witness(request)
    if args.json:
        args.json.write_text(found.model_dump_json(indent=1) + "\n", encoding="utf-8")
    with contextlib.redirect_stdout(sys.stderr):  # stdout is the command's alone.
        page.show(report.page(found, calls, tests, [named.kernel for named in expected]))
    return found.exit_status or int(not found.passed)
