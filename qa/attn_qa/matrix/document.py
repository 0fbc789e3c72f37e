"""YAML text to plain data that remembers its lines, refusing all that YAML would change or drop."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from attn_qa.errors import QaError
from attn_qa.model.violation import Location

MAX_VALUES = 200_000
MAX_DEPTH = 20
_CHARACTERS_A_VALUE = 50  # A long text counts as several values.

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_BOOLEANS = {"true": True, "false": False}
_RESOLVER = yaml.resolver.Resolver()


class MatrixError(QaError):
    """The matrix cannot be used. Each line of the message is one problem: file, line, field and cause."""


@dataclass(frozen=True)
class Node:
    line: int
    value: Any  # A scalar, a list of nodes, or a dict of nodes.
    size: int = 1  # How many values it holds once aliases are expanded.
    depth: int = 0

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    def line_of(self, location: Location) -> int:
        """The line of `location`, or of the nearest thing around it that the file has."""
        node = self
        for part in location:
            if not node.depth:
                break
            try:
                node = node.value[part]
            except (LookupError, TypeError):
                break
        return node.line


def problem(source: str, line: int, location: Location, message: str) -> str:
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    return f"{source}:{line}: {field[1:]}: {message}" if field else f"{source}:{line}: {message}"


def parse(text: str | bytes, source: str) -> Node:
    try:
        return _Composer(yaml.parse(text, Loader=yaml.CSafeLoader), source).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        advice = "Use plain spaces (no tabs or no-break spaces), and quote text that starts with a symbol"
        if re.match(rb"\s*```", text.encode() if isinstance(text, str) else text):
            advice = "Remove the ``` lines of the Markdown code fence around it"
        raise MatrixError(
            problem(source, line, (), f"not YAML: {error.problem}{context}. {advice}")
        ) from None
    except yaml.reader.ReaderError as error:
        data = text.encode() if isinstance(text, str) else text
        line = data.count(b"\n", 0, error.position) + 1
        raise MatrixError(problem(source, line, (), f"{error.reason}; expected UTF-8 text")) from None


class _Composer:
    """Works from events, so that a limit stops the parser before it has done the work."""

    def __init__(self, events: Iterator[Any], source: str) -> None:
        self._events = events
        self._source = source
        self._anchors: dict[str, Node] = {}

    def _error(self, event: Any, location: Location, message: str) -> MatrixError:
        return MatrixError(problem(self._source, event.start_mark.line + 1, location, message))

    def document(self) -> Node:
        next(self._events)
        if isinstance(start := next(self._events), yaml.StreamEndEvent):
            raise self._error(start, (), "the file is empty; expected a matrix, starting with `version: 1`")
        root = self._node(next(self._events), ())
        next(self._events)
        if not isinstance(end := next(self._events), yaml.StreamEndEvent):
            raise self._error(end, (), "a second YAML document starts here; expected one")
        return root

    def _node(self, event: Any, location: Location) -> Node:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, location, f"*{event.anchor} needs a whole &{event.anchor} above it")
            return self._anchors[event.anchor]
        if event.tag:
            raise self._error(event, location, f"found the tag {event.tag}; quote text that starts with '!'")
        line = event.start_mark.line + 1
        if isinstance(event, yaml.ScalarEvent):
            node = Node(line, self._scalar(event, location), 1 + len(event.value) // _CHARACTERS_A_VALUE)
        else:
            self._check_limits(event, location, 0, 0)
            value: Any
            if isinstance(event, yaml.SequenceStartEvent):
                children = value = self._sequence(location)
            else:
                value = self._mapping(location)
                children = list(value.values())
            depth = 1 + max((child.depth for child in children), default=0)
            node = Node(line, value, 1 + sum(child.size for child in children), depth)
            self._check_limits(event, location, node.size, node.depth)
        if event.anchor:
            if event.anchor in self._anchors:
                raise self._error(event, location, f"&{event.anchor} is defined twice; expected a new name")
            self._anchors[event.anchor] = node
        return node

    def _check_limits(self, event: Any, location: Location, size: int, depth: int) -> None:
        if size > MAX_VALUES:
            raise self._error(
                event, location, f"with its aliases it expands past {MAX_VALUES:,} values, the limit"
            )
        if len(location) + depth > MAX_DEPTH:
            raise self._error(event, location[:3], f"nested more than {MAX_DEPTH} deep")

    def _scalar(self, event: Any, location: Location) -> Any:
        text = event.value
        if event.style:
            return text
        if _INTEGER.fullmatch(text):
            return int(text)
        if text.lower() in _BOOLEANS:
            return _BOOLEANS[text.lower()]
        kind = _RESOLVER.resolve(yaml.ScalarNode, text, (True, False)).rpartition(":")[2]
        if kind == "null":
            raise self._error(event, location, 'has no value; give one ({}, [] or "" if empty) or remove it')
        if kind != "str":
            advice = {"bool": ", or true or false", "int": ", or plain digits"}.get(kind, "")
            raise self._error(event, location, f'YAML reads {text} as {kind}; write "{text}"{advice}')
        return text

    def _sequence(self, location: Location) -> list[Node]:
        items: list[Node] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.append(self._node(event, (*location, len(items))))
        return items

    def _mapping(self, location: Location) -> dict[str, Node]:
        own: dict[str, Node] = {}
        size = 0
        while not isinstance(key := next(self._events), yaml.MappingEndEvent):
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarEvent) or key.tag:
                raise self._error(key, location, "expected a plain name before the colon")
            field = (*location, key.value)
            if key.value in own:
                raise self._error(key, field, f"given twice, first on line {own[key.value].line}; keep one")
            node = self._node(next(self._events), field)
            own[key.value] = Node(line, node.value, node.size, node.depth)
            size += node.size
            self._check_limits(key, field, size, 0)
        merged: dict[str, Node] = {}
        if merge := own.pop("<<", None):
            for base in reversed(merge.value if isinstance(merge.value, list) else [merge]):
                if not isinstance(base.value, dict):
                    message = "expected an alias of a mapping, or a list of them"
                    raise MatrixError(problem(self._source, merge.line, (*location, "<<"), message))
                merged |= base.value
        return merged | own
