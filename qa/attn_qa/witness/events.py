"""The run's settings, and the file in which this process reports back."""

import json
import os

# Bound now: a test that mocks `open` or `json.dumps` still has it mocked when its outcome is written.
from io import FileIO
from json import dumps
from os import getpid
from typing import Any

RUN_VARIABLE = "ATTN_QA_RUN"
SETTINGS_FILE = "settings.json"

_FOLDER = os.environ.get(RUN_VARIABLE, "")


def _read_settings() -> dict[str, Any]:
    if not os.path.isdir(_FOLDER):
        return {}
    with open(os.path.join(_FOLDER, SETTINGS_FILE), encoding="utf-8") as file:
        return dict(json.load(file))


SETTINGS = _read_settings()


def write(event: str, **fields: object) -> None:
    """Append one line, unbuffered: the process may be killed at any moment."""
    line = dumps({"event": event, **fields}, ensure_ascii=False) + "\n"
    with FileIO(f"{_FOLDER}/{getpid()}.jsonl", "a") as file:
        file.write(line.encode(errors="replace"))  # A result file could not hold a lone surrogate.
