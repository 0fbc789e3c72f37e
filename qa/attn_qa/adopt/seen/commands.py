"""How a suite repeats a run: by its tests and pytest's arguments if it can, or else by its command."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attn_qa.adopt.seen.reports import Run
from attn_qa.errors import QaError
from attn_qa.masking import MASK
from attn_qa.matrix.ownership import test_files_in

_PYTEST = re.compile(r"(\S*/)?(pytest|py\.test|(?P<module>python[\d.]* -m pytest))")
_ENTERING = re.compile(r"(\S*/)?(uv|poetry|pdm|hatch|pixi|conda|mamba|micromamba) run( \S+)*? ")


def repeated(run: Run) -> dict[str, Any]:
    """A suite's `tests`, and its `args` or `command`."""
    words = run.report.command
    if any(MASK in word for word in words):
        raise QaError(f"{run.file}: its command held a secret, which no matrix may. Pass that in a variable")
    paths = [run.inside(path) for each in run.seen.pytest_runs for path in each.paths]
    known = [path for path in dict.fromkeys(paths) if path and (run.root / path.partition("::")[0]).exists()]
    if paths and not known and any(each.named for each in run.seen.pytest_runs) and "--pyargs" not in words:
        raise QaError(f"{run.file} ran tests that {run.root} lacks; expected a report from this repository")
    tests = _as_folders(run.root, known)
    if set(known) == set(paths) and (arguments := _pytest_arguments(run)) is not None:
        return {"tests": tests, "args": [_portable(run, word) for word in arguments]}
    program = Path(os.path.normpath(run.folder / words[0]))
    if "/" in words[0] and program.parent == Path(run.python.executable).parent:
        words = [program.name, *words[1:]]  # The environment's own comes first on PATH.
    folder = os.path.relpath(run.folder, run.root_then)
    moving = ["env", f"--chdir={folder}"] if folder != "." else []
    # A test's id starts at pytest's own root, which the suite cannot know.
    same_root = all(run.inside(each.root) == "." for each in run.seen.pytest_runs)
    return {
        "tests": [test for test in tests if same_root or "::" not in test],
        "command": [*moving, *(_portable(run, word) for word in words)],
    }


def chooses_its_own_python(command: Sequence[str]) -> bool:
    return bool(_ENTERING.match(" ".join(command)))


def _pytest_arguments(run: Run) -> list[str] | None:
    """Without the tests that they name. None unless the command is pytest as a suite would start it."""
    if len(run.seen.pytest_runs) != 1 or run.folder != run.root_then:
        return None
    (pytest,) = run.seen.pytest_runs
    words, arguments, named = run.report.command, list(pytest.arguments), pytest.named
    start = len(words) - len(arguments)
    head = " ".join(words[:start])
    entering = _ENTERING.match(head) and re.search(rf"(?<= ){_PYTEST.pattern}$", head)
    if words[start:] != arguments or not (program := entering or _PYTEST.fullmatch(head)):
        return None
    # A suite puts the checkout on sys.path as `python -m` does, unless the project is a wheel.
    if (run.python.hidden and not program["module"]) or (run.project and not run.project.editable):
        return None
    if any(arguments.count(word) != 1 for word in named):
        return None
    return [word for word in arguments if word not in named]


def _portable(run: Run, word: str) -> str:
    """The next checkout lies elsewhere."""
    back = os.path.relpath(run.seen.repository, run.folder)
    root = rf"(?<![\w/.-]){re.escape(run.seen.repository)}(?![\w.-])"
    return re.sub(root, lambda _: back, word)


def _as_folders(root: Path, paths: Sequence[str]) -> list[str]:
    """A shell's `tests/test_*.py` lists today's files. Their folder takes tomorrow's too."""
    named = {root / path for path in paths}
    whole = [
        folder
        for folder in sorted({path.parent for path in named} - {root})
        if len(held := set(test_files_in(folder))) > 1
        and held == {path for path in named if path.is_relative_to(folder)}
    ]
    widest = (next(filter((root / path).is_relative_to, whole), root / path) for path in paths)
    return list(dict.fromkeys(str(path.relative_to(root)) for path in widest))
