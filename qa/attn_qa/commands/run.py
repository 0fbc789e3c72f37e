"""attn-qa run: witness any command, and check its kernels' answers."""

import argparse
import contextlib
import shutil
import sys
from pathlib import Path

from attn_qa import files
from attn_qa.ci.github import watched
from attn_qa.ci.github.annotations import commands_stopped, in_actions
from attn_qa.errors import QaError
from attn_qa.matrix import load
from attn_qa.model.kernel import BUILT_IN, KernelFamily
from attn_qa.process import say
from attn_qa.report import page
from attn_qa.run.witnessing import BUDGET, new_seed
from attn_qa.watch import expectations, report, summary
from attn_qa.watch.witness import Request, witness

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
        "--budget",
        type=_percent,
        metavar="PERCENT",
        help=f"verify, with this share of the run's time for checks beyond the first (default: {BUDGET:g})",
    )
    parser.add_argument(
        "--seed", type=int, help="verify, and choose rows as the run that printed this seed did"
    )
    parser.add_argument(
        "--reader",
        action="append",
        default=[],
        metavar="KERNEL=module:function",
        help="verify a kernel of your own, whose calls that function explains; repeatable",
    )
    parser.add_argument(
        "--allow-unverified",
        action="append",
        default=[],
        metavar="TEXT",
        help="accept what went unverified, if the report's words for it contain this; repeatable",
    )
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
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="also write the report there, for `attn-qa init --from`"
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND")


def _percent(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (percent := float(text.removesuffix("%"))) <= 100:
            return percent
    raise argparse.ArgumentTypeError(f"{text!r} is no percentage; expected a number from 0 to 100")


def run(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    _prepare_outputs(args)
    if not words:
        raise QaError("no command is given; expected one after `--`, as in `attn-qa run -- pytest`")
    if not all(text.strip() for text in args.allow_unverified):  # An unset variable would accept anything.
        raise QaError("--allow-unverified is empty; expected the words of a reason")
    families = _families(args)
    expected = [expectations.parse(text, families) for text in args.expect]
    forbidden = [expectations.parse(text, families) for text in args.forbid]
    families |= expectations.own_families(expected + forbidden, families)
    families |= expectations.with_readers(args.reader, families)
    # A reader whose kernel never ran has checked nothing.
    read = [expectations.parse(text.partition("=")[0], families) for text in args.reader]
    expected = list(dict.fromkeys(expected + read))
    if not shutil.which(words[0]):
        say(f"attn-qa: cannot start {words[0]}: there is no such executable file")
        return _NOT_FOUND
    verify = bool(args.verify or args.save_faults or args.reader) or (args.budget, args.seed) != (None, None)
    request = Request(
        words=words,
        families=families,
        expected=expected,
        forbidden=forbidden,
        verify=verify,
        allowed_unverified=args.allow_unverified,
        save_faults=args.save_faults,
        record=args.record,
        budget=BUDGET if args.budget is None else args.budget,
        seed=new_seed() if args.seed is None else args.seed,
        observe=bool(args.json) or in_actions(),  # The job's summary must not quote a variable either.
    )
    found, calls, tests = witness(request)
    blocks = list(report.page(found, calls, tests, [named.kernel for named in expected]))
    with contextlib.redirect_stdout(sys.stderr), commands_stopped():  # stdout is the command's alone.
        page.show(blocks)
    watched.publish(summary.page(found, tests, blocks), list(summary.faults(found, calls, tests)))
    if args.json:
        files.write(args.json, found, files.REPORT)
    return found.exit_status or int(not found.passed)


def _families(args: argparse.Namespace) -> dict[str, KernelFamily]:
    """Loading the matrix also makes its secrets known. It may be broken if none of its kernels is named."""
    named = {name.partition(":")[0] for name in args.expect + args.forbid}
    named |= {text.partition("=")[0].partition(":")[0] for text in args.reader}
    if args.matrix.exists() and named - BUILT_IN.keys():
        return load(args.matrix).families
    with contextlib.suppress(QaError):
        own = load(args.matrix).kernels
        return BUILT_IN | {name: own[name] for name in named & own.keys()}
    return dict(BUILT_IN)


def _prepare_outputs(args: argparse.Namespace) -> None:
    """Before hours of training. An earlier verdict goes now, and a recording when there is a new one."""
    if args.json and args.record and args.json.resolve() == args.record.resolve():
        raise QaError(f"--json and --record both name {args.json}; expected two files")
    if args.save_faults and args.save_faults.exists() and not args.save_faults.is_dir():
        raise QaError(f"--save-faults names {args.save_faults}, which is a file; expected a folder")
    if args.record:
        files.check_writable(args.record, files.RECORDING)
    if args.json:
        files.check_writable(args.json, files.REPORT)
        files.delete(args.json, files.REPORT)
