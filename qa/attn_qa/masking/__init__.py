"""Keep secrets out of every text that attn-qa stores or prints. docs/reference/safety.md defines them.

A secret is learned once, from where it is named, and is then masked wherever it turns up in this process.
"""

import codecs
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar
from xml.etree import ElementTree

from pydantic import BaseModel

from attn_qa.masking import naming
from attn_qa.masking.known import Known, Span

MASK = "****"

# Fields that hold no outside text, and that programs compare.
_KEPT_FIELDS = {
    *("suite", "architecture", "generation", "variant", "shard", "status", "commit", "run", "collection"),
    *("matrix_hash", "lock_hash", "sha256", "version", "versions", "python", "capability", "name", "kind"),
    *("kernel", "direction", "calling", "environment", "against", "device", "dtype", "layout", "bias"),
    *("ran", "devices", "description"),
}
_LISTS_OF_TESTS = {"tests", "flaky", "not_calling", "passed_tests", "flaky_tests", "gpu_tests"}
_KEPT_ATTRIBUTES = {"tests", "failures", "errors", "skipped", "time", "timestamp"}
_UNFINISHED = re.compile(r"://\S{0,4096}\Z|\x1b\[?[\d;]{0,32}\Z")  # A URL, or a colour code.
_CONTEXT = 4096

R = TypeVar("R", bound=BaseModel)

_known = Known()


def learn(secrets: Iterable[str] = (), *, public: Iterable[str] = ()) -> None:
    """Mask `secrets` from now on, but never what is part of a `public` text, such as a suite's name."""
    global _known
    secrets, public = set(secrets), set(public)
    if not (secrets <= _known.secrets and public <= _known.public):
        _known = Known(_known.secrets | secrets, _known.public | public)


def learn_variables(variables: Mapping[str, str]) -> None:
    """Learn the values that are named like a secret, and the secrets inside the others."""
    learn(value for name, value in variables.items() if naming.is_secret(name, value))
    learn(secret for value in variables.values() for secret in naming.in_command([value]))


def learn_command(words: Sequence[str]) -> None:
    """Learn the arguments that are named like a secret, also inside a script that is one of the words."""
    learn(naming.in_command(words))


def mask(text: str) -> str:
    """Call it before clipping, wrapping or escaping a text."""
    return _replaced(text, _spans(text), 0, len(text))


def mask_urls(text: str) -> str:
    """Only the credentials in its URLs, so that every machine gets the same text."""
    return _replaced(text, sorted(naming.in_urls(text)), 0, len(text))


def mask_record(record: R) -> R:
    """A copy whose outside text is masked. Its field names, numbers, hashes and names stay."""
    fields = (name for name in type(record).model_fields if name not in _KEPT_FIELDS)
    masked = {name: _mask_value(getattr(record, name), name in _LISTS_OF_TESTS) for name in fields}
    return record.model_copy(update=masked)


def mask_xml(document: bytes) -> bytes:
    root = ElementTree.fromstring(document)
    for element in root.iter():
        element.text, element.tail = (text and mask(text) for text in (element.text, element.tail))
        for name in element.attrib.keys() - _KEPT_ATTRIBUTES:
            element.set(name, mask(element.attrib[name]))
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))


class Stream:
    """Masks output that comes in pieces. It holds back only what may be the start of a secret."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._passed = self._held = ""

    def add(self, chunk: bytes, *, last: bool = False) -> str:
        if not chunk and not last:
            return ""
        text = self._passed + self._held + self._decoder.decode(chunk, last)
        spans, start, end = _spans(text), len(self._passed), len(text)
        if not last:
            unfinished = _UNFINISHED.search(text, max(end - _CONTEXT, 0))
            end = min(end - _known.undecided(text), unfinished.start() if unfinished else end)
            end = max(start, next((first for first, after in spans if first < end < after), end))
        self._passed, self._held = text[:end][-_CONTEXT:], text[end:]
        return _replaced(text, spans, start, end)


def _spans(text: str) -> list[Span]:
    """In order, and none touches another."""
    merged: list[Span] = []
    for start, end in sorted({*_known.spans(text), *naming.in_urls(text)}):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _replaced(text: str, spans: Iterable[Span], start: int, end: int) -> str:
    parts = []
    for first, after in spans:
        if max(first, start) < min(after, end):
            parts += [text[start:first], MASK]
            start = after
    return "".join([*parts, text[start:end]])


def _mask_value(value: Any, distinct: bool = False) -> Any:
    match value:
        case str():
            return _mask_key(value) if distinct else mask(value)
        case BaseModel():
            return mask_record(value)
        case dict():
            return {
                _mask_value(key, distinct=True): item if key in _KEPT_FIELDS else _mask_value(item)
                for key, item in value.items()
            }
        case list() | tuple():
            return type(value)(_mask_value(item, distinct) for item in value)
    return value


def _mask_key(key: str) -> str:
    """Two tests or reasons that differ only in a secret must still count as two, in whichever shards."""
    if (masked := mask(key)) == key:
        return key
    return f"{masked} #{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:4]}"
