"""Read another Python's packages from their files. `attn-qa run` does that too, and must start without uv."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.markers import default_environment
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name, is_normalized_name


def markers_for(version: str) -> dict[str, str]:
    """This platform, under another Python."""
    major, minor, micro, *_ = [*version.split("."), "0"]
    full = f"{major}.{minor}.{micro}"
    own = {name: str(value) for name, value in default_environment().items()}
    return own | {
        "python_version": f"{major}.{minor}",
        "python_full_version": full,
        "implementation_version": full,
    }


def requirements_of(
    distribution: metadata.Distribution, markers: Mapping[str, str], extras: Iterable[str] = ()
) -> Iterator[Requirement]:
    cases = [{**markers, "extra": extra} for extra in ("", *extras)]
    for text in distribution.requires or ():
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            continue  # Old packages hold specifiers that installers repair and `packaging` refuses.
        if not requirement.marker or any(requirement.marker.evaluate(case) for case in cases):
            yield requirement


def on_path(folders: Iterable[Path]) -> dict[str, metadata.Distribution]:
    """What someone else's Python holds, eggs included. Of two with one name, it imports the first."""
    found: dict[str, metadata.Distribution] = {}
    for distribution in metadata.distributions(path=list(map(str, folders))):
        name, *_ = distribution.metadata.get_all("Name") or [
            ""
        ]  # An uninstall that was cut short leaves none.
        if is_normalized_name(canonicalize_name(name)) and distribution.version:
            found.setdefault(canonicalize_name(name), distribution)
    return found


def source_url(distribution: metadata.Distribution) -> str | None:
    """Where it was installed from, without credentials, unless that was an index (PEP 610)."""
    if not (direct := json.loads(distribution.read_text("direct_url.json") or "{}")):
        return None
    url = re.sub(r"(https?://)[^/]+@", r"\1", direct["url"])
    if vcs := direct.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return url + (f"#subdirectory={direct['subdirectory']}" if "subdirectory" in direct else "")


def source_path(distribution: metadata.Distribution) -> Path | None:
    """The folder or wheel on this machine that it was installed from."""
    url = urlsplit(source_url(distribution) or "")
    return Path(unquote(url.path)).resolve() if url.scheme == "file" else None
