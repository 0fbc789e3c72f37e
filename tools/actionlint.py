"""Run a pinned actionlint on this repository's workflows, on a machine with only Python and pip.

actionlint's makers publish no wheel, so it comes from conda-forge, once, into ATTN_QA_HOME.
"""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import rattler
from filelock import FileLock

VERSION = "1.7.12"
ROOT = Path(__file__).resolve().parent.parent


async def install(prefix: Path, cache: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        [f"actionlint=={VERSION}"],
        gateway=rattler.Gateway(cache_dir=cache / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


def executable() -> Path:
    tools = Path(os.environ.get("ATTN_QA_HOME") or ROOT / ".nox").resolve() / "tools"
    prefix = tools / f"actionlint-{VERSION}"
    finished = prefix / "installed"
    tools.mkdir(parents=True, exist_ok=True)
    with FileLock(tools / "actionlint.lock"):
        if not finished.exists():
            print(f"Fetching actionlint {VERSION} from conda-forge into {prefix}", file=sys.stderr)
            asyncio.run(install(prefix, tools / "conda-cache"))
            finished.touch()
    return prefix / "bin" / "actionlint"


if __name__ == "__main__":
    workflows = sys.argv[1:] or sorted(str(path) for path in ROOT.glob(".github/workflows/*.yml"))
    sys.exit(subprocess.run([executable(), *workflows], check=False).returncode)
