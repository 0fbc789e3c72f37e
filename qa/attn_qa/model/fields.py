"""The kinds of value that matrix.yaml holds."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, TypeVar

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, BeforeValidator, Field, StrictInt, StrictStr

from attn_qa.model import globs

Generation = Literal["none", "fa2", "fa3", "fa4"]
Direction = Literal["forward", "backward"]
Trigger = Literal["pull_request", "label", "merge_queue", "push", "nightly", "manual"]
PermittedConcession = Literal[
    "cut_down_wheel", "image_torch", "shared_gpu", "dirty_tree", "flaky", "unhashed_wheel"
]

T = TypeVar("T")


def _matching(pattern: str, accepted: str) -> AfterValidator:
    compiled = re.compile(pattern)

    def check(text: str) -> str:
        if not compiled.fullmatch(text):
            raise ValueError(f"expected {accepted}")
        return text

    return AfterValidator(check)


def _digits_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _one_as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _distinct(items: tuple[T, ...]) -> tuple[T, ...]:
    seen = set()
    for item in items:
        if item in seen:
            raise ValueError(f"{item!r} is listed twice; expected each entry once")
        seen.add(item)
    return items


def _not_negated_first(items: tuple[str, ...]) -> tuple[str, ...]:
    if items and items[0].startswith("!"):
        raise ValueError("expected a glob before the first `!`, which only takes files out again")
    return items


def _capability(text: str) -> str:
    try:
        if SpecifierSet(text):
            return text
    except InvalidSpecifier:
        pass
    raise ValueError('expected a range of compute capabilities, such as "==9.0" or ">=10.0"')


def _requirement(text: str) -> str:
    try:
        Requirement(text)
    except InvalidRequirement:
        raise ValueError('expected a requirement, such as "quack-kernels==0.6.5"') from None
    return text


def _version(text: str) -> str:
    try:
        Version(text)
    except InvalidVersion:
        raise ValueError('expected one exact version, such as "2.8.3"') from None
    return text


def _inside_repository(text: str) -> str:
    file, separator, test = text.partition("::")
    path = PurePosixPath(file)
    if path.is_absolute() or ".." in path.parts or "\\" in file or str(path).startswith(("-", "@")):
        raise ValueError("expected a path inside the matrix's folder, with forward slashes")
    return f"{path}{separator}{test}"


Line = Annotated[StrictStr, _matching(r"[^\x00-\x1f]*\S[^\x00-\x1f]*", "one line of text")]
Text = Annotated[
    StrictStr,
    _matching(r"[^\x00]*", "text with no NUL character"),
    BeforeValidator(_digits_as_text, json_schema_input_type=str | int),
]
Name = Annotated[
    StrictStr,
    _matching(r"[A-Za-z][A-Za-z0-9_-]{0,63}", "a letter, then up to 63 letters, digits, '_' or '-'"),
]
Kernel = Name  # A built-in family, or one of the matrix's own.
Function = Annotated[
    StrictStr, _matching(r"\w+(\.\w+)*:\w+", 'module:function, such as "tests.readers:mine"')
]
EntryPoint = Annotated[
    StrictStr,
    _matching(
        r"\w+(\.\w+)*:\w+(\.\w+)*|[\w*]+::\w+",
        'module:function, such as "pkg._C:fwd", or namespace::operator',
    ),
]
VariableName = Annotated[StrictStr, _matching(r"[A-Za-z_][A-Za-z0-9_]*", "a variable name, such as MAX_JOBS")]
VariablePattern = Annotated[
    StrictStr, _matching(r"[A-Za-z_][A-Za-z0-9_]*\*?", "a variable name, or a prefix such as HF_*")
]
Variables = dict[VariableName, Text]
Package = Annotated[
    StrictStr,
    _matching(r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?", "a package name with no version"),
    AfterValidator(lambda name: str(canonicalize_name(name))),
]
Commit = Annotated[StrictStr, _matching(r"[0-9a-f]{40}", "a full commit hash; a branch or tag can move")]
Url = Annotated[StrictStr, _matching(r"(https?|file)://\S+", "an http, https or file URL")]
PythonVersion = Annotated[StrictStr, _matching(r"3\.\d+(\.\d+)?", 'a Python version, such as "3.12"')]
Cron = Annotated[StrictStr, _matching(r"[\w*/,-]+( [\w*/,-]+){4}", 'five cron fields, such as "17 3 * * *"')]
Capability = Annotated[StrictStr, AfterValidator(_capability)]
PackageRequirement = Annotated[Line, AfterValidator(_requirement)]
PackageVersion = Annotated[Line, AfterValidator(_version)]
RepositoryPath = Annotated[Line, AfterValidator(_inside_repository)]
Glob = Annotated[Line, AfterValidator(globs.checked)]
Command = Annotated[tuple[Text, ...], Field(min_length=1)]
Positive = Annotated[StrictInt, Field(ge=1)]

Distinct = Annotated[tuple[T, ...], AfterValidator(_distinct)]
Some = Annotated[tuple[T, ...], Field(min_length=1), AfterValidator(_distinct)]
Globs = Annotated[tuple[Glob, ...], AfterValidator(_distinct), AfterValidator(_not_negated_first)]
ONE_OR_MORE = BeforeValidator(_one_as_list, json_schema_input_type=str | list[str])
