"""What a finished build knew. It is written last, so a venv without one was never finished."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from attn_qa.envs.files import replace_text
from attn_qa.envs.manifest import Manifest

FILE = "attn-qa.json"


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
        replace_text(folder / FILE, self.model_dump_json())


def read_stamp(folder: Path) -> Stamp | None:
    """None for one in another format too: a venv can always be built again."""
    try:
        return Stamp.model_validate_json((folder / FILE).read_bytes())
    except (OSError, ValidationError):
        return None


def discard_stamp(folder: Path) -> None:
    (folder / FILE).unlink(missing_ok=True)
