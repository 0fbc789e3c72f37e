"""All that init learns about a repository, and what the user's flags add."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from attn_qa.adopt.building import Building, read_building
from attn_qa.adopt.declared import Declared, read_declared
from attn_qa.adopt.imports import ImportGraph
from attn_qa.adopt.installs import Installs, read_installs
from attn_qa.adopt.invocations import Launch, PytestRun, launches, pytest_runs
from attn_qa.adopt.notes import Notes, listed
from attn_qa.adopt.pytest_settings import PytestSettings, read_pytest_settings
from attn_qa.adopt.python_version import choose_python
from attn_qa.adopt.recipes import OTHER_HARDWARE, read_recipes
from attn_qa.adopt.setup_script import read_setup_script
from attn_qa.adopt.sources import Sources, read_sources
from attn_qa.adopt.stack import Stack, pinned, read_stack
from attn_qa.adopt.tree import Tree
from attn_qa.matrix import Generation
from attn_qa.model.kernel import GENERATIONS


@dataclass(frozen=True)
class Choices:
    generations: Sequence[Generation]
    tests: Sequence[str]
    runner: Sequence[str]
    python: str | None
    python_version: str | None
    uv_lock: bool
    extras: Sequence[str]
    packages: list[Requirement]
    hub_kernels: Sequence[str]
    network: bool


@dataclass(frozen=True)
class Project:
    tree: Tree
    choices: Choices
    declared: Declared
    stack: Stack
    uses_uv_lock: bool
    python: str
    building: Building
    settings: PytestSettings
    sources: Sources
    runs: Sequence[PytestRun]
    launches: Sequence[Launch]
    test_installs: Sequence[Installs]  # By the CI jobs that run tests.
    notes: Notes


def read_project(root: Path, choices: Choices) -> Project:
    tree, notes = Tree(root), Notes()
    graph, settings, recipes = ImportGraph(tree), read_pytest_settings(tree), read_recipes(tree, notes)
    runs = list(pytest_runs(tree, recipes, settings.testpaths))
    launched = list(launches(tree, recipes))
    starting = {id(run.recipe) for run in runs} | {
        id(each.recipe) for each in launched if "test" in each.file.name
    }
    # What a job installs to lint, document or publish says nothing about the tests.
    installs = [read_installs(recipe) for recipe in recipes if not recipe.tier or id(recipe) in starting]
    installs = [each for each in installs if not OTHER_HARDWARE.search(each.recipe.source)]
    testing = [each for each in installs if each.recipe.tier]
    script, usual = read_setup_script(tree, graph), _without_lower_bounds(installs, notes)
    files = [name for each in usual if each.recipe.tier for name in each.files]
    declared = read_declared(tree, script, files, notes)
    stack = read_stack(tree, declared, choices.packages, usual, choices.python)
    return Project(
        tree,
        choices,
        declared,
        stack,
        choices.uv_lock or _can_use_uv_lock(stack, notes),
        choices.python_version or choose_python(stack, notes),
        read_building(tree, declared, script, notes),
        settings,
        read_sources(tree, graph, settings, runs, choices.tests, notes),
        runs,
        launched,
        testing,
        notes,
    )


def _without_lower_bounds(installs: Sequence[Installs], notes: Notes) -> list[Installs]:
    oldest = [each for each in installs if each.recipe.tests_oldest_versions]
    if sources := [
        each.recipe.source for each in oldest if each.files or any(map(pinned, each.requirements))
    ]:
        notes.decided.append(
            f"Passed over the pins that test your oldest supported versions, in {listed(sources)}. "
            "`vary` can add them."
        )
    return [each for each in installs if not each.recipe.tests_oldest_versions]


def _can_use_uv_lock(stack: Stack, notes: Notes) -> bool:
    if stack.lock != "uv.lock" or not stack.tree.text("uv.lock").startswith("version"):
        return False
    external = {name for name, generation in GENERATIONS.items() if generation != "fa4"}
    if changed := [item.name for item in stack.chosen if item.name in stack.locked.keys() - external]:
        notes.decided.append(
            f"The venvs have locks of their own, as --package replaces uv.lock's {listed(changed)}."
        )
    return not changed
