"""Make text from outside fit to be printed or stored: no secret in it, and nothing that a terminal obeys."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any, TypeVar
from urllib.parse import quote, unquote

MASK = "****"
_SHORTEST_SECRET = 6  # shorter values, such as "1" and "false", turn up in any text
_SECRET_NAME = re.compile(
    r"(token|secret|password|passwd|passphrase|credentials?|signature|(api|access|private)key|[-_]key"
    r"|(^|[-_])(auth|authorization|pat|pass|sig))(?![a-z])(?!.*[-_](file|path|dir|sock|url|id)$)",
    re.IGNORECASE,
)
_USER = re.compile(r"(?<=://)(?!git@)[^/\s]+(?=@)")  # with or without a password, since a token may be either
_ASSIGNMENT = re.compile(r"""(?<![\w-])(?:(--[\w-]+) +(?!-)|([\w-]+)=)(?=("[^"]*"|'[^']*'|[^\s&#'"]+))""")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

_Data = TypeVar("_Data")


def masked(data: _Data) -> _Data:
    """A text, or every text in data as JSON holds it.

    Secrets are the values of variables and arguments that are named like one, and the credentials in URLs.
    """
    secrets = sorted(set(_secrets()), key=len, reverse=True)

    def walk(value: Any) -> Any:
        if isinstance(value, dict):
            return {walk(key): walk(each) for key, each in value.items()}
        if isinstance(value, list):
            return [*map(walk, value)]
        return _masked_text(value, secrets) if isinstance(value, str) else value

    return walk(data)  # type: ignore[no-any-return]


def _secrets() -> Iterator[str]:
    """Each as it is, and as an error or a URL would spell it."""
    for name, value in os.environ.items():
        found = [unquote(user.rpartition(":")[2]) for user in _USER.findall(value)]
        if _SECRET_NAME.search(name):
            found += [value.strip(), *map(str.strip, value.splitlines())]
        for secret in found:
            if len(secret) >= _SHORTEST_SECRET:
                yield from (secret, repr(secret)[1:-1], quote(os.fsencode(secret), safe=""))


def _masked_text(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    text = _without_named_values(_USER.sub(MASK, text))
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def _without_named_values(text: str) -> str:
    """As in `--hf-token X` and `?token=X`. One may lie inside another's value, as in `--url=...?token=X`."""
    pieces, done = [], 0
    for match in _ASSIGNMENT.finditer(text):
        if match.start(3) >= done and _SECRET_NAME.search(match[1] or match[2]):
            pieces += [text[done : match.start(3)], MASK]
            done = match.end(3)
    return "".join([*pieces, text[done:]])
