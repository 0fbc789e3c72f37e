"""attn-qa table: write the suite ownership table into the README."""

import argparse
from pathlib import Path

from attn_qa.envs.lock.locks import lock_path, pinned_versions
from attn_qa.envs.variants import each_variant
from attn_qa.matrix import Matrix, load
from attn_qa.report import generated, page
from attn_qa.report.table import ownership_tables


def configure(parser: argparse.ArgumentParser) -> None:
    generated.add_check_option(parser)
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: README.md beside the matrix")


def run(args: argparse.Namespace) -> int:
    return 0 if generate(load(args.matrix), check=args.check, output=args.output) else 1


def generate(matrix: Matrix, *, check: bool, output: Path | None = None) -> bool:
    used = [name for suite in matrix.suites.values() for name in suite.environment]
    pins = {
        at.environments[name].label: pinned_versions(at, name) if lock_path(at, name).exists() else None
        for at, name in each_variant(matrix, used)
        if not at.environments[name].existing
    }
    document = generated.Document.read_markdown(output or matrix.root / "README.md")
    text = generated.with_section(
        document, "table", page.markdown(ownership_tables(matrix, pins), masked=False)
    )
    return generated.update(document, text, command="table", check=check)
