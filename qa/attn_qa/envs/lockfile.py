"""The text of a lock: `uv pip compile` output under a header that says what it was made from."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.files import text_hash
from attn_qa.envs.pyproject import read_pyproject

FORMAT = "1"
ASKED_FOR = "(asked for)"


@dataclass(frozen=True)
class Pin:
    name: str
    requirement: str
    """As uv wrote it, without the marker: `name==1.0`, `name @ git+URL@commit` or a local path."""
    version: str | None = None
    marker: str | None = None
    hashes: tuple[str, ...] = ()
    via: tuple[str, ...] = ()

    @property
    def commit(self) -> str | None:
        found = re.search(r"git\+.*@([0-9a-f]{40})", self.requirement)
        return found[1] if found else None

    @property
    def editable(self) -> bool:
        return self.requirement.startswith("-e ")

    def folder(self, root: Path) -> Path | None:
        """Where its sources are, if it is a local package such as a workspace's member."""
        place = self.requirement.removeprefix("-e ").split(" @ ")[-1]
        place = unquote(urlsplit(place).path) if place.startswith("file:") else place
        return root / place if place.startswith((".", "/")) and (root / place).is_dir() else None

    @property
    def label(self) -> str:
        """What a table shows: the version, or else the commit or the place that it comes from."""
        if self.commit:
            return f"git {self.commit[:12]}"
        return self.version or self.requirement.split(" @ ")[-1]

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

    @property
    def hash(self) -> str:
        return text_hash(self.render())

    def select(self, markers: Mapping[str, str]) -> dict[str, Pin]:
        """The pins that apply to one Python on one platform."""
        values = dict(markers)
        return {pin.name: pin for pin in self.pins if not pin.marker or Marker(pin.marker).evaluate(values)}

    def render(self) -> str:
        header = [f"# attn-qa lock, format {FORMAT}. Written by `attn-qa lock`: do not edit."]
        header += [f"# input: {line}" for line in self.inputs or ()]
        for requirement, hashes in sorted(self.external_hashes.items()):
            header += [f"# external: {requirement} {digest}" for digest in hashes]
        return "\n".join(header) + "\n" + "".join(pin.render() for pin in self.pins)


def parse_lock(text: str, source: str, root: Path) -> Lock:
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
    pins = [_parse_pin(entry, source, root) for entry in entries if not entry.startswith("--")]
    names = {pin.name for pin in pins}
    return Lock(
        pins=tuple(replace(pin, via=_dependents(pin, names)) for pin in pins),
        inputs=tuple(re.findall(r"^# input: (.*\S)", text, re.MULTILINE)) if header else None,
        external_hashes=external,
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


def _parse_pin(entry: str, source: str, root: Path) -> Pin:
    head = re.split(r"\s+(?:\\$|--hash|# )", entry.splitlines()[0])[0].strip()
    text, _, marker = (part.strip() for part in head.partition(" ;"))
    hashes = tuple(re.findall(r"--hash=(\S+)", entry))
    comments = ",".join(re.findall(r"\s#\s+(?:via\b)?(.*)", entry))
    via = tuple(filter(None, (name.strip() for name in comments.split(","))))
    if (path := text.removeprefix("-e ")).startswith((".", "/")):
        name = Path(path).name.split("-")[0] if path.endswith(".whl") else read_pyproject(root / path).name
        return Pin(canonicalize_name(name or path), text, None, marker or None, hashes, via)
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
