"""The commands in a shell script, found without running it. Every branch counts as taken."""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

UNKNOWN = "$UNKNOWN"
_MOST_STATEMENTS = 20_000
_QUOTED = r""""(?:\\.|[^"\\\n])*"|'[^'\n]*'"""
_COMMENT = re.compile(rf"({_QUOTED})|(?:^|(?<=\s))#.*", re.MULTILINE)
_STATEMENT = re.compile(rf"""(?:{_QUOTED}|[^;&|\n"'])+""")
_HERE_DOCUMENT = re.compile(r"""<<-?\s*["']?(\w+)["']?.*?\n\s*\1$""", re.DOTALL | re.MULTILINE)
_SUBSTITUTION = re.compile(r"\$\{\{.*?\}\}|\$\((?:[^()]|\([^()]*\))*\)|`[^`\n]*`")
_ARRAY = re.compile(r"\b(\w+)\+?=\(([^()]*)\)")
_VARIABLE = re.compile(r'"\$\{(\w+)\[[@*]\]\}"|\$\{(\w+)(?:\[[@*]\]|:?[-=]([^{}]*))?\}|\$(\w+)')
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_KEYWORDS = {"do", "then", "else", "if", "elif", "!", "{", "(", "exec", "time", "env", "sudo"}


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    variables: Mapping[str, str]  # Exported by the script, or set for this command alone.
    folder: str  # Where `cd` had led.


def commands(script: str, known: Mapping[str, str], folder: str = ".") -> list[Command]:
    text = _COMMENT.sub(lambda match: match[1] or "", _HERE_DOCUMENT.sub("", script)).replace("\\\n", " ")
    text = _SUBSTITUTION.sub(UNKNOWN, text)
    arrays: dict[str, list[str]] = {}

    def as_text(match: re.Match[str]) -> str:
        """With the values that other branches gave it."""
        arrays.setdefault(match[1], []).extend(re.sub("[\"']", "", match[2]).split())
        return f"{match[1]}='{' '.join(dict.fromkeys(arrays[match[1]]))}'"

    text = _ARRAY.sub(as_text, text)
    return list(_Shell(dict(known), folder).run(_STATEMENT.findall(text)))


@dataclass
class _Shell:
    known: dict[str, str]
    folder: str
    exported: dict[str, str] = field(default_factory=dict)
    budget: int = _MOST_STATEMENTS  # Nested loops multiply.

    def run(self, statements: list[str]) -> Iterator[Command]:
        waiting = iter(statements)
        for statement in waiting:
            self.budget -= 1
            if self.budget < 0:
                return
            match self._words(statement):
                case ["for", name, "in", *values]:
                    body = list(_loop_body(waiting))
                    for value in values:
                        self.known[name] = value
                        yield from self.run(body)
                case ["cd" | "pushd", place]:
                    self.folder = place if place.startswith(("/", "$")) else f"{self.folder}/{place}"
                case ["export", *words]:
                    self.exported |= _assignments(words)
                    self.known |= _assignments(words)
                case words:
                    yield from self._simple(words)

    def _simple(self, words: list[str]) -> Iterator[Command]:
        start = next((at for at, word in enumerate(words) if not _ASSIGNMENT.match(word)), len(words))
        own, words = _assignments(words[:start]), words[start:]
        if not words:
            self.known |= own
        elif len(words) > 2 and words[-3] in ("bash", "sh") and words[-2] in ("-c", "-lc", "-ec"):
            yield from self.run(_STATEMENT.findall(words[-1]))
        else:
            yield Command(tuple(words), self.exported | own, self.folder)

    def _words(self, statement: str) -> list[str]:
        def value(match: re.Match[str]) -> str:
            return self.known.get(match[1] or match[2] or match[4]) or match[3] or UNKNOWN

        try:
            words = shlex.split(_VARIABLE.sub(value, statement))
        except ValueError:
            return []
        while words and words[0] in _KEYWORDS:
            del words[0]
        redirection = (at for at, word in enumerate(words) if re.match(r"\d?[<>]", word))
        return words[: next(redirection, None)]


def _assignments(words: list[str]) -> dict[str, str]:
    return {match[1]: match[2] for match in map(_ASSIGNMENT.match, words) if match}


def _loop_body(statements: Iterator[str]) -> Iterator[str]:
    depth = 1
    for statement in statements:
        depth += bool(re.match(r"\s*(do\s+)?(for|while|until)\b", statement))
        depth -= bool(re.match(r"\s*done\b", statement))
        if not depth:
            return
        yield statement
