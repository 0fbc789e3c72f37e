"""attn-qa's own output. Its reader may be slow or gone, and its encoding may lack a character."""

import codecs
import io
import os
import select
import sys
from typing import IO, TextIO

# A stream that is ready takes this much at once, even after each byte has become an escape.
_PIECE_BYTES = select.PIPE_BUF // 8


def escape_unencodable() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def say(message: str) -> None:
    """Show progress. It goes to stderr, since stdout may hold a command's JSON."""
    _write(sys.stderr, f"{message}\n")


def is_ready(stream: TextIO) -> bool:
    """Whether a short write would return at once."""
    try:
        return bool(select.select([], [stream], [], 0)[1])
    except io.UnsupportedOperation:  # It is in memory.
        return True


def _write(stream: TextIO, text: str) -> None:
    try:
        print(text, end="", file=stream, flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has what it wanted. The run goes on to its result.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


class Echo:
    """Copies a command's output to stdout. What the reader has not yet taken waits in `backlog`.

    So a reader that stalls, as `less` does, holds up neither the command nor its timeout.
    """

    def __init__(self, backlog: IO[bytes]) -> None:
        self._backlog, self._shown = backlog, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")  # A read can end inside a character.

    def add(self, chunk: bytes) -> None:
        self._backlog.seek(0, os.SEEK_END)
        self._backlog.write(chunk)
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
