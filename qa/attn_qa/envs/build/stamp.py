"""What a finished build knew. It is written last, so a venv without one was never finished."""

import contextlib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from attn_qa import files
from attn_qa.envs.wheelhouse.manifest import Manifest
from attn_qa.files import folders

FILE = "attn-qa.json"
STAMP = files.Kind("a venv's stamp", files.json_with("inputs", "format"))


class Stamp(BaseModel):
    format: Literal[2] = 2
    inputs: dict[str, str]
    """What the venv was built from, under the words that say so when one changes."""
    configuration: str = ""
    identities: dict[str, str] = {}
    borrowed: dict[str, str] = {}
    manifests: list[Manifest] = []
    project: str | None = None
    fingerprints: dict[str, str] = {}
    as_published: dict[str, str] = {}
    verified: dict[str, str] = {}

    def write(self, folder: Path) -> None:
        files.write(folder / FILE, self.model_dump_json(), files.OWN)


def read_stamp(folder: Path) -> Stamp | None:
    """None for one in another format too: a venv can always be built again."""
    try:
        return Stamp.model_validate_json(files.read(folder / FILE, STAMP))
    except (OSError, ValidationError):
        return None


def discard_stamp(folder: Path) -> None:
    if files.is_kind(folder / FILE, STAMP):
        with contextlib.suppress(files.FileError):  # A full disk must not keep space from being freed.
            folders.mark(folder)  # The stamp may be all that tells the venv for ours.
        files.delete(folder / FILE, STAMP)
