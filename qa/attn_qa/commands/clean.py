"""`attn-qa clean`: free the venvs, built wheels and kernel caches that no matrix uses."""

import argparse
from collections.abc import Mapping
from pathlib import Path

from attn_qa import envs
from attn_qa.envs.build.clean import Cleaner
from attn_qa.matrix import load
from attn_qa.report.text import printable
from attn_qa.run.variables import fa4_kernel_cache


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="say what would go, and remove nothing")
    parser.add_argument(
        "--days",
        type=number_of_days,
        default=30,
        metavar="N",
        help="what may still be needed goes after this long without use; default: 30",
    )


def run(args: argparse.Namespace) -> int:
    matrix = load(args.matrix)
    home = envs.home(matrix)

    def kernel_cache(versions: Mapping[str, str]) -> Path:
        return Path(fa4_kernel_cache(home, versions)["FLASH_ATTENTION_CUTE_DSL_CACHE_DIR"])

    removed, sizes = "would remove" if args.dry_run else "removed", []
    for verdict in Cleaner(matrix, days=args.days, dry_run=args.dry_run, kernel_cache=kernel_cache).clean():
        action = removed if verdict.freed else "kept"
        print(printable(f"{action} {verdict.path.relative_to(home)}: {verdict.reason}"), flush=True)
        sizes += [verdict.size] if verdict.freed else []
    if not sizes:
        print(f"Nothing to remove in {home}.")
        return 0
    cache = f"--cache-dir {home / 'uv-cache'} " if (home / "uv-cache").exists() else ""
    print(f"{removed.capitalize()} {len(sizes)} from {home}, {sum(sizes) / 2**20:.1f} MiB.")
    print(f"Packages are hard links into uv's cache. `uv {cache}cache clean` frees those that no venv holds.")
    return 0


def number_of_days(text: str) -> float:
    """argparse names this function when it refuses a value."""
    if not float(text) >= 0:
        raise ValueError(text)
    return float(text)
