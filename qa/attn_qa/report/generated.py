"""Write a generated file or section, or check it and print the difference."""

import argparse
import codecs
import difflib
import os
from dataclasses import dataclass
from pathlib import Path

from attn_qa import files
from attn_qa.errors import QaError

# Markdown is any text, so only a file's name or our own words in it tell it from code.
_MARKDOWN = files.Kind("a Markdown file", lambda content: True)
_WRITTEN_BY_US = files.Kind(
    _MARKDOWN.name, files.holding(rb"(?m)^\s*<!-- attn-qa \w+: start -->|^## Gate \w+: ")
)


def markdown_kind(path: Path) -> files.Kind:
    target = Path(os.path.realpath(path))
    named_so = target.suffix.lower() in (".md", ".markdown", ".mdx") or target.name == "README"
    return _MARKDOWN if named_so else _WRITTEN_BY_US


@dataclass(frozen=True)
class Document:
    """A text file with plain newlines, which is saved again with the BOM and line endings it had."""

    path: Path
    kind: files.Kind
    text: str = ""
    encoding: str = "utf-8"
    newline: str = "\n"

    @classmethod
    def read(cls, path: Path, kind: files.Kind) -> "Document":
        if not path.exists() or files.is_stream(path):
            return cls(path, kind)
        data = files.read(path, kind)
        encoding = "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError as error:
            raise QaError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from None
        return cls(path, kind, text.replace("\r\n", "\n"), encoding, "\r\n" if "\r\n" in text else "\n")

    @classmethod
    def read_markdown(cls, path: Path) -> "Document":
        return cls.read(path, markdown_kind(path))

    def save(self, text: str) -> None:
        files.write(self.path, text.replace("\n", self.newline).encode(self.encoding), self.kind)


def add_check_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check", action="store_true", help="write nothing; print the difference, and fail if there is one"
    )


def with_section(document: Document, name: str, body: str) -> str:
    """The document with `body` between its markers. One that has none gets them at its end."""
    start, end = f"<!-- attn-qa {name}: start -->", f"<!-- attn-qa {name}: end -->"
    lines = document.text.split("\n")
    starts, ends = ([n for n, line in enumerate(lines) if line.strip() == mark] for mark in (start, end))
    if not starts and not ends:
        before = document.text.rstrip("\n") + "\n\n" if document.text else ""
        return f"{before}{start}\n\n{body}\n{end}\n"
    if len(starts) != 1 or len(ends) != 1 or starts > ends:
        line = min(starts + ends) + 1
        raise QaError(f"{document.path}:{line}: expected one line `{start}` and, below it, one line `{end}`")
    return "\n".join([*lines[: starts[0] + 1], "", body, *lines[ends[0] :]])


def update(document: Document, text: str, *, command: str, check: bool) -> bool:
    """Return whether the file now holds `text`."""
    name = os.path.relpath(document.path)
    if document.text == text:
        print(f"{name} is up to date")
    elif check:
        old, new = document.text.split("\n"), text.split("\n")
        print("\n".join(difflib.unified_diff(old, new, name, f"{name} (generated)", lineterm="")))
        print(f"{name} is out of date: run `attn-qa {command}`")
        return False
    else:
        document.save(text)
        if not files.is_stream(document.path):
            print(f"wrote {name}")
    return True
