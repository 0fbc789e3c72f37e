"""The files in which a project asks for packages. A pin can move there while no lock does."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePosixPath

from packaging.utils import canonicalize_name

from attn_qa import files, repository
from attn_qa.gate import kernel_pins
from attn_qa.gate.diff import Change
from attn_qa.matrix import Matrix

_DECLARATION = re.compile(
    r"(?i)(.*/)?(pyproject\.toml|setup\.(py|cfg)|pixi\.toml|pipfile|(uv|poetry|pdm|pixi|pipfile)\.lock"
    r"|pylock[^/]*\.toml|[^/]*(docker|container)file[^/]*|(env|conda)[^/]*\.ya?ml)"
    r"|.*(requirement|constraint).*\.(txt|in)"
)


def moves(
    matrix: Matrix, name: str, commit: str, changes: Sequence[Change], ignored: Collection[Change]
) -> Iterator[str]:
    """Why the suites of the environment `name` are due."""
    environment, packages = matrix.environments[name], kernel_pins.kernel_packages(matrix, name)
    for change in changes:
        if not _DECLARATION.fullmatch(str(path := change.path)):
            continue
        is_the_projects = path.parent == PurePosixPath(environment.project_path) and path.suffix != ".lock"
        if environment.existing:
            if change not in ignored or any(_kernel_lines(matrix, commit, path, packages)):
                yield f"{path} changes, which the existing Python of {name} may be installed from"
        elif environment.project != "none" and (is_the_projects or path.suffix == ".txt"):
            # The audit holds the venv against what the project requires, but only when a suite runs.
            before, after = _kernel_lines(matrix, commit, path, packages)
            if before != after:
                yield f"{path} changes what it asks of a kernel package"


def _kernel_lines(matrix: Matrix, commit: str, path: PurePosixPath, packages: set[str]) -> list[set[str]]:
    """Those that name one of `packages`: in the base, and now."""
    file = matrix.root / path
    before = repository.file_at(matrix, commit, file) or b""
    after = files.read(file, "a list of packages") if file.is_file() else b""
    return [
        {line for line in text.decode(errors="replace").splitlines() if _names_one(line, packages)}
        for text in (before, after)
    ]


def _names_one(line: str, packages: set[str]) -> bool:
    names = map(canonicalize_name, re.findall(r"[\w.-]+", line))
    return any(kernel_pins.is_kernel(name, packages) for name in names)
