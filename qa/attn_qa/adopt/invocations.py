"""How a project's recipes start its tests."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from attn_qa.adopt.recipes import Device, Recipe
from attn_qa.adopt.shell import Command
from attn_qa.adopt.tree import Tree

GPU_MARKER = re.compile(r"(?!.*(skip|no_|non|without|cpu))\w*(gpu|cuda)\w*", re.IGNORECASE)
_PYTHON = re.compile(r"(.*/)?python[\d.]*")
_NOT_STARTING = {"install", "uninstall", "add", "echo", "grep", "which", "show"}
_TAKING_A_VALUE = re.compile(
    r"-[mkpcoWnr]|--(ignore(-glob)?|deselect|cov(-\w+)?|junit-?xml|rootdir|basetemp|durations|timeout"
    r"|tb|color|dist|maxfail|reruns|splits|group|log-\S+)"
)
_RANKS = re.compile(r"--nproc[-_]per[-_]node[= ](\S+)")


@dataclass(frozen=True)
class Selection:
    """What pytest's arguments say about which tests run."""

    paths: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    markers: str = ""
    keywords: str = ""


@dataclass(frozen=True)
class PytestRun:
    recipe: Recipe
    selection: Selection
    variables: Mapping[str, str]
    device: Device | None
    understood: bool  # False if it names tests in a way that only running it would reveal.

    def covers(self, file: PurePosixPath) -> bool:
        return within(file, self.selection.paths) and not within(file, self.selection.ignored)


@dataclass(frozen=True)
class Launch:
    """A file run as a program, or pytest run in every rank."""

    recipe: Recipe
    file: PurePosixPath
    words: tuple[str, ...]
    ranks: int | None  # None without torchrun.


def within(file: PurePosixPath, patterns: Sequence[str]) -> bool:
    names = [str(path) for path in (file, *file.parents)]
    return any(pattern in names or fnmatch.filter(names, pattern) for pattern in patterns)


def read_selection(arguments: Sequence[str]) -> Selection:
    options: dict[str, list[str]] = {}
    words = iter(arguments)
    for word in words:
        flag, equals, value = word.partition("=")
        if re.match(r"-[mk].", word):
            flag, value = word[:2], word[2:].removeprefix("=")
        elif not word.startswith("-"):
            flag, value = "", word.partition("::")[0]
        elif _TAKING_A_VALUE.fullmatch(flag) and not equals:
            value = next(words, "")
        options.setdefault(flag, []).append(value)
    markers, keywords = (options.get(flag, [""])[-1] for flag in ("-m", "-k"))
    return Selection(
        tuple(options.get("", ())),
        tuple(map(os.path.normpath, options.get("--ignore", []) + options.get("--ignore-glob", []))),
        *("" if "$" in expression else expression for expression in (markers, keywords)),
    )


def pytest_runs(tree: Tree, recipes: Sequence[Recipe], testpaths: Sequence[str]) -> Iterator[PytestRun]:
    for recipe in recipes:
        for command in recipe.commands:
            at = next(
                (at for at, word in enumerate(command.words) if re.fullmatch(r"(.*/)?py\.?test", word)), -1
            )
            if at < 0 or _NOT_STARTING.intersection(command.words[:at]):
                continue
            given = read_selection(command.words[at + 1 :])
            paths = [path for word in given.paths if (path := _place(tree, command, word))]
            unknown = any("$" in word and not _place(tree, command, word) for word in given.paths)
            if not paths and not unknown:
                folder = _place(tree, command, ".") or "."
                paths = list(testpaths) if folder == "." and testpaths else [folder]
            ignored = tuple(_place(tree, command, word) or word for word in given.ignored)
            selection = Selection(tuple(paths), ignored, given.markers, given.keywords)
            sent_to_gpu = any("gpu" in word.lower() for word in command.words[:at] if word.startswith("-"))
            device = marker_device(given.markers) or ("gpu" if sent_to_gpu else recipe.device)
            yield PytestRun(recipe, selection, command.variables, device, not unknown)


def marker_device(expression: str) -> Device | None:
    terms = re.findall(r"(not\s+\(?\s*)?(\w+)", expression)
    negated = [bool(negation) for negation, name in terms if GPU_MARKER.fullmatch(name)]
    return None if not negated else "cpu" if negated[0] else "gpu"


def launches(tree: Tree, recipes: Sequence[Recipe]) -> Iterator[Launch]:
    for recipe in recipes:
        for command in recipe.commands:
            text = " ".join(command.words)
            distributed = re.search(r"\btorchrun\b|torch\.distributed\.(run|launch)\b", text)
            if not distributed and ("pytest" in text or not any(map(_PYTHON.fullmatch, command.words))):
                continue
            places = [_place(tree, command, word) if word.endswith(".py") else None for word in command.words]
            at = next((at for at, place in enumerate(places) if place and tree.has(place)), None)
            if at is None:
                continue
            file, arguments = str(places[at]), command.words[at + 1 :]
            if any("$" in word for word in arguments):
                arguments = ()
            if not distributed:
                yield Launch(recipe, PurePosixPath(file), ("python", file, *arguments), None)
                continue
            count = found[1] if (found := _RANKS.search(text)) else "1"
            ranks = int(count) if count.isdigit() and int(count) else 2
            module = ("-m", "pytest") if "pytest" in command.words[:at] else ()
            yield Launch(recipe, PurePosixPath(file), (*torchrun(ranks), *module, file, *arguments), ranks)


def torchrun(ranks: int) -> tuple[str, ...]:
    """--standalone takes a free port, so that two jobs can share a machine."""
    return ("torchrun", "--standalone", f"--nproc-per-node={ranks}")


def _place(tree: Tree, command: Command, word: str) -> str | None:
    """The path or pattern in the repository that `word` means. Scripts often put a checkout's place first."""
    path = word if word.startswith(("/", "$")) else f"{command.folder}/{word}"
    parts = PurePosixPath(os.path.normpath(path)).parts
    for start in range(len(parts)) if path.startswith(("/", "$")) else [0]:
        candidate = "/".join(parts[start:]) or "."
        if not candidate.startswith(("/", "..")) and glob.glob(candidate, root_dir=tree.root):
            return candidate
    return None
