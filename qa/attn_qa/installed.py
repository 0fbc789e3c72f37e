"""Read another Python's packages from their files. `attn-qa run` does that too, and must start without uv."""

from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path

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
