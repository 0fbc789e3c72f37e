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
    suites, architectures, environments = ownership_tables(matrix, pins)
    apart = None if output else _environments_page(matrix)
    if apart is None:
        return _update(document, "table", [suites, architectures, environments], check=check)
    current = _update(document, "table", [suites, architectures], check=check)
    return _update(apart, "environments", [environments], check=check) and current


def _environments_page(matrix: Matrix) -> generated.Document | None:
    """The page that asks for the table of environments, by holding its markers."""
    path = matrix.root / "docs/reference/pins.md"
    if not path.is_file():
        return None
    document = generated.Document.read_markdown(path)
    return document if "<!-- attn-qa environments: start -->" in document.text else None


def _update(document: generated.Document, section: str, tables: list[page.Table], *, check: bool) -> bool:
    text = generated.with_section(document, section, page.markdown(tables, masked=False))
    return generated.update(document, text, command="table", check=check)
