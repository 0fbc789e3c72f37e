"""Kinds of file, each told by what it holds. A kind that one module alone writes is defined there."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from attn_qa import masking

MB = 1_000_000
LIMIT = 20 * MB
LOG_HEADER = b"# attn-qa log\n"


@dataclass(frozen=True)
class Kind:
    name: str  # As it reads in a message: "a result".
    recognises: Callable[[bytes], object]  # From a file's first LIMIT bytes.
    limit: int | None = LIMIT  # The most that is read, and so the most that is written.
    mask: Callable[[bytes], bytes] | None = None  # None for the user's own files, and for uv's.

    def too_large(self, source: object) -> str:
        return f"{source}: larger than the limit of {(self.limit or LIMIT) / MB:g} MB for {self.name}"


def holding(pattern: bytes) -> Callable[[bytes], object]:
    return lambda content: re.search(pattern, content)


def json_with(first: str, *others: str) -> Callable[[bytes], bool]:
    """An object with these keys, or none. One that cannot be parsed counts if it begins as we write it."""

    def recognises(content: bytes) -> bool:
        try:
            data = json.loads(content)
        except (ValueError, RecursionError):
            return bool(re.match(rb'\{\s*("(version|format)": ?\d+,\s*)?"%b":' % first.encode(), content))
        return isinstance(data, dict) and (not data or data.keys() >= {first, *others})

    return recognises


RESULT = Kind("a result", json_with("suite", "architecture", "status", "matrix_hash"))
REPORT = Kind("a report of `attn-qa run`", json_with("command", "exit_status", "problems", "kernels"), None)
RECORDING = Kind(
    "a recording",
    # One that was written by hand may have no `left_out`.
    lambda content: json_with("left_out", "calls")(content) or json_with("calls", "version")(content),
)
JUNIT = Kind("a JUnit file", holding(rb"\A(<\?xml[^>]*>)?\s*<testsuites?\b"), None, masking.mask_xml)
MATRIX = Kind(
    "a matrix",
    holding(rb"""(?m)(^|\A\xef\xbb\xbf|[{,] *)(suites|architectures|["'](suites|architectures)["']) *:"""),
    1 * MB,
)
# The logs of version 0.1 have no header. That of a venv's build begins with uv's own words.
LOG = Kind("a log", holding(rb"\A(%b|Using C?Python )" % LOG_HEADER), None)
OWN = Kind("a working file", lambda content: True, None)
"""Only for a file inside a folder that attn-qa has made, such as a temporary one or a venv."""
