"""Give each test file to the suites that should run it, as the project's own markers and CI do."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from attn_qa.adopt import ways
from attn_qa.adopt.invocations import PytestRun, marker_device
from attn_qa.adopt.notes import counted, listed
from attn_qa.adopt.project import Project
from attn_qa.adopt.recipes import OTHER_HARDWARE, Device, Tier
from attn_qa.adopt.supply import PACKAGES, Supply, Unavailable, supply
from attn_qa.adopt.testfile import TestFile
from attn_qa.adopt.ways import Way
from attn_qa.errors import QaError
from attn_qa.matrix import Generation
from attn_qa.model.kernel import GENERATIONS

NAMES: dict[Generation, re.Pattern[str]] = {
    "fa2": re.compile(r"flash(?![\w -]{0,12}?[34]\b|.?linear|infer)|(?<![a-z0-9])fa.?2", re.IGNORECASE),
    "fa3": re.compile(r"flash[a-z_ -]{0,12}3|(?<![a-z0-9])fa.?3|flash_attn_interface", re.IGNORECASE),
    "fa4": re.compile(r"flash[a-z_ -]{0,12}4|(?<![a-z0-9])fa.?4|flash_attn\.cute", re.IGNORECASE),
}
_FOR_OTHER_HARDWARE = {"torch_npu", "torch_xla", "torch_mlu", "habana_frameworks"}


@dataclass(frozen=True)
class Slot:
    """One suite."""

    environment: str  # cpu, gpu, or a generation.
    tier: Tier = "pull_request"
    programs: bool = False

    @property
    def generation(self) -> Generation:
        return next((each for each in PACKAGES if each == self.environment), "none")


@dataclass
class Placement:
    supplies: dict[Generation, Supply]
    hidden: list[TestFile]  # From pytest, by the project's own settings.
    slots: dict[Slot, dict[Way, list[TestFile]]] = field(default_factory=dict)

    def add(self, slot: Slot, way: Way, *tests: TestFile) -> None:
        self.slots.setdefault(slot, defaultdict(list))[way].extend(tests)

    def files(self, slot: Slot) -> list[TestFile]:
        return list(dict.fromkeys(test for tests in self.slots.get(slot, {}).values() for test in tests))

    def tests(self, environment: str) -> list[TestFile]:
        slots = [slot for slot in self.slots if slot.environment == environment and slot.tier != "manual"]
        return [test for slot in slots for test in self.files(slot)]


def place(project: Project) -> Placement:
    supplies, generations = _supplies(project)
    tests = project.sources.tests
    hidden = [test for test in tests if not test.collected and not ways.commands(project, test)]
    placer, placement = _Placer(project, supplies, generations), Placement(supplies, hidden)
    for test in (test for test in tests if test not in placement.hidden):
        for slot, way in placer.slots(test):
            placement.add(slot, way, test)
    for generation in generations:
        if placement.tests(generation):
            continue
        if project.choices.generations or not any(map(placement.tests, PACKAGES)):
            # No test imports it. They may still reach it through another package, or another process.
            placement.add(
                Slot(generation), Way(), *(test for test in tests if not ways.commands(project, test))
            )
            continue
        blocked = generation == "fa4" and any(
            "fa2" in test.requires for test in tests if generation in test.reaches
        )
        reason = (
            "its tests import FA2, which cannot share its venv" if blocked else "no test seems to be about it"
        )
        project.notes.decided.append(f"No {generation.upper()} suite, as {reason}. --generation adds one.")
    _dissolve_empty_suites(placement)
    if not placement.slots:
        placement.add(Slot("cpu"), Way())
    placer.explain(placement)
    return placement


def _supplies(project: Project) -> tuple[dict[Generation, Supply], list[Generation]]:
    """With the generations that get suites. FA2 is supplied anyway: others may need it alongside."""
    sources, explicit = project.sources, project.choices.generations
    declared = {GENERATIONS[item.name] for item in project.declared.base if item.name in GENERATIONS}
    required = frozenset[Generation]().union(*(test.requires for test in sources.tests))
    found = explicit or sources.generations | required or declared
    wanted, supplies = [each for each in PACKAGES if each in found], {}
    for generation in dict.fromkeys([*wanted, *list(PACKAGES)[:1]]):
        try:
            supplies[generation] = supply(project, generation)
        except Unavailable as error:
            if generation in wanted and (explicit or generation in required):
                raise QaError(f"{generation.upper()}: {error}") from None
            if generation in wanted:
                project.notes.needed.append(f"There is no {generation.upper()} suite yet: {error}.")
    return supplies, [each for each in wanted if each in supplies]


def _dissolve_empty_suites(placement: Placement) -> None:
    """A run in which no test passes fails. Its files, helpers named like tests, must still have an owner."""
    for slot, steps in list(placement.slots.items()):
        for way, tests in list(steps.items()):
            idle = tests and all(
                test.is_helper or (slot.environment == "cpu" and not test.has_cpu_tests) for test in tests
            )
            others = [
                (other, each)
                for other in placement.slots
                for each in placement.slots[other]
                if (other, each) != (slot, way)
            ]
            if way.command or not idle or not others:
                continue
            del steps[way]
            owned = {test for other in placement.slots for test in placement.files(other)}
            heir, its_way = min(
                others, key=lambda other: (other[0] != slot, other[0].programs, other[0].environment == "cpu")
            )
            placement.add(heir, its_way, *(test for test in tests if test not in owned))
        if not steps:
            del placement.slots[slot]


class _Placer:
    def __init__(
        self, project: Project, supplies: Mapping[Generation, Supply], generations: list[Generation]
    ) -> None:
        self.project, self.supplies, self.generations = project, supplies, generations
        self.tests = tests = project.sources.tests
        self.markers = sorted({marker for test in tests for marker in test.gpu_markers})
        self.runs = [
            run for run in project.runs if not run.understood or any(run.covers(test.path) for test in tests)
        ]
        self.ci = [run for run in self.runs if run.recipe.tier]
        self.named = {each for each in generations if any(_is_about(test, each) for test in tests)}

    def slots(self, test: TestFile) -> Iterator[tuple[Slot, Way]]:
        commands = ways.commands(self.project, test)
        if test.packages & _FOR_OTHER_HARDWARE or OTHER_HARDWARE.search(str(test.path)):
            yield from ((Slot("cpu", "manual", bool(commands)), way) for way in commands or [Way()])
        elif commands:
            in_ranks = any(way.ranks > 1 for way in commands) and "gloo" not in test.text
            on_gpu = test.uses_cuda or test.requires or in_ranks or self.project.building.compiles_cuda
            for environment in (self._gpu_environments(test, programs=True) if on_gpu else []) or ["cpu"]:
                yield from ((Slot(environment, programs=True), way) for way in commands)
        else:
            on_cpu = self._runs_on_cpu(test)
            on_gpu = not on_cpu or self._runs_on_gpu(test)
            environments = self._gpu_environments(test, programs=False) if on_gpu else []
            if on_cpu or not environments:
                yield Slot("cpu", self._tier(test, "cpu")), self._way(test, "cpu", self.markers)
            # Where no CPU suite runs a file's other tests, the GPU suite does.
            divided = test.gpu_markers and (on_cpu or not test.has_cpu_tests)
            way = self._way(test, "gpu", self.markers if divided else [])
            yield from ((Slot(environment, self._tier(test, "gpu")), way) for environment in environments)

    def _covering(self, test: TestFile, *devices: Device | None) -> list[PytestRun]:
        return [run for run in self.ci if run.device in devices and run.covers(test.path)]

    def _runs_on_cpu(self, test: TestFile) -> bool:
        in_ci = bool(self._covering(test, "cpu"))
        if self.project.building.compiles_cuda:
            return False
        if test.requires and self.generations:
            return (
                in_ci
                and test.requires == {"fa2"}
                and "fa2" in self.supplies
                and self.supplies["fa2"].prebuilt
            )
        if in_ci or any(not marker_device(run.selection.markers) for run in self._covering(test, "gpu")):
            return in_ci
        if any(run.device == "cpu" for run in self.ci):
            return test.has_cpu_tests
        # A file that skips on a CPU is collected there too, so that a folder can own the files to come.
        return bool(self.markers) or not test.needs_cuda

    def _runs_on_gpu(self, test: TestFile) -> bool:
        if self.markers:
            return bool(test.gpu_markers)
        is_about_one = any(_is_about(test, each) for each in self.generations)
        return test.uses_cuda or is_about_one or bool(self._covering(test, "gpu"))

    def _gpu_environments(self, test: TestFile, *, programs: bool) -> list[str]:
        """The oldest generation that can takes a file. A newer one takes it too if it is about that one."""
        if required := [each for each in self.generations if each in test.requires - {"fa2"}]:
            return list(required)
        able = [each for each in self.generations if test.requires <= ({"fa2"} if each != "fa4" else set())]
        if not able:
            # A kernel from the Hub needs no install, and would fail a suite of no generation by running.
            from_hub = self.project.sources.hub_kernels and test.reaches
            return [] if from_hub and not test.needs_cuda else [*self.generations[:1]] or ["gpu"]
        if not test.reaches:
            return ["gpu"] if programs else list(able[:1] if self.markers or self.runs else able)
        first = next((each for each in able if each in test.reaches), able[0])
        about_attention = re.search("attn|attention", str(test.path)) or "flash" in test.text.lower()
        return [
            each
            for each in able
            if each == first
            or (_is_about(test, each) if each in self.named else each in test.reaches and about_attention)
        ]

    def _tier(self, test: TestFile, device: Device) -> Tier:
        if tiers := {run.recipe.tier for run in self._covering(test, device, None)}:
            return "pull_request" if "pull_request" in tiers else "nightly"
        on_change = [
            run for run in self.ci if run.device in (device, None) and run.recipe.tier == "pull_request"
        ]
        left_out = on_change and all(run.understood for run in on_change)
        return "nightly" if left_out or "nightly" in test.path.parts else "pull_request"

    def _way(self, test: TestFile, device: Device, markers: list[str]) -> Way:
        runs = self._covering(test, device, None)
        if not runs and not self.ci:  # Then scripts are all that there is to follow.
            runs = [run for run in self.runs if run.device in (device, None) and run.covers(test.path)]
        return ways.by_pytest(self.project, runs, device, markers)

    def explain(self, placement: Placement) -> None:
        decided = self.project.notes.decided

        def files(**fields: object) -> list[PurePosixPath]:
            slots = [slot for slot in placement.slots if fields.items() <= vars(slot).items()]
            return sorted(
                {test.path for slot in slots for test in placement.files(slot) if not test.is_helper}
            )

        if self.markers:
            marked = counted(sum(bool(test.gpu_markers) for test in self.tests), "file")
            decided.append(f"Tests marked {' or '.join(self.markers)} ({marked}) run on a GPU.")
        elif files(programs=False) and not self.project.building.compiles_cuda:
            decided.append(
                "No test has a gpu marker, so a file runs on a GPU if it uses CUDA or FlashAttention."
            )
        if followed := [run.recipe.source for run in self.ci or self.runs]:
            decided.append(f"Where and how the tests run follows {listed(followed)}.")
        if nightly := files(tier="nightly"):
            decided.append(f"Nightly, as your CI leaves them out of pull requests: {listed(nightly, 2)}.")
        if manual := files(tier="manual"):
            decided.append(f"Only on request, as they need another maker's hardware: {listed(manual, 2)}.")
        if programs := files(programs=True):
            decided.append(
                f"Scripts ({counted(len(programs), 'file')}) run as commands, and pass by their exit status. "
                "`verify: true` also checks their kernels' answers."
            )


def _is_about(test: TestFile, generation: Generation) -> bool:
    return generation in test.reaches and bool(NAMES[generation].search(test.text))
