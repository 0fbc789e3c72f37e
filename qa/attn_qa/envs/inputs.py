"""What an environment asks for: its `.in` file and those that it includes, in one normal form."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.files import read_text

LONG_OPTIONS = {"-r": "--requirement", "-c": "--constraint", "-i": "--index-url", "-f": "--find-links"}


@dataclass
class Inputs:
    requirements: list[Requirement] = field(default_factory=list)
    constraints: list[Requirement] = field(default_factory=list)
    unnamed: list[str] = field(default_factory=list)
    """Local paths and bare URLs, whose names only uv can find."""
    index_options: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        """Comments, order and spelling leave these unchanged. Indexes are left out: a lock names none."""
        constraints = (f"constraint {constraint}" for constraint in self.constraints)
        return sorted({*map(str, self.requirements), *self.unnamed, *constraints})


def read_inputs(path: Path) -> Inputs:
    inputs = Inputs()
    _read_into(inputs, inputs.requirements, path, ())
    return inputs


def _read_into(inputs: Inputs, found: list[Requirement], path: Path, including: tuple[Path, ...]) -> None:
    if path.resolve() in including:
        raise BrokenEnvironment(f"{path} includes itself.")
    including = (*including, path.resolve())
    for raw in read_text(path).replace("\\\n", " ").splitlines():
        line = re.sub(r"(^|\s)#.*", "", raw).strip()
        option = re.fullmatch(r"(--[a-z-]+|-[a-z])[=\s]*(.*)", line)
        flag, value = (LONG_OPTIONS.get(option[1], option[1]), option[2]) if option else (None, line)
        if flag == "--requirement":
            _read_into(inputs, found, path.parent / value, including)
        elif flag == "--constraint":
            _read_into(inputs, inputs.constraints, path.parent / value, including)
        elif flag == "--index-url":
            inputs.index_options.append(f"--default-index={value}")
        elif flag == "--extra-index-url":
            inputs.index_options.append(f"--index={value}")
        elif flag == "--find-links":
            inputs.index_options.append(f"--find-links={value if '://' in value else path.parent / value}")
        elif flag in ("-e", "--editable"):
            inputs.unnamed.append(f"-e {value}")
        elif flag:
            raise BrokenEnvironment(
                f"{path}: `{flag}` is not supported. The options are -r, -c, -e, --index-url, "
                "--extra-index-url and --find-links."
            )
        elif re.match(r"[./]|[\w+]+://", line):
            inputs.unnamed.append(line)
        elif line:
            found.append(_requirement(line, path))


def _requirement(line: str, path: Path) -> Requirement:
    try:
        requirement = Requirement(line)
    except InvalidRequirement as error:
        raise BrokenEnvironment(
            f"{path}: `{line}` is no requirement: {str(error).splitlines()[0]}."
        ) from None
    requirement.name = canonicalize_name(requirement.name)
    return requirement
