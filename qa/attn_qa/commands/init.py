"""attn-qa init: set a repository up, and overwrite nothing."""

import argparse
import os
from pathlib import Path
from typing import get_args

from attn_qa import repository
from attn_qa.adopt import environments, files
from attn_qa.adopt.origin import Origin, find_origin
from attn_qa.adopt.sources import read_sources
from attn_qa.adopt.stack import Stack, read_stack
from attn_qa.ci.github import workflow
from attn_qa.envs.locks import lock_path
from attn_qa.envs.resolve import write_lock
from attn_qa.errors import QaError
from attn_qa.matrix import Generation, Matrix, load, loads
from attn_qa.model.kernel import GENERATIONS


def configure(parser: argparse.ArgumentParser) -> None:
    def repeatable(flag: str, metavar: str, help: str) -> None:
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{help}; repeatable")

    parser.add_argument(
        "--generation",
        action="append",
        choices=get_args(Generation),
        help="repeatable; default: those that the code imports",
    )
    repeatable("--tests", "DIR", "a test folder, if not tests/")
    repeatable("--runner", "LABEL", "a label of your GPU runner in CI")
    parser.add_argument(
        "--python", metavar="PATH", help="keep this Python's torch; default: the project's venv"
    )
    parser.add_argument("--uv-lock", action="store_true", help="build the venvs from the project's uv.lock")
    repeatable("--extra", "NAME", "an extra to take from that uv.lock")
    parser.add_argument(
        "--install", metavar="URL", help="where CI gets attn-qa; default: where this one is from"
    )
    parser.add_argument("--no-lock", action="store_true", help="use no network; run `attn-qa lock` later")


def run(args: argparse.Namespace) -> int:
    root = args.matrix.absolute().parent
    if not root.is_dir():
        raise QaError(f"{root} is no folder; run init in an existing repository")
    if args.extra and not args.uv_lock:
        raise QaError("--extra names an extra of uv.lock; add --uv-lock")
    if args.uv_lock and not (root / "uv.lock").is_file():
        raise QaError(f"--uv-lock needs {root / 'uv.lock'}; run `uv lock` first")
    for folder in args.tests:
        if not (root / folder).exists():
            raise QaError(f"--tests {folder}: there is no {root / folder}")
    stack = read_stack(root, args.python)
    # Everything is drafted and checked before the first file is written.
    if args.matrix.exists():
        matrix, contents = load(args.matrix), {args.matrix.absolute(): b""}
    else:
        matrix, contents = _first_matrix(args, root, stack)
    contents |= _other_files(matrix, stack)
    for path, content in contents.items():
        _create(path, content)
    for name, environment in matrix.environments.items():
        if not (args.no_lock or environment.uv_lock or lock_path(matrix, name).exists()):
            try:
                write_lock(matrix, name)
            except QaError as error:
                raise QaError(
                    f"{error}\nThe other files are written. Fix this, then run `attn-qa lock`."
                ) from None
            print(f"wrote {os.path.relpath(lock_path(matrix, name))}")
    print("", *_advice(matrix, stack), sep="\n")
    return 0


def _first_matrix(args: argparse.Namespace, root: Path, stack: Stack) -> tuple[Matrix, dict[Path, bytes]]:
    sources = read_sources(root, [os.path.relpath(root / folder, root) for folder in args.tests])
    declared = {GENERATIONS[item.name] for item in stack.needed if item.name in GENERATIONS}
    found = args.generation or sources.generations or declared
    shares = files.share_tests(sources, [generation for generation in files.KINDS if generation in found])
    drafts = {
        name: environments.draft(stack, name, uv_lock=args.uv_lock, extras=args.extra) for name in shares
    }
    origin = Origin(args.install) if args.install else find_origin(root)
    install = [origin.requirement] if origin else []
    text = files.matrix_text(stack, sources, shares, drafts, runner=args.runner, install=install)
    contents = {args.matrix.absolute(): text.encode()}
    if origin and origin.wheel:
        contents[root / origin.requirement] = origin.wheel.read_bytes()
    return loads(text, args.matrix), contents


def _other_files(matrix: Matrix, stack: Stack) -> dict[Path, bytes]:
    texts = {}
    for name, environment in matrix.environments.items():
        if not environment.uv_lock:
            lines = environments.draft(stack, environment.generation, uv_lock=False, extras=[]).lines
            texts[matrix.root / "envs" / f"{name}.in"] = "".join(f"{line}\n" for line in lines)
    texts[matrix.root / "noxfile.py"] = f"import attn_qa\n\n{_registration(matrix)}\n"
    texts |= workflow.files(matrix, *repository.locate(matrix))
    return {path: text.encode() for path, text in texts.items()}


def _registration(matrix: Matrix) -> str:
    return f"attn_qa.register({'' if matrix.path.name == 'matrix.yaml' else repr(matrix.path.name)})"


def _create(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        print(f"kept {os.path.relpath(path)}")
    else:
        print(f"wrote {os.path.relpath(path)}")


def _advice(matrix: Matrix, stack: Stack) -> list[str]:
    advice = []
    if b"attn_qa" not in (matrix.root / "noxfile.py").read_bytes():
        advice.append(f"Add to your noxfile.py: `import attn_qa` and `{_registration(matrix)}`.")
    if any(each.uv_lock for each in matrix.environments.values()) and "pytest" not in stack.locked:
        advice.append("Your uv.lock has no pytest: run `uv add --dev pytest`.")
    if (torch := stack.version("torch")) and torch.local:
        advice.append(
            f"Your torch is the build {torch}. To test that very build, name its index in envs/*.in, "
            "or borrow it with ATTN_QA_TORCH=image."
        )
    owned = {path.partition("::")[0] for suite in matrix.suites.values() for path in suite.owned_tests}
    advice += [f"Write tests in {path}." for path in sorted(owned) if not (matrix.root / path).exists()]
    if bare := [name for name, architecture in matrix.architectures.items() if not architecture.has_runner]:
        advice.append(
            f"CI does not cover {', '.join(bare)} until you set `runner` and run `attn-qa workflow`."
        )
    if not matrix.ci.install:
        advice.append(workflow.NO_INSTALL)
    unlocked = any(not lock_path(matrix, name).exists() for name in matrix.environments)
    commands = [*(["attn-qa lock"] if unlocked else []), *(f"nox -s {name}" for name in matrix.suites)]
    return [*advice, "Have git ignore .nox/, commit the new files, and run:", *(f"  {c}" for c in commands)]
