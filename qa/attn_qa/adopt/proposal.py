"""A whole first matrix for a project, with its environments' files."""

import re
from dataclasses import dataclass
from typing import Any

from attn_qa.adopt import environments
from attn_qa.adopt.extras import Needs
from attn_qa.adopt.files import matrix_text
from attn_qa.adopt.notes import listed
from attn_qa.adopt.placement import Placement, Slot, place
from attn_qa.adopt.project import Project
from attn_qa.adopt.python_version import OWN_PYTHON
from attn_qa.adopt.suites import KINDS, suite_name, suite_records


@dataclass(frozen=True)
class Proposal:
    matrix: str
    files: dict[str, str]  # By their names in envs/.
    placement: Placement


def propose(project: Project, install: list[str]) -> Proposal:
    placement = place(project)
    suites = suite_records(project, placement)
    used = [name for name in KINDS if any(slot.environment == name for slot in suites)]
    drafts = {}
    for name in used:
        generation = Slot(name).generation
        if generation != "none":
            project.notes.decided.append(f"{generation.upper()}: {placement.supplies[generation].reason}.")
        drafts[name] = environments.draft(
            project, name, generation, placement.supplies, placement.tests(name)
        )
    python = OWN_PYTHON if project.python.startswith("3.10") else project.python  # attn-qa itself needs 3.11.
    sections: dict[str, Any] = {
        "version": 1,
        "architectures": {
            KINDS[name].architecture: _architecture(project, KINDS[name].capability) for name in used
        },
        "environments": {name: each.record for name, each in drafts.items()},
        "suites": {suite_name(slot): record for slot, record in suites.items()},
        "test_folders": [
            folder for folder in project.sources.test_folders if (project.tree.root / folder).is_dir()
        ],
        "ci": {"install": install, "python": python}
        | ({"submodules": True} if _needs_submodules(project) else {}),
    }
    _note_needs(project, {name: each.needs for name, each in drafts.items()})
    _note_secrets(project)
    files = {name: text for each in drafts.values() for name, text in each.files.items()}
    return Proposal(matrix_text(sections), files, placement)


def _architecture(project: Project, capability: str | None) -> dict[str, Any]:
    runner = list(dict.fromkeys(project.choices.runner)) or "none"
    return {"capability": capability, "runner": runner} if capability else {}


def _needs_submodules(project: Project) -> bool:
    """If the build may use them, or the dependencies name them."""
    tree = project.tree
    paths = re.findall(r"^\s*path\s*=\s*(.*\S)", tree.text(".gitmodules"), re.MULTILINE)
    named = "\n".join(
        map(tree.text, ["pyproject.toml", "setup.py", "uv.lock", *project.declared.listed.files])
    )
    needed = [path for path in paths if project.building.compiles_cuda or path in named]
    if missing := [path for path in needed if not any((tree.root / path).glob("*"))]:
        project.notes.needed.append(
            f"The submodules {listed(missing)} are missing, and no venv can be built without them."
        )
        project.notes.commands.insert(0, "git submodule update --init --recursive")
    return bool(needed)


def _note_needs(project: Project, needs: dict[str, Needs]) -> None:
    notes = project.notes
    if extras := [extra for each in needs.values() for extra in each.extras]:
        notes.decided.append(
            f"Extras that the tests or your CI use: {listed(extras, 12)}. --extra NAME adds one."
        )
    if added := [
        name for each in needs.values() for name in each.undeclared if name not in ("pytest", "torch")
    ]:
        notes.decided.append(f"Added {listed(added, 12)}, which the tests need and you do not declare.")
    if unknown := sorted(name for each in needs.values() for name in each.unknown):
        notes.needed.append(
            f"The tests import {listed(unknown, 12)}, which you do not declare. "
            "Add any that no other package brings with --package NAME."
        )


def _note_secrets(project: Project) -> None:
    given = {name for run in project.runs for name in run.recipe.secrets}
    if read := sorted(name for name in given if re.search(f"[\"']{name}[\"']", project.sources.testing_text)):
        project.notes.needed.append(
            f"Your CI gives the tests {listed(read)}. A suite gets a secret only if `ci.secrets` names it."
        )
