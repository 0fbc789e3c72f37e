"""Inside a job on GitHub: its variables, and the lines on stdout that the runner acts on."""

import contextlib
import os
import secrets
from collections.abc import Iterator

from attn_qa.report.text import printable

_DATA = {ord("%"): "%25", ord("\n"): "%0A"}
_PROPERTY = _DATA | {ord(":"): "%3A", ord(","): "%2C"}


def in_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def checked_out_commit() -> str | None:
    """For a checkout that came as an archive, as it does in a container with no git."""
    return os.environ.get("GITHUB_SHA")


def error(title: str, message: str, file: str | None = None, line: int | None = None) -> str:
    given = {"title": title, "file": file, "line": line if file else None}
    properties = (f"{key}={printable(str(text)).translate(_PROPERTY)}" for key, text in given.items() if text)
    return f"::error {','.join(properties)}::{printable(message).translate(_DATA)}"


@contextlib.contextmanager
def commands_stopped() -> Iterator[None]:
    """Have the runner take all that is printed inside as text."""
    if not in_actions():
        yield
        return
    token = secrets.token_hex(16)
    print(f"::stop-commands::{token}", flush=True)
    try:
        yield
    finally:
        print(f"\n::{token}::", flush=True)
