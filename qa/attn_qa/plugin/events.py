"""The run's settings, and the file in which this process reports back."""

import json
import os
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
    with open(os.path.join(_FOLDER, f"{os.getpid()}.jsonl"), "ab", buffering=0) as file:
        file.write(json.dumps({"event": event, **fields}).encode() + b"\n")
