"""attn-qa check: the matrix is valid, its tests exist, and every test file has a suite."""

import argparse

from attn_qa.matrix import load


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    matrix = load(args.matrix, check_tests=True)
    sections = {"suites": matrix.suites, "environments": matrix.environments}
    print(f"The matrix is valid ({', '.join(f'{name}: {len(each)}' for name, each in sections.items())}).")
    return 0
