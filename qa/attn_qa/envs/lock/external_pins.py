"""What a lock holds of an external package: the hashes of its files, or the commit of its sources."""

import hashlib
import http.client
import os
import re
import urllib.request
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from attn_qa import files, masking, process
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.files import file_hash
from attn_qa.envs.installer import Installer
from attn_qa.envs.lock.inputs import Inputs
from attn_qa.envs.lock.lockfile import GIT_URL, Lock, file_name
from attn_qa.envs.lock.pip_compile import resolve
from attn_qa.envs.uv_settings import UvSettings
from attn_qa.envs.wheelhouse import manifest
from attn_qa.matrix import External

SOURCE_LINE = "external-source "
TIMEOUT = 120


def source_line(external: External) -> str | None:
    """Among a lock's inputs, it says which file or branch the digests are of."""
    source = external.wheel or (external.sdist if needs_digests(external) else None)
    return f"{SOURCE_LINE}{external.name} {public(source)}" if source else None


def needs_digests(external: External) -> bool:
    """An sdist in the checkout, or at a commit, cannot change behind the matrix's back."""
    if not external.sdist:
        return True
    git = GIT_URL.search(external.sdist)
    return not re.fullmatch(r"[0-9a-f]{7,40}", git["reference"] or "") if git else "://" in external.sdist


def digests(lock: Lock, external: External) -> tuple[str, ...]:
    """Each is sha256:HASH or git:COMMIT. Empty if the lock has not seen the package's present source."""
    prefix = f"{SOURCE_LINE}{external.name} "
    locked = next((line for line in lock.inputs or () if line.startswith(prefix)), None)
    if locked != source_line(external) or not needs_digests(external):
        return ()
    return lock.external_hashes.get(key(external), ())


def key(external: External) -> str:
    return f"{external.name}=={external.version}"


def is_unhashed(lock: Lock, external: External) -> bool:
    return needs_digests(external) and not digests(lock, external)


def pinned_sdist(lock: Lock, external: External) -> str | None:
    """Its `sdist`, with the locked commit in place of a branch or tag."""
    commits = [each.removeprefix("git:") for each in digests(lock, external) if each.startswith("git:")]
    if not (external.sdist and commits):
        return external.sdist
    return GIT_URL.sub(lambda git: f"git+{git['repository']}@{commits[0]}", external.sdist, count=1)


def pip_argument(lock: Lock, external: External, folder: Path) -> str:
    """What to give pip, so that it takes only the locked file or commit."""
    hashes = [f"--hash={digest}" for digest in digests(lock, external) if digest.startswith("sha256:")]
    if (sdist := pinned_sdist(lock, external)) and not hashes:
        return sdist
    files.write(folder / "external.txt", " ".join([sdist or key(external), *hashes]), files.OWN)
    return f"--requirement={folder / 'external.txt'}"


def public(source: str) -> str:
    """Without the credentials that a URL may hold, since results are published."""
    return masking.mask_urls(re.sub(r"(https?://)[^/\s]+@", r"\1", source))


def local_file(root: Path, source: str | None) -> Path | None:
    return root / source if source and "://" not in source else None


def look_up(installer: Installer, external: External, python: str, *, network: bool) -> tuple[str, ...]:
    """Today's digests. A source that cannot be reached gives none, and a warning."""
    if path := local_file(installer.root, external.wheel):
        if not path.is_file():
            raise BrokenEnvironment(f"{external.name}'s `wheel` is {external.wheel}, and {path} is no file.")
        return (f"sha256:{file_hash(path)}",)
    if not needs_digests(external):
        return ()
    if installer.wheelhouse and (carried := _carried(installer.wheelhouse, external)):
        return carried
    remote = external.index or external.sdist or external.wheel
    if (remote and not network) or (installer.wheelhouse and "file://" not in (remote or "")):
        return ()
    try:
        return _ask(replace(installer, wheelhouse=None), external, python)
    except BrokenEnvironment as error:
        cause = public(str(error).splitlines()[0].rstrip(":."))
        process.say(
            f"warning: {public(remote or 'the index')} gave no {external.name} {external.version} "
            f"({cause}; see {installer.log}), so the lock holds no hash for it. "
            "Results say so until you run `attn-qa lock` where it can be reached."
        )
        return ()


def fetch_wheel(installer: Installer, source: str, folder: Path) -> Path:
    """Save one wheel by its URL or path, whichever Python and platform it is for."""
    name = file_name(source)
    if path := local_file(installer.root, source):
        files.write(folder / name, path, manifest.WHEEL)
        return folder / name
    tag = min(parse_wheel_filename(name)[3], key=str)
    installer.pip(
        *("download", "--no-deps", "--no-index", "--ignore-requires-python", f"--dest={folder}"),
        *(f"--implementation={tag.interpreter[:2]}", f"--python-version={tag.interpreter[2:]}"),
        *(f"--abi={tag.abi}", f"--platform={tag.platform}", source),
        title=f"Downloading {name}",
    )
    return folder / name


def _carried(wheelhouse: Path, external: External) -> tuple[str, ...]:
    """What `attn-qa wheelhouse` fetched from the same source, or the published sdist."""
    if origin := external.wheel or external.index:
        wheels = [each for each in manifest.wheels_in(wheelhouse) if each.manifest.name == external.name]
        paths = [
            each.path
            for each in wheels
            if public(each.manifest.origin) == public(origin) and each.manifest.stands_for(external.version)
        ]
    else:
        pattern = f"{external.name.replace('-', '[-_]')}-{external.version}.tar.gz"
        paths = [] if external.sdist else list(wheelhouse.glob(pattern))
    return tuple(sorted({f"sha256:{file_hash(path)}" for path in paths}))


def _ask(installer: Installer, external: External, python: str) -> tuple[str, ...]:
    if external.wheel:
        with installer.scratch() as scratch:
            return (f"sha256:{file_hash(fetch_wheel(installer, external.wheel, scratch))}",)
    if git := GIT_URL.search(external.sdist or ""):
        return (f"git:{commit_of(git['repository'], git['reference'] or 'HEAD', installer.log)}",)
    if external.sdist:
        try:  # pip and uv would both run its setup.py, which needs torch.
            with urllib.request.urlopen(external.sdist.split(" @ ")[-1], timeout=TIMEOUT) as response:
                return (f"sha256:{hashlib.file_digest(response, 'sha256').hexdigest()}",)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise BrokenEnvironment(type(error).__name__) from None
    if external.index:
        options = (f"--default-index={external.index}",)
        installer = replace(installer, index_options=options, uv_settings=UvSettings(), own_index=True)
    lock = resolve(
        *(installer, Inputs([Requirement(key(external))]), "--no-deps", "--universal"),
        f"--python-version={python}",
        title=f"Looking up {external.name}",
    )
    return tuple(digest for pin in lock.pins for digest in pin.hashes)


def commit_of(repository: str, reference: str, log: Path | None = None) -> str:
    names = [f"refs/heads/{reference}", f"refs/tags/{reference}^{{}}", f"refs/tags/{reference}", reference]
    finished = process.run(
        ["git", "ls-remote", "--", repository, *names],
        title=f"Looking up {reference}",
        log=log,
        env=os.environ | {"GIT_TERMINAL_PROMPT": "0"},
        timeout=TIMEOUT,
        check=False,
    )
    found = {name: commit for commit, name in re.findall(r"^([0-9a-f]{40})\t(\S+)", finished.output, re.M)}
    for name in names:
        if name in found:
            return str(found[name])
    raise BrokenEnvironment(f"it has no {reference}" if finished.ok else f"git {finished.ending}")
