"""Are a venv's files the ones that their distributions recorded?"""

import base64
import hashlib
import os
import re
import uuid
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from stat import S_ISDIR

from attn_qa.envs.audit.installed import Distribution
from attn_qa.envs.files import file_hash
from attn_qa.model.wording import some

# Hashing torch's libraries would add seconds to every build. Outside the kernel packages, a file this
# large is judged by its size at first, and hashed once any file of its package has been touched.
LARGE_FILE = 4 * 2**20
UNOWNED_BY_DESIGN = ("attn_qa_", "_attn_qa", "_virtualenv.", "__pycache__", ".")
IMPORTABLE = (".py", ".pyc", ".pth", ".so", ".egg-link")
# What many wheels leave in the same place, and no test imports: their tests, licences and scripts.
PACKED_BY_ACCIDENT = re.compile(
    r"(tests?|docs?|examples?|benchmarks?|\.\.)/.*|[^/.]+|[^/]+\.(md|rst|txt|toml|cfg|typed)|LICEN[CS]E[^/]*"
)


@dataclass
class Integrity:
    problems: list[str] = field(default_factory=list)
    faulty: set[str] = field(default_factory=set)
    damaged_in_cache: set[str] = field(default_factory=set)
    """Distributions with a file that was edited through the hard link that it shares with uv's cache."""
    differing: dict[str, str] = field(default_factory=dict)
    """The true hash of each file that differs from its RECORD, or nothing if it is missing."""
    verified: dict[str, str] = field(default_factory=dict)
    """The signature of each sound distribution. While that holds its files need not be hashed again."""


def check_files(
    site: Path,
    installed: Sequence[Distribution],
    kernels: Collection[str],
    verified: Mapping[str, str],
    as_published: Mapping[str, str],
) -> Integrity:
    """`as_published` is like `Integrity.differing`, for files that their wheel's RECORD has wrong."""
    result = Integrity()

    def is_excused(path: str, found: str) -> bool:
        """Of a file with two owners, either's copy will do. `collisions` judges whether they may share it."""
        rows = (row for other in installed for row in other.files if row[0] == path)
        return as_published.get(path) == found or any(is_hash(found, digest) for _, digest, _ in rows)

    for distribution in installed:
        name, kernel = distribution.name, distribution.name in kernels
        signature = _signature(site, distribution, kernel)  # Before hashing: an edit meanwhile must show.
        if not distribution.paths:
            result.problems.append(f"{distribution} has no RECORD of its files")
        elif verified.get(name) != signature and (
            faults := list(_faults(site, distribution, kernel or name in verified, is_excused, result))
        ):
            result.problems.append(f"{distribution}: {some(faults)}")
            result.faulty.add(name)
        else:
            result.verified[name] = signature
    if strays := _strays(site, installed, kernels):
        result.problems.append(f"no distribution owns {some(strays)}")
    return result


def collisions(installed: Sequence[Distribution], kernels: Collection[str]) -> list[str]:
    """Files with two owners, where it matters which was installed last."""
    owners: dict[str, tuple[Distribution, str]] = {}
    shared = defaultdict(list)
    for distribution in installed:
        for path, digest, _ in distribution.files:
            first, first_digest = owners.setdefault(path, (distribution, digest))
            if first is distribution or PACKED_BY_ACCIDENT.fullmatch(path):
                continue
            # A borrowed file has no hash. Each of NVIDIA's CUDA 12 wheels ships an empty nvidia/__init__.py.
            harmless = (digest and digest == first_digest) or _is_namespace(first.info.parent / path)
            if first.name in kernels or distribution.name in kernels or not harmless:
                shared[f"{first} and {distribution}"].append(path)
    return [f"{pair} both own {some(paths)}; `exclude` one of them" for pair, paths in shared.items()]


def _is_namespace(file: Path) -> bool:
    """Whether it is an __init__.py that only lets several distributions share its folder."""
    if file.name != "__init__.py" or not file.is_file():
        return False
    code = re.sub(rb'(?s)""".*?"""|#[^\n]*', b"", file.read_bytes())
    return not code.strip() or (len(code) < 300 and bool(re.search(rb"extend_path|declare_namespace", code)))


def _signature(site: Path, distribution: Distribution, kernel: bool) -> str:
    """What `stat` says of all its files. This loop is most of the cost of reusing a venv."""
    # No edit can hide from ctime, but each new hard link moves it too: too dear for all but kernels.
    facts = attrgetter("st_ctime_ns" if kernel else "st_mtime_ns", "st_size")
    digest = hashlib.sha256(distribution.identity.encode())
    numbers = array("q")
    folder = os.open(site, os.O_RDONLY)
    try:
        for path in distribution.paths:
            numbers.extend(facts(os.stat(path, dir_fd=folder)))
    except (FileNotFoundError, NotADirectoryError):
        return uuid.uuid4().hex  # Like no other, so that the missing file is looked for.
    finally:
        os.close(folder)
    digest.update(numbers)
    return digest.hexdigest()


def _faults(
    site: Path,
    distribution: Distribution,
    hash_all: bool,
    is_excused: Callable[[str, str], bool],
    result: Integrity,
) -> Iterator[str]:
    for path, digest, size in distribution.files:
        try:
            stat = os.stat(f"{site}/{path}")
        except (FileNotFoundError, NotADirectoryError):
            if not is_excused(path, ""):
                result.differing[path] = ""
                yield f"{path} is missing"
            continue
        size_suffices = not hash_all and stat.st_size > LARGE_FILE and size == str(stat.st_size)
        if size_suffices or not digest.startswith("sha256=") or S_ISDIR(stat.st_mode):
            continue
        if not is_hash(found := file_hash(f"{site}/{path}"), digest) and not is_excused(path, found):
            if stat.st_nlink > 1:
                result.damaged_in_cache.add(distribution.name)
            result.differing[path] = found
            yield f"{path} differs from its RECORD"


def is_hash(found: str, digest: str) -> bool:
    # Some wheel builders write hexadecimal where the standard asks for base64.
    spellings = found, base64.urlsafe_b64encode(bytes.fromhex(found)).decode().rstrip("=")
    return bool(found) and digest.removeprefix("sha256=").rstrip("=") in spellings


def _strays(site: Path, installed: Sequence[Distribution], kernels: Collection[str]) -> list[str]:
    """Code that nothing installed, at the top of site-packages or among a kernel package's files."""
    paths = {path for distribution in installed for path in distribution.paths}
    folders = _folders_of(paths)
    watched = _folders_of(path for item in installed if item.name in kernels for path in item.paths)
    strays = []
    for folder in sorted(watched | {""}):
        if folder.startswith("..") or not os.path.isdir(f"{site}/{folder}"):
            continue
        for entry in os.scandir(f"{site}/{folder}"):
            path = f"{folder}/{entry.name}".lstrip("/")
            if path in paths or path in folders or entry.name.startswith(UNOWNED_BY_DESIGN):
                continue
            if _holds_files(entry.path) or (not entry.is_dir() and entry.name.endswith(IMPORTABLE)):
                strays.append(path)
    return strays


def _holds_files(folder: str) -> bool:
    """A RECORD lists no folders, and wheels such as black's ship empty ones."""
    return any(files for parent, _, files in os.walk(folder) if not parent.endswith("__pycache__"))


def _folders_of(paths: Iterable[str]) -> set[str]:
    parents = {path.rpartition("/")[0] for path in paths}
    return parents | _folders_of(parents) if parents - {""} else parents
