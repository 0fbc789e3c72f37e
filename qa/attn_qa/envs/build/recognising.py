"""Telling the folders in ATTN_QA_HOME that attn-qa made, where they hold no mark.

Built wheels and kernel caches never do, and nothing does that version 0.1 made.
"""

import re
from pathlib import Path

from attn_qa import files
from attn_qa.envs.build import stamp
from attn_qa.envs.wheelhouse import manifest

_HASH = "[0-9a-f]{16}"
_VERSION = r"(absent|\d+\.[0-9a-z.+]+)"


def venv(folder: Path) -> bool:
    """One whose build was cut short has no stamp, but the pins that it was installing."""
    pins = folder.glob(f"pins-{'[0-9a-f]' * 8}.txt")
    return files.is_kind(folder / stamp.FILE, stamp.STAMP) or ((folder / "pyvenv.cfg").exists() and any(pins))


def built_wheels(folder: Path) -> bool:
    """NAME-VERSION-KEY, with a folder for each build that holds its wheel and manifest."""

    def is_built(path: Path) -> bool:
        wheel = path.with_name(path.name.removesuffix(manifest.SUFFIX))
        described = files.is_kind(manifest.manifest_path(wheel), manifest.MANIFEST)
        return described and bool(re.fullmatch(_HASH, str(path.parent.relative_to(folder))))

    return bool(re.fullmatch(f".+-{_HASH}", folder.name)) and all(map(is_built, _files_in(folder)))


def kernel_cache(folder: Path) -> bool:
    """FA4 fills it. Its name is ours: the versions of FA4, the DSL and quack."""
    return bool(re.fullmatch("_".join([_VERSION] * 3), folder.name))


def canary_runs(folder: Path) -> bool:
    """A numbered folder for each run, with nothing but its result, JUnit file and logs."""
    found = _files_in(folder)
    results = [path for path in found if path.suffix == ".json"]
    return (
        all(re.fullmatch(r"\d+/[^/]+\.(json|xml|log)", str(path.relative_to(folder))) for path in found)
        and all(files.is_kind(path, files.RESULT) for path in results)
        and (bool(results) or any(folder.glob(f"1/{folder.parent.name}.*.log")))
    )


def _files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
