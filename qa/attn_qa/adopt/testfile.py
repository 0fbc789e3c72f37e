"""What one test file needs in order to run, found without running it."""

import ast
import fnmatch
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from attn_qa.adopt.imports import ANY_NEED, ImportGraph
from attn_qa.adopt.invocations import GPU_MARKER, within
from attn_qa.adopt.modules import Module, generation_of, words_in
from attn_qa.adopt.pytest_settings import PytestSettings
from attn_qa.matrix import Generation

# These import FA2 as they load, and do not declare it.
IMPORTING_FA2 = {"ring_flash_attn"}
_USES_CUDA = re.compile(r"""["']cuda|\.cuda\b|["']nccl|\bimport triton|SDPBackend\.""")
_CHECKS_FOR_CUDA = re.compile(r"is_available\(|device_count\(")
_ABOUT_A_GPU = re.compile(r"cuda|gpu|flash|fa[234]", re.IGNORECASE)
_SKIPPING = {"mark.skipif", "skipIf", "skipUnless"}


@dataclass(frozen=True, eq=False)
class TestFile:
    path: PurePosixPath
    text: str
    tests: int  # Functions, however many cases each has.
    gpu_tests: int  # Those of them that are marked or skipped so that no CPU runs them.
    gpu_markers: frozenset[str]
    is_program: bool
    collected: bool  # Whether the project's own settings let pytest find it.
    reaches: frozenset[Generation]
    requires: frozenset[Generation]  # It cannot be imported without these.
    packages: frozenset[str]  # The other packages' modules that it cannot run without.
    skips: frozenset[str]

    @cached_property
    def uses_cuda(self) -> bool:
        return bool(self.gpu_tests or _USES_CUDA.search(self.text))

    @property
    def needs_cuda(self) -> bool:
        """It would fail without a GPU, and not skip."""
        return (
            self.uses_cuda
            and not self.gpu_markers
            and not self.gpu_tests
            and not _CHECKS_FOR_CUDA.search(self.text)
        )

    @property
    def has_cpu_tests(self) -> bool:
        return not self.needs_cuda and not 0 < self.tests == self.gpu_tests

    @property
    def is_helper(self) -> bool:
        """Such as test_utils.py: it defines functions, and none is a test."""
        return not self.tests and not self.is_program and "def " in self.text


def with_conftests(graph: ImportGraph, file: PurePosixPath) -> list[PurePosixPath]:
    return [file, *filter(graph.has, (folder / "conftest.py" for folder in file.parents))]


def read_test_file(graph: ImportGraph, settings: PytestSettings, file: PurePosixPath) -> TestFile:
    module, starts = graph.module(file), with_conftests(graph, file)
    reached = graph.reached(starts, ANY_NEED)
    needed = graph.outside(graph.reached(starts, ["loading"]), ["loading"])
    requires = set(filter(None, map(generation_of, needed)))
    if IMPORTING_FA2.intersection(name.partition(".")[0] for name in needed):
        requires.add("fa2")
    definitions = {name: words for each in reached[1:] for name, words in each.definitions.items()}
    definitions = definitions | {"pytestmark": frozenset()} | module.definitions
    decorators = list(_decorators(module.tree.body, settings.functions))
    everywhere = {
        "pytestmark",
        *re.findall(r"mark\.\w+", module.text),
        *words_in(itertools.chain(*decorators)),
    }
    folders = settings.skipped_folders
    return TestFile(
        path=file,
        text=module.text,
        tests=len(decorators),
        gpu_tests=sum(_is_kept_from_cpus(each, definitions) for each in decorators),
        gpu_markers=_gpu_markers(_spelled_out(everywhere, definitions)),
        is_program=_is_program(module),
        collected=any(map(file.match, settings.files))
        and not within(file, [*settings.selection.ignored, *folders, *(f"*/{name}" for name in folders)]),
        reaches=frozenset(requires.union(*(each.generations for each in reached))),
        requires=frozenset(requires),
        packages=frozenset(name.partition(".")[0] for name in needed | graph.outside([module], ["calling"])),
        skips=frozenset(skip for each in reached for skip in each.skips),
    )


def _decorators(body: Sequence[ast.stmt], patterns: Sequence[str]) -> Iterator[list[ast.expr]]:
    """Of each test function, its class's included. A class that only inherits its tests counts as one."""
    for node in body:
        if isinstance(node, ast.ClassDef):
            inherits: list[list[ast.expr]] = [[]] if node.bases and "Test" in node.name else []
            yield from (
                [*node.decorator_list, *each] for each in list(_decorators(node.body, patterns)) or inherits
            )
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            if any(fnmatch.fnmatchcase(node.name, f"{pattern}*") for pattern in patterns):
                yield node.decorator_list
        elif isinstance(node, ast.If):
            yield from _decorators(node.body, patterns)


def _is_kept_from_cpus(decorators: Sequence[ast.expr], definitions: Mapping[str, frozenset[str]]) -> bool:
    """The marks inside `parametrize` apply to some cases only."""
    whole = [words for words in (words_in([node]) for node in decorators) if "mark.parametrize" not in words]
    words = _spelled_out({"pytestmark"}.union(*whole), definitions)
    return bool(_gpu_markers(words) or (words & _SKIPPING and any(map(_ABOUT_A_GPU.search, words))))


def _spelled_out(names: set[str], definitions: Mapping[str, frozenset[str]]) -> set[str]:
    words = set[str]()
    while names:
        words |= names
        names = {inner for name in names for inner in definitions.get(name, ())} - words
    return words


def _gpu_markers(words: Iterable[str]) -> frozenset[str]:
    marks = (word.removeprefix("mark.") for word in words if word.startswith("mark."))
    return frozenset(filter(GPU_MARKER.fullmatch, marks))


def _is_program(module: Module) -> bool:
    """Whether running the file does something, other than start pytest or unittest on it."""
    body = module.tree.body
    if guards := [node for node in body if isinstance(node, ast.If) and "__name__" in words_in([node.test])]:
        return not {"pytest", "unittest", "run_tests"} & words_in(guards)
    starts_ranks = "init_process_group" in words_in(node for node in body if isinstance(node, ast.Expr))
    return starts_ranks or any(isinstance(node, ast.Assert) for node in body)
