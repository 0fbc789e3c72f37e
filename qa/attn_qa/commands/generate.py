"""attn-qa generate: the work of `table`, `workflow` and `hardware`, at once."""

import argparse

from attn_qa.commands import hardware, table, workflow
from attn_qa.matrix import load
from attn_qa.report import generated


def configure(parser: argparse.ArgumentParser) -> None:
    generated.add_check_option(parser)


def run(args: argparse.Namespace) -> int:
    matrix = load(args.matrix)
    current = [command.generate(matrix, check=args.check) for command in (workflow, table, hardware)]
    return 0 if all(current) else 1
