"""attn-qa schema: the JSON Schema of matrix.yaml, made from the records."""

import argparse
import json
from pathlib import Path

from attn_qa.errors import QaError
from attn_qa.matrix.schema import json_schema
from attn_qa.report.generated import Document, add_check_option, update


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help="default: print it")
    add_check_option(parser)


def run(args: argparse.Namespace) -> int:
    text = json.dumps(json_schema(), indent=2) + "\n"
    if args.file:
        command = f"schema {args.file}"
        return 0 if update(Document.read(args.file), text, command=command, check=args.check) else 1
    if args.check:
        raise QaError("schema --check needs the FILE to compare")
    print(text, end="")
    return 0
