"""What init prints last: what it decided, what runs on a pull request, what it needs, and what to run."""

import os
import subprocess
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from attn_qa.adopt.invocations import marker_device
from attn_qa.adopt.notes import counted, listed
from attn_qa.adopt.placement import Placement, Slot
from attn_qa.adopt.project import Project
from attn_qa.adopt.stack import INSTALLED
from attn_qa.adopt.suites import KINDS, suite_name
from attn_qa.adopt.testfile import TestFile
from attn_qa.envs.lock.locks import lock_path
from attn_qa.masking import mask
from attn_qa.matrix import Matrix

_WHEN = {"pull_request": "on every pull request", "nightly": "nightly", "manual": "on request"}


def summary(project: Project, placement: Placement | None, matrix: Matrix, written: Sequence[Path]) -> str:
    """With no placement, the matrix was the user's own, and nothing was decided."""
    notes = project.notes
    commands = [*notes.commands]
    commands += [f"nox -s {name}" for name, suite in matrix.suites.items() if suite.when != ("manual",)]
    sections = {
        "Decided": _bullets(notes.decided) if placement else [],
        "Suites": list(_suites(project, placement, matrix)) if placement else [],
        "Left to you": _bullets([*notes.needed, *_advice(project, matrix, written)]),
        "Next: have git ignore .nox/, commit the new files, and run": [
            *(f"  {command}" for command in dict.fromkeys(commands)),
            "  attn-qa floors    # once they pass: writes their counts into the matrix",
        ],
    }
    return "\n".join(f"\n{title}\n" + "\n".join(lines) for title, lines in sections.items() if lines)


def _bullets(texts: Iterable[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(110, "  - ", "    ", break_long_words=False, break_on_hyphens=False)
    return [wrapper.fill(mask(text)) for text in dict.fromkeys(texts)]


def _suites(project: Project, placement: Placement, matrix: Matrix) -> Iterator[str]:
    slots = {suite_name(slot): slot for slot in placement.slots}
    for name in matrix.suites:
        files = placement.files(slots[name])
        when = _WHEN[slots[name].tier]
        yield f"  {name}: {counted(len(files), 'file')}, on {matrix.suites[name].architectures[0]}, {when}"
    if not (total := sum(map(_size, project.sources.tests))):
        return
    due = [slot for slot in placement.slots if slot.tier == "pull_request"]
    covered = [slot for slot in due if matrix.architectures[KINDS[slot.environment].architecture].has_runner]
    now, then = _running(placement, covered), _running(placement, due)
    yield f"  On a pull request, {now} of {total} test functions and scripts run ({now / total:.0%})" + (
        f"; with a GPU runner, {then} ({then / total:.0%})." if then != now else "."
    )


def _size(test: TestFile) -> int:
    return test.tests or int(not test.is_helper)


def _running(placement: Placement, slots: Sequence[Slot]) -> int:
    on_cpu, on_gpu = {}, {}
    for slot in slots:
        for way, tests in placement.slots[slot].items():
            for test in tests:
                whole = _size(test)
                if slot.environment == "cpu":
                    on_cpu[test] = whole - test.gpu_tests
                else:
                    on_gpu[test] = test.gpu_tests if marker_device(way.markers) else whole
    return sum(min(on_cpu.get(test, 0) + on_gpu.get(test, 0), _size(test)) for test in on_cpu | on_gpu)


def _advice(project: Project, matrix: Matrix, written: Sequence[Path]) -> Iterator[str]:
    if (found := project.stack.version("torch")) and found.version.local and found.source == INSTALLED:
        yield (
            f"Your torch is the build {found.version}. To test that very build, name it with --package, "
            "or borrow it with ATTN_QA_TORCH=image."
        )
    owned = {path.partition("::")[0] for suite in matrix.suites.values() for path in suite.owned_tests}
    yield from (f"Write tests in {path}." for path in sorted(owned) if not (matrix.root / path).exists())
    if bare := [name for name, architecture in matrix.architectures.items() if not architecture.has_runner]:
        labels = [label for run in project.runs if run.recipe.device == "gpu" for label in run.recipe.labels]
        yield (
            f"CI does not cover {', '.join(bare)} until you set `runner` and run `attn-qa workflow`."
            + (f" Your own GPU jobs use the labels {listed(labels)}." if labels else "")
        )
    locks = [lock_path(matrix, name) for name in matrix.environments]
    names = [os.path.relpath(path, matrix.root) for path in (*written, *locks)]
    done = subprocess.run(
        ["git", "check-ignore", "--", *names], cwd=matrix.root, capture_output=True, text=True, check=False
    )
    if done.stdout:
        yield f"git ignores {listed(done.stdout.splitlines())}, which CI needs. Use `git add --force`."
