"""Set or remove a field in the text of a matrix, and leave every other character where it is."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from attn_qa import files
from attn_qa.errors import QaError
from attn_qa.matrix import document


@dataclass
class _Span:
    """Where a value stands. An alias is a value of its own, and is not followed."""

    event: Any
    end: int
    entries: dict[str, tuple[Any, "_Span"]] = field(default_factory=dict)  # Each key's event, and its value.

    @property
    def start(self) -> int:
        return int(self.event.start_mark.index)


def read_text(path: Path) -> str:
    """With its own line endings and byte order mark."""
    try:
        return files.read(path, files.MATRIX).decode()
    except UnicodeDecodeError:
        raise QaError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def set_number(text: str, suite: str, name: str, number: int) -> str:
    root = _root(text)
    return _set(text, root, ["suites", suite, name], str(number), _anchors(root))


def set_environment(text: str, source: Path, name: str, fields: Mapping[str, Any]) -> str:
    """A field whose value is None is removed."""
    expected = document.parse(text, str(source)).plain()
    record = expected["environments"][name] | dict(fields)
    record = {key: value for key, value in record.items() if value is not None}
    expected["environments"] = expected["environments"] | {name: record}
    for key, value in fields.items():
        text, written = _without(text, ["environments", name], key), _on_one_line(value)
        if value is not None:
            root = _root(text)
            text = _set(text, root, ["environments", name, key], written, _anchors(root))
    if document.parse(text, str(source)).plain() != expected:
        raise QaError(f"{source}: the environment {name} is tied to an anchor; write it out in full first")
    return text


def _on_one_line(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=1 << 20).strip()[1:-1]


def _without(text: str, path: list[str], key: str) -> str:
    span = _root(text)
    for name in path:
        span = span.entries[name][1] if name in span.entries else _Span(None, 0)
    if key not in span.entries:
        return text
    start, end = span.entries[key][0].start_mark.index, span.entries[key][1].end
    if span.event.flow_style:
        rest = text[end:].lstrip()
        return (
            text[:start] + rest[1:].lstrip(" ") if rest[0] == "," else text[:start].rstrip(", ") + text[end:]
        )
    return text[: text.rfind("\n", 0, start) + 1] + text[text.find("\n", end - 1) + 1 or len(text) :]


def _root(text: str) -> _Span:
    events = yaml.parse(text, Loader=yaml.SafeLoader)  # libyaml would not count a byte order mark.
    return _read(next(event for event in events if isinstance(event, yaml.NodeEvent)), events)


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


def _set(text: str, span: _Span, path: list[str], value: str, anchors: dict[str, _Span]) -> str:
    key, is_alias = path[0] if path else "", isinstance(span.event, yaml.AliasEvent)
    if not path:
        anchor = f"&{span.event.anchor} " if span.event.anchor and not is_alias else ""
        return f"{text[: span.start]}{anchor}{value}{text[span.end :]}"
    if key in span.entries:
        return _set(text, span.entries[key][1], path[1:], value, anchors)
    if len(path) > 1:  # The record is written where an anchor is defined.
        home = next(each for each in _merged(span, anchors) if key in each.entries)
        return _set(text, home, path, value, anchors)
    if is_alias:
        return f"{text[: span.start]}{{<<: *{span.event.anchor}, {key}: {value}}}{text[span.end :]}"
    last_key, last = list(span.entries.values())[-1]
    if span.event.flow_style:
        return f"{text[: last.end]}, {key}: {value}{text[last.end :]}"
    newline = "\r\n" if "\r\n" in text else "\n"
    line = f"{' ' * last_key.start_mark.column}{key}: {value}"
    line_end = text.find("\n", last.end - 1) + 1  # A block of text ends after its line's end.
    return f"{text[:line_end]}{line}{newline}{text[line_end:]}" if line_end else f"{text}{newline}{line}"


def _merged(span: _Span, anchors: dict[str, _Span]) -> Iterator[_Span]:
    """A mapping, then those that it takes entries from, in the order in which they win."""
    if isinstance(span.event, yaml.AliasEvent):
        yield from _merged(anchors[str(span.event.anchor)], anchors)
    elif isinstance(span.event, yaml.SequenceStartEvent):
        yield from (each for _, item in span.entries.values() for each in _merged(item, anchors))
    else:
        yield span
        if "<<" in span.entries:
            yield from _merged(span.entries["<<"][1], anchors)
