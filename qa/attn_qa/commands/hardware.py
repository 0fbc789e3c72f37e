"""attn-qa hardware: write which suite last passed on which real hardware."""

import argparse
from pathlib import Path

from attn_qa.errors import QaError
from attn_qa.matrix import Matrix, load
from attn_qa.report import generated, page
from attn_qa.report.hardware import hardware_page
from attn_qa.results import read_folder


def configure(parser: argparse.ArgumentParser) -> None:
    generated.add_check_option(parser)
    parser.add_argument("--results", type=Path, metavar="DIR", help="default: results/ beside the matrix")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: docs/hardware.md beside it")


def run(args: argparse.Namespace) -> int:
    if args.results and not args.results.is_dir():
        raise QaError(f"--results is {args.results}, which is no folder")
    return 0 if generate(load(args.matrix), check=args.check, results=args.results, output=args.output) else 1


def generate(matrix: Matrix, *, check: bool, results: Path | None = None, output: Path | None = None) -> bool:
    folder = read_folder(results or matrix.root / "results")
    if folder.unreadable:
        raise QaError("\n".join(folder.unreadable))
    document = generated.Document.read_markdown(output or matrix.root / "docs" / "hardware.md")
    text = generated.with_section(
        document, "hardware", page.markdown(hardware_page(matrix, folder), masked=False)
    )
    return generated.update(document, text, command="hardware", check=check)
