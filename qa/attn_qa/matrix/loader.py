"""Read matrix.yaml once, and word each problem with its file, line and field."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from attn_qa import files, masking
from attn_qa.matrix import document, ownership, secrets
from attn_qa.matrix.document import MatrixError, Node
from attn_qa.model import limits, rules
from attn_qa.model.matrix import FORMAT_VERSION, NAMED_SECTIONS, Matrix
from attn_qa.model.violation import Location, Violation, choices

_SHOWN_PROBLEMS = 20
_EXPECTED = {
    "string_type": "text; put it in quotes",
    "int_type": "a whole number, without quotes",
    "bool_type": "true or false",
    "tuple_type": "a list, such as [a, b]",
    "dict_type": "a mapping of names to values",
    "model_type": "a mapping of fields to values",
    "too_short": "at least one entry",
}


def load(path: str | Path = "matrix.yaml", *, check_tests: bool = False) -> Matrix:
    """With `check_tests`, also compare the suites with the test files on disk."""
    try:
        text = files.read(Path(path), files.MATRIX)
    except files.FileError as error:
        raise MatrixError(str(error)) from None
    except OSError as error:
        advice = "Name the matrix with --matrix, or write one with `attn-qa init`"
        raise MatrixError(f"{path}: {error.strerror}. {advice}") from None
    return loads(text, path, check_tests=check_tests)


def loads(text: str | bytes, path: str | Path = "matrix.yaml", *, check_tests: bool = False) -> Matrix:
    """Read a matrix that is not on disk, such as a base branch's, as though it were at `path`."""
    source = str(path)
    if files.MATRIX.limit and len(text) > files.MATRIX.limit:
        raise MatrixError(files.MATRIX.too_large(source))
    root = document.parse(text, source)
    data = root.plain()
    secrets.learn_written(data)  # First, since a refusal quotes what it found.
    _refuse(source, root, _outline(data))
    # Top-level `x-` entries hold anchors, as they do in Compose files.
    data = {key: value for key, value in data.items() if not key.startswith("x-")}
    # The folder as a process started in it sees it, so that pytest's paths compare equal to the matrix's.
    place = Path(path).parent.resolve() / Path(path).name
    try:
        matrix = Matrix.model_validate(data, context={"path": place})
    except ValidationError as error:
        _refuse(source, root, _violations(error.errors()))
        raise
    _refuse(source, root, limits.violations(matrix))  # First, since the rules expand it.
    _refuse(source, root, rules.violations(matrix))
    secrets.learn_declared(matrix)
    if check_tests:
        _refuse(source, root, ownership.violations(matrix))
    return matrix


def _refuse(source: str, root: Node, violations: Iterable[Violation]) -> None:
    found = itertools.islice(violations, _SHOWN_PROBLEMS + 1)
    lines = [document.problem(source, root.line_of(field), field, message) for field, message in found]
    if len(lines) > _SHOWN_PROBLEMS:
        lines[-1] = f"{source}: and more problems after these"
    if lines:
        raise MatrixError("\n".join(lines))


def _outline(data: Any) -> Iterator[Violation]:
    """What has to hold before the records are tried."""
    if not isinstance(data, dict):
        yield (), "expected a mapping with version, architectures, environments and suites"
        return
    version = data.get("version", FORMAT_VERSION)
    if version == str(FORMAT_VERSION):
        yield ("version",), f"found {version!r}; expected {_EXPECTED['int_type']}"
    elif type(version) is not int or version != FORMAT_VERSION:
        yield ("version",), f"found {version!r}; this attn-qa reads version {FORMAT_VERSION}"
    # The loader fills these fields in, so pydantic would not refuse them.
    if "path" in data:
        yield _unknown_field(("path",))
    for section in NAMED_SECTIONS:
        if isinstance(records := data.get(section), dict):
            for name, record in records.items():
                for field in ("name", "variant") if isinstance(record, dict) else ():
                    if field in record:
                        yield _unknown_field((section, name, field))


def _violations(errors: list[ErrorDetails]) -> Iterator[Violation]:
    for error in errors:
        # pydantic also calls a list too short when it has refused all of its entries.
        if not (error["type"] == "too_short" and error["input"]):
            yield _violation(error)


def _violation(error: ErrorDetails) -> Violation:
    location = tuple(part for part in error["loc"] if part != "[key]")
    kind, found = error["type"], error["input"]
    if kind == "extra_forbidden":
        return _unknown_field(location)
    if kind == "missing":
        return location, "missing; this field is required"
    if kind == "literal_error":
        expected = choices(found, re.findall(r"'(\w+)'", error["ctx"]["expected"]))
    elif kind in _EXPECTED:
        expected = f"expected {_EXPECTED[kind]}"
    else:
        expected = error["msg"].removeprefix("Value error, ").replace("Input should be", "expected a value")
    return location, f"found {masking.mask(repr(found)):.80}; {expected}"


def _unknown_field(location: Location) -> Violation:
    record: type[BaseModel] = Matrix
    parts = iter(location[:-1])
    for part in parts:
        annotation: Any = record.model_fields[str(part)].annotation
        if arguments := get_args(annotation):  # A mapping or a list: skip the name or the index.
            annotation = next(a for a in arguments if isinstance(a, type) and issubclass(a, BaseModel))
            if type(None) not in arguments:
                next(parts)
        record = annotation
    known = [name for name, field in record.model_fields.items() if not field.exclude]
    return location, f"unknown field; {choices(location[-1], known)}"
