"""The text of a lock: `uv pip compile` output under a header that says what it was made from."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from attn_qa import files
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.files import text_hash
from attn_qa.envs.pyproject import read_pyproject
from attn_qa.envs.uv_settings import Index, UvSettings

FORMAT = "1"
# With no header it is `uv pip compile` output, which serves as a lock too.
LOCK = files.Kind("a lock", files.holding(rb"# attn-qa lock, format |\s--hash=sha256:"))
ASKED_FOR = "(asked for)"
GIT_URL = re.compile(r"git\+(?P<repository>\w+://[^/\s]*/[^@#\s]*)(?:@(?P<reference>[^#\s]+))?")


@dataclass(frozen=True)
class Pin:
    name: str
    requirement: str
    """As uv wrote it, without the marker: `name==1.0`, `name @ git+URL@commit` or a local path."""
    version: str | None = None
    marker: str | None = None
    hashes: tuple[str, ...] = ()
    via: tuple[str, ...] = ()
    indexes: tuple[Index, ...] = ()
    """Where the project says that it comes from. That is never written to the lock."""

    @property
    def commit(self) -> str | None:
        found = re.search(r"git\+.*@([0-9a-f]{40})", self.requirement)
        return found[1] if found else None

    @property
    def editable(self) -> bool:
        return self.requirement.startswith("-e ")

    @property
    def place(self) -> str:
        """Its URL or path, if it comes from no index."""
        return "" if self.version else self.requirement.removeprefix("-e ").split(" @ ")[-1]

    def folder(self, root: Path) -> Path | None:
        """Where its sources are, if it is a local package such as a workspace's member."""
        path = local_path(self.requirement, root)
        return path if path and path.is_dir() else None

    @property
    def release(self) -> str | None:
        """Its version, which the name of a wheel tells too."""
        try:
            return self.version or str(parse_wheel_filename(file_name(self.place))[1])
        except InvalidWheelFilename:
            return None

    @property
    def label(self) -> str:
        """What a table shows: the version, or else the commit or the place that it comes from."""
        if self.commit:
            return f"git {self.commit[:12]}"
        return self.release or self.requirement.split(" @ ")[-1]

    def render(self) -> str:
        head = f"{self.requirement} ; {self.marker}" if self.marker else self.requirement
        text = " \\\n".join([head, *(f"    --hash={digest}" for digest in self.hashes)])
        return f"{text}\n    # via {', '.join(self.via)}\n" if self.via else f"{text}\n"


@dataclass(frozen=True)
class Lock:
    pins: tuple[Pin, ...]
    inputs: tuple[str, ...] | None = None
    """None in a lock that was compiled by hand, with no header."""
    external_hashes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    index_options: tuple[str, ...] = ()
    """Further places to fetch from. They come from the inputs, and are never written to the lock."""
    uv_settings: UvSettings = field(default_factory=UvSettings)
    local_names: Mapping[str, str] = field(default_factory=dict)
    """By path, of the local packages that only a build can name, such as those with just a setup.py."""
    python: str = ""
    """The versions that a uv.lock is for."""
    added: frozenset[str] = frozenset()
    """The packages that were locked apart from a uv.lock."""

    @property
    def hash(self) -> str:
        return text_hash(self.render())

    def select(self, markers: Mapping[str, str]) -> dict[str, Pin]:
        """The pins that apply to one Python on one platform."""
        values = dict(markers)
        pins = {pin.name: pin for pin in self.pins if not pin.marker or Marker(pin.marker).evaluate(values)}
        for name in pins.keys() & self.uv_settings.sources.keys():
            sources = (source for source in self.uv_settings.sources[name] if source.holds_under(markers))
            pins[name] = replace(pins[name], indexes=tuple(each.index for each in sources if each.index))
        return pins

    def render(self) -> str:
        header = [f"# attn-qa lock, format {FORMAT}. Written by `attn-qa lock`: do not edit."]
        header += [f"# input: {line}" for line in self.inputs or ()]
        for requirement, hashes in sorted(self.external_hashes.items()):
            header += [f"# external: {requirement} {digest}" for digest in hashes]
        header += [f"# local: {name} {place}" for place, name in sorted(self.local_names.items())]
        return "\n".join(header) + "\n" + "".join(pin.render() for pin in self.pins)


