"""Set a suite's field in the text of a matrix, and leave every other character where it is."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml


@dataclass
class _Span:
    """Where a value stands. An alias is a value of its own, and is not followed."""

    event: Any
    end: int
    entries: dict[str, tuple[Any, "_Span"]] = field(default_factory=dict)  # Each key's event, and its value.

    @property
    def start(self) -> int:
        return int(self.event.start_mark.index)


def set_number(text: str, suite: str, name: str, number: int) -> str:
    events = yaml.parse(text, Loader=yaml.SafeLoader)  # libyaml would not count a byte order mark.
    root = _read(next(event for event in events if isinstance(event, yaml.NodeEvent)), events)
    return _set(text, root, ["suites", suite, name], number, _anchors(root))


def _read(event: Any, events: Iterator[Any]) -> _Span:
    span = _Span(event, event.end_mark.index)
    if isinstance(event, yaml.CollectionStartEvent):
        while not isinstance(inner := next(events), yaml.CollectionEndEvent):
            is_key = isinstance(event, yaml.MappingStartEvent)
            value = _read(next(events) if is_key else inner, events)
            span.entries[inner.value if is_key else str(len(span.entries))] = inner, value
            span.end = value.end
        if event.flow_style:
            assert inner.end_mark
            span.end = inner.end_mark.index
    return span


def _anchors(span: _Span) -> dict[str, _Span]:
    found = {name: each for _, value in span.entries.values() for name, each in _anchors(value).items()}
    if span.event.anchor and not isinstance(span.event, yaml.AliasEvent):
        found[span.event.anchor] = span
    return found


def _set(text: str, span: _Span, path: list[str], number: int, anchors: dict[str, _Span]) -> str:
    key, is_alias = path[0] if path else "", isinstance(span.event, yaml.AliasEvent)
    if not path:
        anchor = f"&{span.event.anchor} " if span.event.anchor and not is_alias else ""
        return f"{text[: span.start]}{anchor}{number}{text[span.end :]}"
    if key in span.entries:
        return _set(text, span.entries[key][1], path[1:], number, anchors)
    if len(path) > 1:  # The suite is written where an anchor is defined.
        home = next(each for each in _merged(span, anchors) if key in each.entries)
        return _set(text, home, path, number, anchors)
    if is_alias:
        return f"{text[: span.start]}{{<<: *{span.event.anchor}, {key}: {number}}}{text[span.end :]}"
    last_key, last = list(span.entries.values())[-1]
    if span.event.flow_style:
        return f"{text[: last.end]}, {key}: {number}{text[last.end :]}"
    newline = "\r\n" if "\r\n" in text else "\n"
    line = f"{' ' * last_key.start_mark.column}{key}: {number}"
    line_end = text.find("\n", last.end - 1) + 1  # A block of text ends after its line's end.
    return f"{text[:line_end]}{line}{newline}{text[line_end:]}" if line_end else f"{text}{newline}{line}"


def _merged(span: _Span, anchors: dict[str, _Span]) -> Iterator[_Span]:
    """A mapping, then those that it takes entries from, in the order in which they win."""
    if isinstance(span.event, yaml.AliasEvent):
        yield from _merged(anchors[str(span.event.anchor)], anchors)
    elif isinstance(span.event, yaml.SequenceStartEvent):
        yield from (each for _, value in span.entries.values() for each in _merged(value, anchors))
    else:
        yield span
        if "<<" in span.entries:
            yield from _merged(span.entries["<<"][1], anchors)
