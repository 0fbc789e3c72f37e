"""Requirements as people write them: by name, or as a wheel's bare URL or path."""

import re
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from attn_qa.envs.lock.inputs import with_dot
from attn_qa.envs.lock.lockfile import file_name
from attn_qa.errors import QaError


class Wheel(NamedTuple):
    name: str
    version: str
    python: str | None  # If it is built for one alone.


def wheel_of(place: str | None) -> Wheel | None:
    try:
        name, version, _, tags = parse_wheel_filename(file_name(place or ""))
    except (InvalidWheelFilename, ValueError):
        return None
    pythons = (f"3.{tag.interpreter[3:]}" for tag in tags if tag.abi.startswith("cp3"))
    return Wheel(name, str(version), next(pythons, None))


def named_requirement(text: str) -> Requirement | None:
    """A bare URL or path has a name if it is a wheel's, or says #egg=."""
    if "@" not in text.split("/")[0] and (wheel := wheel_of(text.split(";")[0].strip())):
        text = f"{wheel.name} @ {with_dot(text)}"
    elif egg := re.fullmatch(r"([\w+]+://[^#]*)#(.*?)&?egg=([\w.-]+)&?(.*)", text):
        text = f"{egg[3]} @ {egg[1]}#{'&'.join(filter(None, (egg[2], egg[4])))}".removesuffix("#")
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        return None
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def chosen_package(text: str) -> Requirement:
    if requirement := named_requirement(text):
        return requirement
    raise QaError(f"--package {text}: expected NAME==VERSION, `NAME @ URL`, or a wheel's URL or path")


def exact(requirement: Requirement) -> str | None:
    versions = (each.version for each in requirement.specifier if each.operator == "==")
    return next((version for version in versions if "*" not in version), None)


def as_line(requirement: Requirement) -> str:
    """For a `.in`, where a local path stands without its name."""
    if not requirement.url or not requirement.url.startswith((".", "/")):
        return str(requirement)
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    return requirement.url + extras + (f" ; {requirement.marker}" if requirement.marker else "")
