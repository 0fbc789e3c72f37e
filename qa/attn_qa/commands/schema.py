"""attn-qa schema: the JSON Schema of matrix.yaml, made from the records."""

import argparse
import json
import sys
from pathlib import Path

from attn_qa import files
from attn_qa.errors import QaError
from attn_qa.matrix.schema import json_schema
from attn_qa.process import unguarded
from attn_qa.report.generated import Document, add_check_option, update

_SCHEMA = files.Kind(
    "the matrix's JSON Schema", files.holding(rb'(?s)\A\W*"\$(schema|defs)".*"title": "Matrix"')
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help="default: print it")
    add_check_option(parser)


def run(args: argparse.Namespace) -> int:
    text = json.dumps(json_schema(), indent=2) + "\n"
    if args.file:
        if files.is_kind(args.file, files.MATRIX) and not files.is_kind(args.file, _SCHEMA):
            raise QaError(
                f"{args.file} is a matrix, and `schema FILE` writes the JSON Schema to FILE. "
                f"To validate it, run `attn-qa check --matrix {args.file}`"
            )
        command = f"schema {args.file}"
        return 0 if update(Document.read(args.file, _SCHEMA), text, command=command, check=args.check) else 1
    if args.check:
        raise QaError("schema --check needs the FILE to compare")
    print(text, end="", file=unguarded(sys.stdout))
    return 0
