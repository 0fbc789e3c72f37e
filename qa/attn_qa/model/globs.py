"""The globs of `paths` and `ignore_paths`. They are read much as GitHub reads a workflow's."""

import functools
import re
from collections.abc import Sequence

_WILDCARD = re.compile(r"(\*\*/|\*\*|\*|\?|\[[\w-]+\])")
_MEANINGS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def checked(glob: str) -> str:
    """Refuse what other tools would expand, since here it would silently match nothing."""
    body = glob.removeprefix("!")
    names = re.sub(r"^(\.\./)+", "", body).removesuffix("/").split("/")
    if {"", ".", ".."} & set(names) or "\\" in body:
        raise ValueError("expected a glob that starts from the matrix's folder, such as src/** or **/*.md")
    if re.search(r"[{}\[\]]|[@!+]\(", _WILDCARD.sub("", body)):
        raise ValueError("expected no wildcard but *, **, ? and [a-z]; list each alternative by itself")
    try:
        _compiled(body)
    except re.error as error:
        raise ValueError(f"expected a glob: {error.msg}") from None
    return glob


def matches(globs: Sequence[str], path: str) -> bool:
    """The last glob that fits decides. One that starts with `!` takes the file out again."""
    for glob in reversed(globs):
        if _compiled(glob.removeprefix("!")).fullmatch(path):
            return not glob.startswith("!")
    return False


def may_match_inside(globs: Sequence[str], folder: str) -> bool:
    """For a folder whose files are not known, such as a submodule."""
    names = folder.split("/")
    for glob in globs:
        head, anything, _ = (glob + "**" * glob.endswith("/")).partition("**")
        parts = (head + "*" * bool(anything)).split("/")
        fits = all(_compiled(part).fullmatch(name) for part, name in zip(parts, names, strict=False))
        if fits and not glob.startswith("!") and (anything or len(parts) > len(names)):
            return True
    return matches(globs, folder)


def fixed_folder(glob: str) -> str:
    """The folder that holds all that `glob` can match."""
    return _WILDCARD.split(glob.removesuffix("/"))[0].rpartition("/")[0]


def covers(wide: str, narrow: str) -> bool:
    """Whether `wide` is sure to match all that `narrow` does."""
    if not _WILDCARD.search(folder := wide.removesuffix("**").removesuffix("/")):
        below = wide.endswith(("/", "/**")) or wide == folder
        if wide == "**" or (below and narrow.startswith(f"{folder}/")):
            return True
    return wide == narrow


@functools.cache
def _compiled(glob: str) -> re.Pattern[str]:
    pieces = _WILDCARD.split(glob.removesuffix("/"))
    texts, wildcards = pieces[::2], [*pieces[1::2], ""]
    pattern = "".join(re.escape(a) + _MEANINGS.get(b, b) for a, b in zip(texts, wildcards, strict=True))
    if glob.endswith("/"):
        pattern += "/.+"
    elif len(pieces) == 1:  # A plain name may be a folder's.
        pattern += "(?:/.+)?"
    return re.compile(pattern, re.DOTALL)
