"""The secrets that this process has learned, and where a text holds one or a piece of one."""

import html
import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from urllib.parse import quote, quote_plus, unquote
from xml.sax.saxutils import escape

Span = tuple[int, int]

# To mask these would hide nothing: what is masked in "**** passed" is plain.
_SAYS_NOTHING = re.compile(
    r"(?is).{0,2}|[\d.-]{3}|true|false|yes|off|none|null|auto|-----(BEGIN|END) .*-----"
)
_LONG = 8  # A shorter secret is masked only as a word of its own. So much of either end is masked too.
_MIDDLE = 12
_BESIDE_ELLIPSIS = 4
_ELLIPSES = ("...", " [...] ", "…")
_ESCAPE = re.compile(r"(\\[nrt]|%\w\w|\x1b\[[\d;]*m)\Z")  # It ends in a letter, and is no word.
_PROBE = 6  # Any piece from the middle holds one of the probes that a secret is cut into.


class Known:
    """`public` texts are names that others will compare. What is part of one cannot be kept secret."""

    def __init__(self, secrets: frozenset[str] = frozenset(), public: frozenset[str] = frozenset()) -> None:
        self.secrets, self.public = secrets, public

    def spans(self, text: str) -> Iterator[Span]:
        for form, probes in self._probes.items():
            for probe, offset in probes:
                at = text.find(probe)
                while at >= 0:
                    start, end = _grown(text, at, form, offset)
                    if _gives_away(form, text, start, end) and text[start:end] not in self._public_text:
                        yield start, end
                    at = text.find(probe, at + 1)

    def undecided(self, text: str) -> int:
        """How many characters at the end of `text` may turn out to be part of a secret."""
        count = 0
        before_dots = re.sub(r"\.{1,2}\Z", "", text)  # They may become an ellipsis.
        for whole in (text, before_dots):
            length = 0
            while length < len(whole) and any(whole[-length - 1 :] in form for form in self._probes):
                length += 1
            if length:
                count = max(count, length + len(text) - len(whole))
        return count

    @cached_property
    def _public_text(self) -> str:
        return "\n".join(self.public)

    @cached_property
    def _probes(self) -> dict[str, set[tuple[str, int]]]:
        """For each spelling of each secret: short texts to search for, with their places in it."""
        probes = {}
        for form in {form for secret in self.secrets for form in _forms(secret)}:
            if len(form) < _LONG:
                probes[form] = {(form, 0)}
                continue
            ends = {(form[at : at + _BESIDE_ELLIPSIS], at) for at in (0, len(form) - _BESIDE_ELLIPSIS)}
            inner = range(_PROBE, len(form) - _PROBE + 1, _PROBE)
            probes[form] = ends | {(form[at : at + _PROBE], at) for at in inner}
        return probes


def _forms(secret: str) -> Iterable[str]:
    """Each of its lines, in each spelling that Python, JSON, XML, a URL or a shell gives it."""
    for text in map(str.strip, secret.splitlines()):
        text = re.sub(r"^\w+://", "", text)  # Or every URL would seem to start like it.
        if _SAYS_NOTHING.fullmatch(text):
            continue
        raw = text.encode(errors="replace")
        spellings = {
            text,
            repr(text)[1:-1],
            repr(f'{text}"')[1:-2],  # Inside a text that has both kinds of quote.
            repr(raw)[2:-1],
            ascii(text)[1:-1],
            json.dumps(text)[1:-1],
            json.dumps(text, ensure_ascii=False)[1:-1],
            html.escape(text),
            escape(text),
            escape(text, {'"': "&quot;"}),
            quote(raw),
            quote(raw, safe=""),
            quote_plus(raw),
            unquote(text),
            text.replace("'", "'\"'\"'"),
        }
        yield from (each for each in spellings if not _SAYS_NOTHING.fullmatch(each))


def _grown(text: str, at: int, form: str, offset: int) -> Span:
    """The whole run around `at` in which `text` agrees with `form`."""
    shift = at - offset
    if shift >= 0 and text.startswith(form, shift):
        return shift, shift + len(form)
    start = end = at
    while start > max(shift, 0) and text[start - 1] == form[start - 1 - shift]:
        start -= 1
    while end < min(len(text), shift + len(form)) and text[end] == form[end - shift]:
        end += 1
    return start, end


def _gives_away(form: str, text: str, start: int, end: int) -> bool:
    piece = text[start:end]
    if len(form) < _LONG:
        follows_word = text[start - 1 : start].isalnum() and not _ESCAPE.search(
            text, max(start - 16, 0), start
        )
        return not follows_word and not text[end : end + 1].isalnum()
    leads, trails = form.startswith(piece), form.endswith(piece)
    return (
        len(piece) >= (_LONG if leads or trails else _MIDDLE)
        or (leads and text.startswith(_ELLIPSES, end))
        or (trails and text.endswith(_ELLIPSES, 0, start))
    )