def parse_lock(text: str, source: str, root: Path, known: Mapping[Path, str] | None = None) -> Lock:
    """`known` names local packages, whose folders may then be empty, as a submodule's is at first."""
    header = re.search(r"^# attn-qa lock, format (\w+)", text, re.MULTILINE)
    if header and header[1] != FORMAT:
        raise BrokenEnvironment(
            f"{source} is in lock format {header[1]}, and this attn-qa reads format {FORMAT}. "
            "Upgrade attn-qa."
        )
    external: dict[str, tuple[str, ...]] = {}
    for requirement, digest in re.findall(r"^# external: (\S+) (\S+)", text, re.MULTILINE):
        external[requirement] = (*external.get(requirement, ()), digest)
    entries = re.findall(r"^[^#\s].*(?:\n[ \t]+.*)*", text, re.MULTILINE)
    local = {place: name for name, place in re.findall(r"^# local: (\S+) (.*\S)", text, re.MULTILINE)}
    known = {**(known or {}), **{Path(os.path.normpath(root / place)): name for place, name in local.items()}}
    pins = [_parse_pin(entry, source, root, known) for entry in entries if not entry.startswith("--")]
    names = {pin.name for pin in pins}
    return Lock(
        pins=tuple(replace(pin, via=_dependents(pin, names)) for pin in pins),
        inputs=tuple(re.findall(r"^# input: (.*\S)", text, re.MULTILINE)) if header else None,
        external_hashes=external,
        local_names=local,
    )


def dependencies(pins: Mapping[str, Pin], names: Iterable[str], stop_at: Collection[str] = ()) -> set[str]:
    """`names` and all that they pull in, never going through `stop_at`."""
    found: set[str] = set()
    added = {name for name in names if name in pins and name not in stop_at}
    while added:
        found |= added
        added = {name for name, pin in pins.items() if added.intersection(pin.via)} - found - set(stop_at)
    return found


def asked_for(pins: Mapping[str, Pin]) -> set[str]:
    return {name for name, pin in pins.items() if ASKED_FOR in pin.via}


def local_path(requirement: str, root: Path) -> Path | None:
    """The file or folder that a line such as `-e ./helper[fast]` or `name @ file:///a.whl` stands for."""
    place = re.sub(r"(\[[\w, -]*\])?( ;.*)?$", "", requirement.removeprefix("-e ").split(" @ ")[-1])
    place = re.sub(r"^(file:/*)?\$\{PROJECT_ROOT\}", ".", place)
    place = unquote(urlsplit(place).path) if place.startswith("file:") else place
    return Path(os.path.normpath(root / place)) if place.startswith((".", "/")) else None


def local_name(path: Path) -> str | None:
    """As far as it can be told without a build."""
    name = path.name.split("-")[0] if path.suffix == ".whl" else read_pyproject(path).name
    return canonicalize_name(name) if name else None


def file_name(source: str) -> str:
    return os.path.basename(unquote(urlsplit(source).path) if "://" in source else source)


def _parse_pin(entry: str, source: str, root: Path, known: Mapping[Path, str]) -> Pin:
    head = re.split(r"\s+(?:\\$|--hash|# )", entry.splitlines()[0])[0].strip()
    text, _, marker = (part.strip() for part in head.partition(" ;"))
    hashes = tuple(re.findall(r"--hash=(\S+)", entry))
    comments = ",".join(re.findall(r"\s#\s+(?:via\b)?(.*)", entry))
    via = tuple(filter(None, (name.strip() for name in comments.split(","))))
    if " @ " not in text and (path := local_path(text, root)):
        name = known.get(path) or local_name(path) or text.removeprefix("-e ")
        return Pin(name, text, None, marker or None, hashes, via)
    try:
        requirement = Requirement(head)
    except InvalidRequirement:
        raise BrokenEnvironment(f"{source} holds `{head}`, which is no pin. Run `attn-qa lock`.") from None
    version = next((clause.version for clause in requirement.specifier if clause.operator == "=="), None)
    if not requirement.url and not version:
        raise BrokenEnvironment(f"{source} holds `{head}` with no exact version. Run `attn-qa lock`.")
    return Pin(canonicalize_name(requirement.name), text, version, marker or None, hashes, via)


def _dependents(pin: Pin, names: Collection[str]) -> tuple[str, ...]:
    """uv names input files among a pin's dependents. Their paths say nothing about the lock."""
    dependents = [name for name in pin.via if not name.startswith(("-c", "--override"))] or [ASKED_FOR]
    return tuple(sorted({name if name in names else ASKED_FOR for name in dependents}))
