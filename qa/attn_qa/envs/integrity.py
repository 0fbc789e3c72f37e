"""Are a venv's files the ones that their distributions recorded?"""

import base64
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from attn_qa.envs.files import file_hash
from attn_qa.envs.installed import Distribution

# Hashing torch's libraries would add seconds to every build. Outside the kernel packages, a file this
# large is judged by its size at first, and hashed only once it has been touched.
LARGE_FILE = 4 * 2**20
UNOWNED_BY_DESIGN = ("attn_qa_", "_attn_qa", "_virtualenv.", "__pycache__", ".")
IMPORTABLE = (".py", ".pyc", ".pth", ".so", ".egg-link")


@dataclass
class Integrity:
    problems: list[str] = field(default_factory=list)
    faulty: set[str] = field(default_factory=set)
    damaged_in_cache: set[str] = field(default_factory=set)
    """Distributions with a file that was edited through the hard link that it shares with uv's cache."""
    verified: dict[str, str] = field(default_factory=dict)
    """For each sound file, what `stat` said of it. While that holds it need not be hashed again."""


def check_files(
    site: Path, installed: Sequence[Distribution], kernels: Collection[str], verified: Mapping[str, str]
) -> Integrity:
    result = Integrity()
    for distribution in installed:
        faults = list(_faults(site, distribution, distribution.name in kernels, verified, result))
        if not distribution.files:
            result.problems.append(f"{distribution} has no RECORD of its files")
        if faults:
            result.problems.append(f"{distribution}: {some(faults)}")
            result.faulty.add(distribution.name)
    if strays := _strays(site, installed, kernels):
        result.problems.append(f"no distribution owns {some(strays)}")
    return result


def collisions(installed: Sequence[Distribution], kernels: Collection[str]) -> list[str]:
    owners: dict[str, tuple[Distribution, str]] = {}
    shared = defaultdict(list)
    for distribution in installed:
        for path, digest, _ in distribution.files:
            first, first_digest = owners.setdefault(path, (distribution, digest))
            if first is distribution:
                continue
            # Each of NVIDIA's CUDA 12 wheels ships the same nvidia/__init__.py, to share that folder.
            namespace = path.endswith("/__init__.py") and len({digest, first_digest} - {""}) < 2
            if not namespace or first.name in kernels or distribution.name in kernels:
                shared[f"{first} and {distribution}"].append(path)
    return [f"{pair} both own {some(paths)}" for pair, paths in shared.items()]


def some(items: Sequence[str]) -> str:
    return ", ".join(items[:3]) + (f" and {len(items) - 3} more" if len(items) > 3 else "")


def _faults(
    site: Path, distribution: Distribution, kernel: bool, before: Mapping[str, str], result: Integrity
) -> Iterator[str]:
    prefix = f"{site}/"
    for path, digest, size in distribution.files:
        try:
            stat = os.stat(prefix + path)
        except (FileNotFoundError, NotADirectoryError):
            yield f"{path} is missing"
            continue
        if not digest.startswith("sha256="):
            continue
        # No edit can hide from ctime, but each new hard link moves it too: too dear for all but kernels.
        signature = f"{stat.st_ctime_ns if kernel else stat.st_mtime_ns} {stat.st_size}"
        if before.get(path) != signature:
            size_suffices = not kernel and path not in before and stat.st_size > LARGE_FILE
            if not (size == str(stat.st_size) if size_suffices else _matches(prefix + path, digest)):
                if stat.st_nlink > 1:
                    result.damaged_in_cache.add(distribution.name)
                yield f"{path} differs from its RECORD"
                continue
        result.verified[path] = signature


def _matches(path: str, digest: str) -> bool:
    found = file_hash(path)
    # Some wheel builders write hexadecimal where the standard asks for base64.
    spellings = found, base64.urlsafe_b64encode(bytes.fromhex(found)).decode().rstrip("=")
    return digest.removeprefix("sha256=").rstrip("=") in spellings


def _strays(site: Path, installed: Sequence[Distribution], kernels: Collection[str]) -> list[str]:
    """Code that nothing installed, at the top of site-packages or among a kernel package's files."""
    paths = {row[0] for distribution in installed for row in distribution.files}
    folders = _folders_of(paths)
    watched = _folders_of(row[0] for item in installed if item.name in kernels for row in item.files)
    strays = []
    for folder in sorted(watched | {""}):
        if folder.startswith("..") or not os.path.isdir(f"{site}/{folder}"):
            continue
        for entry in os.scandir(f"{site}/{folder}"):
            path = f"{folder}/{entry.name}".lstrip("/")
            if path in paths or path in folders or entry.name.startswith(UNOWNED_BY_DESIGN):
                continue
            if entry.is_dir() or entry.name.endswith(IMPORTABLE):
                strays.append(path)
    return strays


def _folders_of(paths: Iterable[str]) -> set[str]:
    parents = {path.rpartition("/")[0] for path in paths}
    return parents | _folders_of(parents) if parents - {""} else parents
