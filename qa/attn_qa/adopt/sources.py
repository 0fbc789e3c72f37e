"""Find a repository's tests, and the FlashAttention generations that its code uses."""

import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from attn_qa.adopt.imports import ANY_NEED, ImportGraph
from attn_qa.adopt.invocations import PytestRun, within
from attn_qa.adopt.notes import Notes, counted, listed
from attn_qa.adopt.pytest_settings import USUAL_FILES, PytestSettings
from attn_qa.adopt.testfile import IMPORTING_FA2, TestFile, read_test_file, with_conftests
from attn_qa.adopt.tree import Tree
from attn_qa.matrix import Generation


@dataclass(frozen=True)
class Sources:
    generations: frozenset[Generation]
    hub_kernels: Mapping[str, str | None]
    fa2_through: frozenset[str]  # The packages in IMPORTING_FA2 that the code imports.
    local_names: frozenset[str]
    test_folders: tuple[str, ...]
    tests: tuple[TestFile, ...]
    left_out: tuple[PurePosixPath, ...]  # Test files beside these, which no suite takes.
    testing_text: str  # Of the tests and their helpers.


def read_sources(
    tree: Tree,
    graph: ImportGraph,
    settings: PytestSettings,
    runs: Sequence[PytestRun],
    chosen: Sequence[str],
    notes: Notes,
) -> Sources:
    files = [file for file in graph.files if any(map(file.match, (*USUAL_FILES, *settings.files)))]
    files = [file for file in files if file.name not in ("conftest.py", "__init__.py")]
    folders = list(dict.fromkeys(chosen)) or _folders(tree, settings, runs, files, notes)
    tests = [read_test_file(graph, settings, file) for file in files if within(file, folders)]
    if not chosen:
        folders, tests = _without_other_frameworks(folders, tests, notes)
    naming = [
        module for module in map(graph.module, graph.files) if re.search("flash.att|get_kernel", module.text)
    ]
    imported = {name.partition(".")[0] for name in graph.outside(naming, ANY_NEED)}
    helpers = graph.reached([start for test in tests for start in with_conftests(graph, test.path)], ANY_NEED)
    return Sources(
        frozenset(each for module in naming for each in module.generations),
        {name: revision for module in naming for name, revision in module.hub_kernels.items()},
        frozenset(imported & IMPORTING_FA2),
        frozenset(graph.local_names),
        tuple(folders),
        tuple(tests),
        tuple(set(files) - {test.path for test in tests}),
        "\n".join(module.text for module in helpers),
    )


def _folders(
    tree: Tree, settings: PytestSettings, runs: Sequence[PytestRun], files: list[PurePosixPath], notes: Notes
) -> list[str]:
    matches = (glob.glob(path, root_dir=tree.root, recursive=True) for path in settings.testpaths)
    folders = [os.path.normpath(path) for paths in matches for path in sorted(paths)]
    reason = f"`testpaths` in {settings.source}"
    if not folders:
        homes = sorted({_home(file) for file in files})
        usual = [home for home in homes if re.fullmatch(r"(.*/)?(\w+_)?test(s|ing)?", home)]
        folders = [home for home in usual if "/" not in home] or usual or homes or ["tests"]
        reason = "where the test files are"
    named = [run for run in runs if run.recipe.tier and "." not in run.selection.paths]
    others = [file for file in files if not within(file, folders) and any(run.covers(file) for run in named)]
    further = sorted({_home(file) for file in others})
    notes.decided.append(
        f"Tests are in {listed(folders)} ({reason})"
        + (f" and {listed(further)} (your CI runs them)" if further else "")
        + ". --tests DIR names others."
    )
    return folders + further


def _home(file: PurePosixPath) -> str:
    """The outermost folder with `test` in its name, or else the top one."""
    named = [folder for folder in file.parents if "test" in folder.name]
    return str(named[-1]) if named else file.parts[0]


def _without_other_frameworks(
    folders: list[str], tests: list[TestFile], notes: Notes
) -> tuple[list[str], list[TestFile]]:
    """FlashAttention is PyTorch's. Folders of JAX or TensorFlow tests would only fail in its venvs."""
    with_torch = [test.path for test in tests if "torch" in test.packages and not _other_framework(test)]
    kept = {folder for path in with_torch for folder in path.parents}
    foreign = {
        next((str(folder) for folder in reversed(test.path.parents) if folder not in kept), "")
        for test in tests
        if with_torch and _other_framework(test)
    }
    if not (foreign := foreign - {""}):
        return folders, tests
    own = [test for test in tests if not within(test.path, sorted(foreign))]
    notes.decided.append(
        f"Left {listed(sorted(foreign))} ({counted(len(tests) - len(own), 'file')}) to your own CI: "
        "they test JAX or TensorFlow. --tests DIR takes them in."
    )
    return cover([test.path for test in own], [test.path for test in tests], folders), own


def _other_framework(test: TestFile) -> bool:
    return not test.packages.isdisjoint(("jax", "tensorflow")) and not re.search(r"\btorch\b", test.text)


def cover(chosen: Iterable[PurePosixPath], every: Iterable[PurePosixPath], tops: Sequence[str]) -> list[str]:
    """The fewest paths within `tops` that hold `chosen` and no other of `every`."""
    chosen = set(chosen)
    mixed = {folder for file in every if file not in chosen for folder in file.parents}
    widest = (
        next(
            path
            for path in (*reversed(file.parents), file)
            if path == file or (path not in mixed and within(path, tops))
        )
        for file in sorted(chosen)
    )
    return list(dict.fromkeys(map(str, widest)))
