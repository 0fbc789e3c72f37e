"""A first matrix for a project whose tests have not been watched."""

import re
from typing import Any

from attn_qa.adopt.declared import environments
from attn_qa.adopt.declared.project import Project, holds
from attn_qa.adopt.declared.supply import PACKAGES, hub_generation
from attn_qa.adopt.notes import listed
from attn_qa.adopt.proposal import LEVELS, Proposal, without_empty
from attn_qa.matrix import Generation, Matrix
from attn_qa.model.suite import ALWAYS

# By environment: its architecture, and that one's capability.
_MACHINES = {
    "cpu": ("cpu", None),
    "gpu": ("sm80_up", ">=8.0"),
    "fa2": ("sm80_up", ">=8.0"),
    "fa3": ("sm90", "==9.0"),
    "fa4": ("sm90_up", ">=9.0"),
}
_NO_RUN = (
    "Which tests need a GPU, call a kernel or skip, and what your CI installs and sets: no test was run, and "
    "neither your code nor your CI was read. `attn-qa run --json RUN.json -- YOUR TESTS` sees all that, and "
    "`attn-qa init --force --from RUN.json` writes it down."
)


def propose(project: Project) -> Proposal:
    tree, markers, notes = project.tree, project.settings.gpu_markers, project.notes
    own = _generations(project)
    # Where a kernel is no option, even the CPU's tests cannot be collected without it.
    divided = bool(markers) and not any(item.name in PACKAGES.values() for item in project.declared.base)
    generations: dict[str, Generation] = {"cpu": "none"} if divided or not own else {}
    generations |= {"gpu": "none"} if divided and not own else {str(each): each for each in own}
    usual = list(filter(tree.is_folder, ("tests", "test")))
    folders = list(dict.fromkeys(project.choices.tests or project.settings.testpaths or usual or ["tests"]))
    notes.decided.append(f"Tests are in {listed(folders)}. --tests DIR names others.")
    if divided:
        notes.decided.append(f"Tests marked {' or '.join(markers)} run on a GPU, and others on a CPU.")
    if project.obstacle:
        notes.decided.append(f"The project is not installed, as {project.obstacle}.")
    proposal = Proposal(python=project.python, test_folders=list(filter(tree.is_folder, folders)))
    for name, generation in generations.items():
        architecture, capability = _MACHINES[name]
        proposal.architectures[architecture] = {"capability": capability} if capability else {}
        proposal.environments[name], files = environments.draft(project, name, generation)
        proposal.files |= files
        suite: dict[str, Any] = {
            "level": LEVELS[generation],
            "environment": name,
            "architectures": [architecture],
        }
        suite |= {"tests": folders, **_selection(project, divided=divided, on_gpu=bool(capability))}
        suite |= {"when": list(ALWAYS), "canary": generation != "none"} if capability else {}
        proposal.suites[f"{LEVELS[generation].lower()}_{name}"] = without_empty(suite)
    project.notes.unknown.append(_NO_RUN)
    proposal.submodules = _needs_submodules(project)
    return proposal


def missing_inputs(project: Project, matrix: Matrix) -> dict[str, str]:
    """For the environments of a matrix that the user wrote, by their names in envs/."""
    texts, project.uses_uv_lock = {}, False
    for name, environment in matrix.environments.items():
        if project.tree.has(f"envs/{name}.in"):
            texts[f"{name}.in"] = ""
        elif not environment.uv_lock and not environment.existing:
            texts |= environments.draft(project, name, environment.generation)[1]
    return texts


def _generations(project: Project) -> list[Generation]:
    wanted = {*project.choices.generations, *map(hub_generation, project.choices.hub_kernels)}
    required = {item.name for item in (*project.declared.base, *project.choices.packages) if holds(item)}
    for generation, package in () if project.choices.generations else PACKAGES.items():
        if package in required:
            wanted.add(generation)
        elif project.requirement(package):
            flag = f"--generation {generation} gives it a suite"
            project.notes.unknown.append(f"Whether your tests use {package}, which is optional. {flag}.")
    return [each for each in PACKAGES if each in wanted]


def _selection(project: Project, *, divided: bool, on_gpu: bool) -> dict[str, Any]:
    """The device's share of what `addopts` selects. Only what that leaves out is allowed."""
    settings, markers = project.settings, project.settings.gpu_markers
    expression = settings.markers
    if markers:
        share = " or ".join(markers) if on_gpu else " and ".join(f"not {each}" for each in markers)
        # `not gpu and not slow` still says something about slow tests on a GPU.
        terms = [expression] if re.search(r"\bor\b|\(", expression) else re.split(r"\s+and\s+", expression)
        terms = [term for term in terms if term and not {*re.findall(r"\w+", term)} & {*markers}]
        terms = [share, *terms] if divided else terms
        expression = " and ".join(f"({each})" if " or " in each and terms[1:] else each for each in terms)
    options = {"-m": expression, "-k": settings.keywords}
    return {
        "args": ["-m", expression] if markers else [],
        "allowed_skips": [f"deselected by {flag} {text}" for flag, text in options.items() if text],
    }


def _needs_submodules(project: Project) -> bool:
    """If the build or the dependencies name them."""
    tree = project.tree
    paths = re.findall(r"^\s*path\s*=\s*(.*\S)", tree.text(".gitmodules"), re.MULTILINE)
    named = "".join(map(tree.text, ["pyproject.toml", "setup.py", "uv.lock", "requirements.txt"]))
    needed = [path for path in paths if path in named]
    if missing := [path for path in needed if not any((tree.root / path).glob("*"))]:
        project.notes.needed.append(f"The submodules {listed(missing)} are missing, and the venvs need them.")
        project.notes.commands.insert(0, "git submodule update --init --recursive")
    return bool(needed)
