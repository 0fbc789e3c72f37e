"""What an environment asks for: its `.in` file and those that it includes, in one normal form."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.files import read_text
from attn_qa.envs.uv_settings import UvSettings

_LONG_OPTIONS = {"-r": "--requirement", "-c": "--constraint", "-i": "--index-url", "-f": "--find-links"}


@dataclass
class Inputs:
    requirements: list[Requirement] = field(default_factory=list)
    constraints: list[Requirement] = field(default_factory=list)
    unnamed: list[str] = field(default_factory=list)
    """Local paths and bare URLs, whose names only uv can find."""
    index_options: list[str] = field(default_factory=list)
    uv_settings: UvSettings = field(default_factory=UvSettings)
    no_config: bool = False
    """Whether the project's uv settings are to be ignored."""
    for_pip: bool = False
    """Whether it is a project's requirements.txt, whose hashes and further options are passed over."""

    def lines(self) -> list[str]:
        """Comments, order and spelling leave these unchanged. Indexes are left out: a lock names none."""
        constraints = (f"constraint {constraint}" for constraint in self.constraints)
        return sorted({*map(str, self.requirements), *self.unnamed, *constraints})


def read_inputs(path: Path, *, for_pip: bool = False) -> Inputs:
    inputs = Inputs(for_pip=for_pip)
    _read_into(inputs, inputs.requirements, path, (), set())
    return inputs


def _read_into(
    inputs: Inputs,
    found: list[Requirement],
    path: Path,
    including: tuple[Path, ...],
    done: set[tuple[Path, bool]],
) -> None:
    if path.resolve() in including:
        raise BrokenEnvironment(f"{path} includes itself.")
    # Once is enough, and files that each include the next twice would never end.
    if (reading := (path.resolve(), found is inputs.constraints)) in done:
        return
    done.add(reading)
    including = (*including, path.resolve())
    for raw in read_text(path).replace("\\\n", " ").splitlines():
        line = re.sub(r"(^|\s)#.*", "", raw).strip()
        line = re.split(r"\s+--", line)[0] if inputs.for_pip else line
        option = re.fullmatch(r"(--[a-z-]+|-[a-z])[=\s]*(.*)", line)
        flag, value = (_LONG_OPTIONS.get(option[1], option[1]), option[2]) if option else (None, line)
        if flag == "--requirement":
            _read_into(inputs, found, path.parent / value, including, done)
        elif flag == "--constraint":
            _read_into(inputs, inputs.constraints, path.parent / value, including, done)
        elif flag == "--index-url":
            inputs.index_options.append(f"--default-index={value}")
        elif flag == "--extra-index-url":
            inputs.index_options.append(f"--index={value}")
        elif flag == "--find-links":
            inputs.index_options.append(f"--find-links={value if '://' in value else path.parent / value}")
        elif flag in ("-e", "--editable"):
            # uv keeps no clone to edit, so a git URL is installed as it would be without -e.
            inputs.unnamed.append(value if value.startswith("git+") else f"-e {with_dot(value)}")
        elif flag == "--no-index":
            inputs.index_options.append(flag)
        elif flag == "--no-config":
            inputs.no_config = True
        elif flag and not inputs.for_pip:
            raise BrokenEnvironment(
                f"{path}: `{flag}` is not supported. The options are -r, -c, -e, --index-url, "
                "--extra-index-url, --find-links, --no-index and --no-config."
            )
        elif flag:
            continue
        elif re.match(r"[./]|[\w+]+://|[\w.+-]+(/|\.(whl|tar\.gz|zip)$)", line):
            inputs.unnamed.append(with_dot(line))
        elif line:
            found.append(_requirement(line, path))


def with_dot(place: str) -> str:
    """uv repeats a path as it was written, and a lock knows one by its dot."""
    return place if re.match(r"[./$]|[\w+]+:|\S+ @ ", place) else f"./{place}"


def _requirement(line: str, path: Path) -> Requirement:
    try:
        requirement = Requirement(line)
    except InvalidRequirement as error:
        raise BrokenEnvironment(
            f"{path}: `{line}` is no requirement: {str(error).splitlines()[0]}."
        ) from None
    requirement.name = canonicalize_name(requirement.name)
    return requirement
