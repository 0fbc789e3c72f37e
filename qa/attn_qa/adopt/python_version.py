"""The Python of a project's venvs."""

import platform
import re
import subprocess
import sys

from packaging.specifiers import SpecifierSet
from uv import find_uv_bin

from attn_qa.adopt.notes import Notes
from attn_qa.adopt.requirement_files import wheel_of
from attn_qa.adopt.stack import TESTED, Stack
from attn_qa.adopt.tree import reading

OWN_PYTHON = f"3.{sys.version_info.minor}"


def choose_python(stack: Stack, notes: Notes) -> str:
    with reading("requires-python"):
        allowed = SpecifierSet(stack.declared.requires_python)

    def fits(version: str) -> bool:
        """Any patch release will do: `==3.12.3` allows neither 3.12.0 nor the newest."""
        return any(allowed.contains(f"{version}.{patch}") for patch in range(50))

    wheels = (wheel_of(item.url) for item in map(stack.direct, TESTED) if item)
    built_for = [wheel for wheel in wheels if wheel and wheel.python]
    preferred = re.search(r"^\D*(3\.1\d)", stack.tree.text(".python-version"))
    if built_for:
        version, reason = str(built_for[0].python), f"your {built_for[0].name} wheel is built for it"
    elif preferred and fits(preferred[1]) and _can_find(stack, preferred[1]):
        version, reason = preferred[1], ".python-version names it"
    elif not allowed.contains(platform.python_version()):
        version = next(filter(fits, ("3.12", "3.13", "3.11", "3.14", "3.10")), OWN_PYTHON)
        reason = f"the project requires {allowed}"
    elif preferred:
        version, reason = OWN_PYTHON, f"this machine lacks the {preferred[1]} of .python-version"
    else:
        return OWN_PYTHON
    notes.decided.append(f"Python {version}, as {reason}. --python-version names another.")
    return version


def _can_find(stack: Stack, version: str) -> bool:
    command = [find_uv_bin(), "python", "find", "--no-project", "--system", "--no-config", version]
    return (
        not subprocess.run(command, cwd=stack.tree.root, capture_output=True, check=False).returncode
        or version == OWN_PYTHON
    )
