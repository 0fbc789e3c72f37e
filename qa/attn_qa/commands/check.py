"""attn-qa check: the matrix is valid, its tests exist, and every test file has a suite."""

import argparse

from attn_qa.matrix import load


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    matrix = load(args.matrix, check_tests=True)
    print(f"The matrix is valid (suites: {len(matrix.suites)}, environments: {len(matrix.environments)}).")
    return 0
