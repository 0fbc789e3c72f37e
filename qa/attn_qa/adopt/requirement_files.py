"""pip's requirements files, as projects really write them."""

import os
import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from attn_qa.adopt.tree import Tree
from attn_qa.envs.files import read_text
from attn_qa.envs.lock.inputs import LONG_OPTIONS
from attn_qa.errors import QaError


@dataclass
class Listed:
    requirements: list[Requirement] = field(default_factory=list)
    constraints: list[Requirement] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)  # Indexes, local paths and URLs with no name, for a `.in`.
    own_extras: list[str] = field(default_factory=list)  # As in `-e .[test]`.
    files: list[str] = field(default_factory=list)

    def read(self, tree: Tree, name: str, *, constraining: bool = False) -> None:
        if (name := os.path.normpath(name)) in self.files:
            return
        self.files.append(name)
        folder = PurePosixPath(name).parent
        for raw in read_text(tree.root / name).replace("\\\n", " ").splitlines():
            line = re.sub(r"(^|\s)#.*", "", raw).strip()
            option = re.fullmatch(r"(--[a-z-]+|-[a-z])[=\s]*(.*)", line)
            flag, value = (LONG_OPTIONS.get(option[1], option[1]), option[2]) if option else ("", line)
            if flag in ("--requirement", "--constraint"):
                self.read(tree, str(folder / value), constraining=constraining or flag == "--constraint")
            elif flag in ("--index-url", "--extra-index-url"):
                self.lines.append(f"{flag} {value}")
            elif flag == "--no-index":
                self.lines.append(flag)
            elif flag == "--find-links":  # A `.in` lies one folder down.
                self.lines.append(f"{flag} {value if '://' in value else '..' / folder / value}")
            elif flag in ("", "-e", "--editable") and value:
                self._add(name, re.split(r"\s+--", value)[0], bool(flag), constraining)

    def _add(self, file: str, text: str, editable: bool, constraining: bool) -> None:
        if own := re.fullmatch(r"\./?(?:\[(.*)\])?", text):
            self.own_extras += [canonicalize_name(each.strip()) for each in (own[1] or "").split(",") if each]
        elif requirement := named_requirement(text):
            (self.constraints if constraining else self.requirements).append(requirement)
        elif re.match(r"[\w+]+://", text):
            self.lines.append(text)
        elif "/" in text or editable:
            self.lines.append("-e " * editable + local(text))
        else:
            raise QaError(f"{file}: `{text}` is no requirement")


def local(path: str) -> str:
    """Spelled so that no installer takes it for a package's name."""
    return path if path.startswith(("./", "../", "/")) else f"./{path}"


def named_requirement(text: str) -> Requirement | None:
    """A bare URL or path has a name if it is a wheel's, or says #egg=."""
    if "@" not in text.split("/")[0] and (wheel := wheel_of(text.split(";")[0].strip())):
        text = f"{wheel.name} @ {text if '://' in text else local(text)}"
    elif egg := re.fullmatch(r"([\w+]+://[^#]*)#(.*?)&?egg=([\w.-]+)&?(.*)", text):
        fragment = "&".join(filter(None, (egg[2], egg[4])))
        text = f"{egg[3]} @ {egg[1]}{'#' * bool(fragment)}{fragment}"
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        return None
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def as_line(requirement: Requirement) -> str:
    """For a `.in`, where a local path stands without its name."""
    if not requirement.url or not requirement.url.startswith((".", "/")):
        return str(requirement)
    marker = f" ; {requirement.marker}" if requirement.marker else ""
    return f"{requirement.url}{bracketed(requirement.extras)}{marker}"


def bracketed(extras: set[str]) -> str:
    return f"[{','.join(sorted(extras))}]" if extras else ""


class Wheel(NamedTuple):
    name: str
    version: Version
    python: str | None  # If it is built for one alone.


def wheel_of(place: str | None) -> Wheel | None:
    """The wheel at this URL or path, if it is one."""
    try:
        name, version, _, tags = parse_wheel_filename(unquote(urlsplit(place or "").path).rpartition("/")[2])
    except (InvalidWheelFilename, ValueError):
        return None
    pythons = (f"3.{tag.interpreter[3:]}" for tag in tags if tag.abi.startswith("cp3"))
    return Wheel(name, version, next(pythons, None))
