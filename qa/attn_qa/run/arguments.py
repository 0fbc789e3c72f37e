"""The arguments after `--`. Tests that they name replace a step's own, or pytest would run both."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from attn_qa.matrix import Step, Suite

_OPTIONS_BEFORE_A_PATH = ("--deselect", "--ignore", "--ignore-glob", "-k", "-m")


@dataclass(frozen=True)
class Arguments:
    tests: tuple[str, ...]
    options: tuple[str, ...]
    for_commands: bool = False

    def chosen_from(self, own: Sequence[str]) -> tuple[str, ...]:
        inside = [test for test in self.tests if any(_contains(path, test) for path in own)]
        around = [path for path in own if any(_contains(test, path) for test in self.tests)]
        return tuple(dict.fromkeys(inside + around) if self.tests else own)

    def outside(self, own: Sequence[str]) -> list[str]:
        return [test for test in self.tests if not Arguments((test,), ()).chosen_from(own)]

    def narrow(self, steps: Sequence[Step]) -> list[Step]:
        """Beside pytest runs, a command gets none of pytest's options, and runs unless others are chosen."""
        narrowed = []
        for step in steps:
            chosen = self.chosen_from(step.tests or ())
            options = () if step.command and not self.for_commands else self.options
            if chosen or (step.command and not self.tests):
                narrowed.append(step.model_copy(update={"tests": chosen, "args": step.args + options}))
        return narrowed


def split_arguments(words: Sequence[str], suite: Suite, root: Path) -> Arguments:
    if all(step.command for name in suite.environment for step in suite.steps_in(name)):
        return Arguments((), tuple(words), for_commands=True)
    tests, options = [], []
    for previous, word in zip(["", *words], words, strict=False):
        file, separator, test = word.partition("::")
        path = root / file
        is_test = os.path.isdir(path) or (path.suffix == ".py" and os.path.exists(path))
        if file and is_test and previous not in _OPTIONS_BEFORE_A_PATH:
            tests.append(os.path.relpath(path, root) + separator + test)
        else:
            options.append(word)
    return Arguments(tuple(tests), tuple(options))


def _contains(outer: str, inner: str) -> bool:
    return outer in (".", inner) or inner.startswith((f"{outer}/", f"{outer}::", f"{outer}["))
