"""The record of each suite."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

from attn_qa.adopt.files import without_empty
from attn_qa.adopt.invocations import marker_device, within
from attn_qa.adopt.placement import Placement, Slot
from attn_qa.adopt.project import Project
from attn_qa.adopt.recipes import Tier
from attn_qa.adopt.skips import allowed_skips
from attn_qa.adopt.sources import cover
from attn_qa.adopt.testfile import TestFile
from attn_qa.adopt.ways import Way
from attn_qa.model.suite import ALWAYS, Suite


class Kind(NamedTuple):
    """Of an environment's suites."""

    level: str
    architecture: str
    capability: str | None


KINDS = {
    "cpu": Kind("L0", "cpu", None),
    "gpu": Kind("L0", "sm80_up", ">=8.0"),
    "fa2": Kind("L0", "sm80_up", ">=8.0"),
    "fa3": Kind("L3", "sm90", "==9.0"),
    "fa4": Kind("L3", "sm90_up", ">=9.0"),
}
_SECONDS_A_FILE = 60


def suite_name(slot: Slot) -> str:
    prefix = KINDS[slot.environment].level.lower() if slot.tier == "pull_request" else slot.tier
    return f"{prefix}_{slot.environment}{'_scripts' * slot.programs}"


def suite_records(project: Project, placement: Placement) -> dict[Slot, dict[str, Any]]:
    # A file that the project's settings hide from pytest needs an owner too, but must not be named to it.
    owned = [
        path
        for slot, ways in placement.slots.items()
        for way, tests in ways.items()
        for path in _step(project, placement, slot, way, tests).get("tests", ())
    ]
    if hidden := [test for test in placement.hidden if not within(test.path, owned)]:
        placement.add(Slot("cpu", "manual"), Way(), *hidden)
    tiers, kinds = get_args(Tier), list(KINDS)
    slots = sorted(
        placement.slots,
        key=lambda slot: (tiers.index(slot.tier), kinds.index(slot.environment), slot.programs),
    )
    return {slot: _record(project, placement, slot) for slot in slots}


def _record(project: Project, placement: Placement, slot: Slot) -> dict[str, Any]:
    kind, ways, tests = KINDS[slot.environment], placement.slots[slot], placement.files(slot)
    steps = [_step(project, placement, slot, way, each) for way, each in ways.items()]
    record: dict[str, Any] = {
        "level": kind.level,
        "environment": slot.environment,
        "architectures": [kind.architecture],
    }
    record |= steps[0] if len(steps) == 1 else _as_steps(steps)
    if kind.capability and (ranks := max(way.ranks for way in ways)) > 1:
        record["gpus"] = ranks
    record["witness"] = _witness(slot, tests)
    if not slot.programs:
        paths = [path for step in steps for path in step["tests"]]
        record["allowed_skips"] = allowed_skips(project, suite_name(slot), slot, ways, tests, paths)
    elif slot.generation != "none" and not any(re.search("(?i)attn|attention", test.text) for test in tests):
        record["launches_nothing"] = True
    if (timeout := _SECONDS_A_FILE * len(tests)) > Suite.model_fields["timeout"].default:
        record["timeout"] = timeout
    if slot.tier != "pull_request":
        record["when"] = list(dict.fromkeys([slot.tier, "manual"]))
    elif kind.capability:
        record |= {"when": list(ALWAYS), "canary": slot.generation != "none"}
    return without_empty(record)


def _as_steps(steps: Sequence[dict[str, Any]]) -> dict[str, Any]:
    variables = [set(step.get("variables", {}).items()) for step in steps]
    shared = set.intersection(*variables)
    own = [
        step | {"variables": dict(sorted(each - shared))} for step, each in zip(steps, variables, strict=True)
    ]
    return {"variables": dict(sorted(shared)), "steps": list(map(without_empty, own))}


def _step(
    project: Project, placement: Placement, slot: Slot, way: Way, tests: Sequence[TestFile]
) -> dict[str, Any]:
    if way.command:  # Beside a command, `tests` only owns: here, helpers that are named like tests.
        helpers = [str(test.path) for test in tests if str(test.path) not in way.command]
        return {"command": list(way.command), "tests": helpers}
    sources, may_own = project.sources, {*tests, *placement.hidden, *_deselected(placement, slot, way)}
    others = [*(test.path for test in sources.tests if test not in may_own), *sources.left_out]
    paths = cover([test.path for test in tests], others, sources.test_folders) or list(sources.test_folders)
    # An empty -m lifts the one in `addopts`.
    args = ["-m", way.markers] if way.markers or project.settings.selection.markers else []
    args += ["-k", way.keywords] if way.keywords else []
    return {"tests": paths, "args": args, "variables": dict(way.variables)}


def _deselected(placement: Placement, slot: Slot, way: Way) -> list[TestFile]:
    """The files that `-m gpu` leaves out. The first GPU suite owns their folders, for marks to come."""
    first = next((each for each in KINDS if each != "cpu" and placement.tests(each)), None)
    if slot.environment != first or marker_device(way.markers) != "gpu":
        return []
    return [test for test in placement.files(Slot("cpu", slot.tier)) if not test.gpu_markers]


def _witness(slot: Slot, tests: Sequence[TestFile]) -> list[str]:
    if slot.environment == "gpu" and any("SDPBackend.FLASH_ATTENTION" in test.text for test in tests):
        return ["flash"]
    imports_fa2 = re.compile(r"^(from|import) flash_attn\b(?!\.cute|\.bert_padding)", re.MULTILINE)
    return (
        ["fa2"] if slot.environment == "fa3" and any(imports_fa2.search(test.text) for test in tests) else []
    )
