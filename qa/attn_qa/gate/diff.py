"""The files that a pull request changes, by their paths from the matrix's folder."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from attn_qa import repository
from attn_qa.matrix import Matrix
from attn_qa.model import globs

_LONGEST_CHAIN = 8  # Of links to links. It also ends a loop of them.


@dataclass(frozen=True, order=True)
class Change:
    path: PurePosixPath
    may_be_folder: bool = False  # A submodule or a link: any file inside it may have changed.

    def matches(self, patterns: Sequence[str]) -> bool:
        test = globs.may_match_inside if self.may_be_folder else globs.matches
        return test(patterns, str(self.path))

    def touches(self, place: PurePosixPath) -> bool:
        """Whether that file, or a file in that folder, may be another now."""
        return is_inside(self.path, place) or (self.may_be_folder and is_inside(place, self.path))


def is_inside(path: PurePosixPath, folder: PurePosixPath) -> bool:
    return path.is_relative_to(folder) and ".." not in path.relative_to(folder).parts


def changes_since(matrix: Matrix, commit: str) -> list[Change]:
    """A renamed file is here under both names, and a file that links lead to under theirs as well."""
    root = repository.locate(matrix)[0]

    def from_matrix(path: Path) -> PurePosixPath:
        return PurePosixPath(os.path.relpath(path, matrix.root))

    changed = repository.changed_files(matrix, commit)
    found = {Change(from_matrix(root / name), may_be_folder) for name, may_be_folder in changed}
    links = {
        from_matrix(link): from_matrix(link.parent / link.readlink())
        for link in (root / name for name in repository.links(matrix))
        if link.is_symlink()
    }
    latest = found
    for _ in range(_LONGEST_CHAIN):
        latest = {other for change in latest for other in _through(links, change)} - found
        found = found | latest
    return sorted(found)


def _through(links: dict[PurePosixPath, PurePosixPath], change: Change) -> Iterator[Change]:
    for link, target in links.items():
        if is_inside(change.path, target):
            yield Change(link / change.path.relative_to(target), change.may_be_folder)
        elif change.touches(target):
            yield Change(link, may_be_folder=True)
