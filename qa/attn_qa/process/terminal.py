"""attn-qa's own output. It shows no secret, and lets no text from outside steer the terminal.

Its reader may be slow or gone, and its encoding may lack a character.
"""

import codecs
import contextlib
import io
import os
import re
import select
import sys
from collections.abc import Iterator
from typing import IO, TextIO, cast

from attn_qa import masking

# A stream that is ready takes this much at once, even after each byte has become an escape.
_PIECE_BYTES = select.PIPE_BUF // 8
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Colours and the return of a progress bar. Code 8 would hide all that follows.
_HARMLESS = re.compile(r"(\x1b\[(?!(?:\d*;)*0*8[;m])[\d;]*m|\r)")


def escape_unencodable() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def spell_out(text: str) -> str:
    """Show control characters as text, since they could repaint a terminal or reorder a line."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


class _Guarded(io.TextIOBase):
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(spell_out(masking.mask(text)))
        return len(text)

    def flush(self) -> None:
        self.stream.flush()

    def close(self) -> None:
        """The stream is not ours to close or, once the guard is gone, to flush."""

    def fileno(self) -> int:
        return self.stream.fileno()

    def isatty(self) -> bool:
        return self.stream.isatty()


@contextlib.contextmanager
def guarded_output() -> Iterator[None]:
    """Mask and spell out all that is printed inside. A child process keeps the real streams."""
    out, err = (cast(TextIO, _Guarded(unguarded(stream))) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield


def unguarded(stream: TextIO) -> TextIO:
    """For text that is safe already and has codes of its own, or that a program will read."""
    return stream.stream if isinstance(stream, _Guarded) else stream


def say(message: str) -> None:
    """Show progress. It goes to stderr, since stdout may hold a command's JSON."""
    _write(sys.stderr, f"{spell_out(masking.mask(message))}\n")


def is_ready(stream: TextIO) -> bool:
    """Whether a short write would return at once."""
    try:
        return bool(select.select([], [stream], [], 0)[1])
    except io.UnsupportedOperation:  # It is in memory.
        return True


def _write(stream: TextIO, text: str) -> None:
    try:
        print(text, end="", file=unguarded(stream), flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has what it wanted. The run goes on to its result.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


class Echo:
    """Copies a command's output to stdout. What the reader has not yet taken waits in `backlog`.

    So a reader that stalls, as `less` does, holds up neither the command nor its timeout.
    """

    def __init__(self, backlog: IO[bytes], *, colours: bool) -> None:
        self._backlog, self._shown, self._colours = backlog, 0, colours
        self._masked = masking.Stream()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")  # A read can end inside a character.

    def add(self, chunk: bytes, *, last: bool = False) -> None:
        text = self._masked.add(chunk, last=last)
        parts = _HARMLESS.split(text) if self._colours else [text]
        parts[::2] = map(spell_out, parts[::2])
        self._backlog.seek(0, os.SEEK_END)
        self._backlog.write("".join(parts).encode())
        self.show(wait=False)

    def show(self, *, wait: bool) -> None:
        self._backlog.seek(self._shown)
        while wait or is_ready(sys.stdout):
            if not (piece := self._backlog.read(_PIECE_BYTES)):
                self._backlog.truncate(0)
                self._shown = 0
                return
            self._shown += len(piece)
            _write(sys.stdout, self._decoder.decode(piece))
