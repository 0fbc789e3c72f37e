"""Pinned programs whose makers publish no wheel, on a machine with only Python and pip.

Each comes from conda-forge, once, into ATTN_QA_HOME. `python tools/conda_tools.py NAME` prints its path.
"""

import argparse
import asyncio
import os
import sys
from pathlib import Path

import rattler
from filelock import FileLock

VERSIONS = {"actionlint": "1.7.12", "act": "0.2.87"}
ROOT = Path(__file__).resolve().parent.parent


async def install(specification: str, prefix: Path, cache: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        [specification],
        gateway=rattler.Gateway(cache_dir=cache / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


def executable(name: str) -> Path:
    tools = Path(os.environ.get("ATTN_QA_HOME") or ROOT / ".nox").resolve() / "tools"
    prefix = tools / f"{name}-{VERSIONS[name]}"
    finished = prefix / "installed"
    tools.mkdir(parents=True, exist_ok=True)
    with FileLock(tools / "conda.lock"):
        if not finished.exists():
            print(f"Fetching {name} {VERSIONS[name]} from conda-forge into {prefix}", file=sys.stderr)
            asyncio.run(install(f"{name}=={VERSIONS[name]}", prefix, tools / "conda-cache"))
            finished.touch()
    return prefix / "bin" / name


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=VERSIONS)
    print(executable(parser.parse_args().name))
