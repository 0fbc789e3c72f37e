"""What init prints last: what it decided, what it does not know, what it needs, and what to run."""

import os
import subprocess
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from attn_qa.adopt.notes import Notes, listed
from attn_qa.envs.lock.locks import lock_path
from attn_qa.masking import mask
from attn_qa.matrix import Matrix


def summary(notes: Notes, matrix: Matrix, written: Sequence[Path]) -> str:
    commands = [*notes.commands, *(f"nox -s {name}" for name in matrix.suites)]
    if all(suite.min_passed == 1 for suite in matrix.suites.values()):
        commands.append("attn-qa floors    # once they pass: writes their counts into the matrix")
    sections = {
        "Decided": bullets(notes.decided),
        "Not known": bullets(notes.unknown),
        "Left to you": bullets([*notes.needed, *_advice(matrix, written)]),
        "Next: have git ignore .nox/, commit the new files, and run": [f"  {each}" for each in commands],
    }
    return "\n".join(f"\n{title}\n" + "\n".join(lines) for title, lines in sections.items() if lines)


def bullets(texts: Iterable[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(110, "  - ", "    ", break_long_words=False, break_on_hyphens=False)
    return [wrapper.fill(mask(text)) for text in dict.fromkeys(texts)]


def _advice(matrix: Matrix, written: Sequence[Path]) -> Iterator[str]:
    owned = {path.partition("::")[0] for suite in matrix.suites.values() for path in suite.owned_tests}
    yield from (f"Write tests in {path}." for path in sorted(owned) if not (matrix.root / path).exists())
    if bare := [name for name, architecture in matrix.architectures.items() if not architecture.has_runner]:
        yield f"CI does not cover {', '.join(bare)} until you set `runner` and run `attn-qa workflow`."
    locks = [lock_path(matrix, name) for name, each in matrix.environments.items() if not each.existing]
    names = [os.path.relpath(path, matrix.root) for path in (*written, *locks)]
    done = subprocess.run(
        ["git", "check-ignore", "--", *names], cwd=matrix.root, capture_output=True, text=True, check=False
    )
    if done.stdout:
        yield f"git ignores {listed(done.stdout.splitlines())}, which CI needs. Use `git add --force`."
