"""Finding a Python, and asking it about itself."""

import json
import platform
import shlex
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.tags import Tag, compatible_tags, cpython_tags
from packaging.utils import parse_wheel_filename

from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.installer import Installer
from attn_qa.installed import markers_for

PROBE = """
import sys
sys.path = list(filter(None, sys.path))  # Without the working folder.
import json, os, platform
print(json.dumps([sys.executable, os.path.realpath(sys.executable), platform.python_version(), sys.version,
                  sys.path]))
"""


@dataclass(frozen=True)
class Interpreter:
    executable: Path
    version: str
    identity: str
    """Changes when the interpreter moves or is rebuilt."""
    path: tuple[Path, ...]

    @property
    def short_version(self) -> str:
        return ".".join(self.version.split(".")[:2])

    @property
    def markers(self) -> dict[str, str]:
        return markers_for(self.version)

    def is_version(self, wanted: str | None) -> bool:
        return wanted is None or f"{self.version}.".startswith(f"{wanted}.")


def can_install(version: str, wheel: Path) -> bool:
    """Whether the wheel's tags suit that Python on this platform."""
    return not _tags(version).isdisjoint(parse_wheel_filename(wheel.name)[3])


@cache
def _tags(version: str) -> frozenset[Tag]:
    major, minor = map(int, version.split(".")[:2])
    abi = f"cp{major}{minor}"
    return frozenset([*cpython_tags((major, minor), [abi]), *compatible_tags((major, minor), abi)])


def probe(python: str | Path, *, user_site: bool = False) -> Interpreter:
    command = [python, "-E" if user_site else "-I", "-c", PROBE]
    try:
        output = subprocess.run(command, capture_output=True, timeout=60, check=True).stdout
        executable, real, version, build, path = json.loads(output.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it does not answer as Python does"
        raise BrokenEnvironment(f"Cannot run {python}: {cause}.") from None
    return Interpreter(Path(executable), version, f"{real} {build}", tuple(map(Path, path)))


def find(version: str | None, installer: Installer, supported: str = "") -> Interpreter:
    """The Python that runs us if it will do, or else any of that version on this machine.

    With no `version`, any in the range `supported` will do.
    """
    own = Interpreter(
        Path(sys.executable), platform.python_version(), f"{Path(sys.executable).resolve()} {sys.version}", ()
    )
    if own.is_version(version) and (
        version or SpecifierSet(supported).contains(own.version, prereleases=True)
    ):
        return own
    wanted = version or supported
    try:
        found = installer.uv("python", "find", "--no-project", "--system", wanted, title="Finding Python")
    except BrokenEnvironment:
        raise BrokenEnvironment(
            f"Python {wanted} cannot be found; nox runs on {own.version}. "
            f"Put python{version or ''} on PATH, or run `uv python install {shlex.quote(wanted)}`."
        ) from None
    return probe(found.splitlines()[-1])
