"""attn-qa init: set a repository up, and overwrite nothing unasked."""

import argparse
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import get_args

from packaging.requirements import Requirement

from attn_qa import files, repository
from attn_qa.adopt import environments
from attn_qa.adopt.modules import HUB_KERNEL
from attn_qa.adopt.origin import Origin, find_origin
from attn_qa.adopt.project import Choices, Project, read_project
from attn_qa.adopt.proposal import propose
from attn_qa.adopt.requirement_files import named_requirement
from attn_qa.adopt.summary import summary
from attn_qa.adopt.supply import PACKAGES, supply
from attn_qa.ci.github import workflow
from attn_qa.commands.workflow import WORKFLOW
from attn_qa.envs import BrokenEnvironment, current_lock
from attn_qa.envs.lock.locks import adds_to_uv_lock, own_lock_path
from attn_qa.envs.lock.resolve import write_lock
from attn_qa.envs.variants import each_variant
from attn_qa.envs.wheelhouse.manifest import WHEEL
from attn_qa.errors import QaError
from attn_qa.matrix import Environment, Generation, Matrix, load, loads

_NAMED = files.Kind("a file that its name tells", lambda content: True)  # envs/NAME.in or setup.cfg, say.


def configure(parser: argparse.ArgumentParser) -> None:
    def repeatable(flag: str, metavar: str, help: str) -> None:
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{help}; repeatable")

    parser.add_argument(
        "--generation",
        action="append",
        default=[],
        choices=get_args(Generation),
        help="repeatable; default: those that the code imports",
    )
    repeatable("--tests", "DIR", "a test folder; default: pytest's testpaths")
    repeatable("--runner", "LABEL", "a label of your GPU runner in CI")
    repeatable("--package", "REQUIREMENT", "a package, version or wheel to use, whatever the project names")
    repeatable("--extra", "[ENVIRONMENT=]NAME", "one of the project's extras to install")
    repeatable("--hub-kernel", "REPOSITORY[@COMMIT]", "the FlashAttention build that `kernels` loads")
    parser.add_argument(
        "--python", metavar="PATH", help="keep this Python's torch; default: the project's venv"
    )
    parser.add_argument("--python-version", metavar="3.N", help="the venvs' Python")
    parser.add_argument("--uv-lock", action="store_true", help="insist on uv.lock; default: use it if any")
    parser.add_argument(
        "--install", metavar="URL", help="where CI gets attn-qa; default: where this one is from"
    )
    parser.add_argument("--no-lock", action="store_true", help="use no network; run `attn-qa lock` later")
    parser.add_argument("--force", action="store_true", help="replace the matrix, envs/ files and workflow")


def run(args: argparse.Namespace) -> int:
    root = args.matrix.absolute().parent
    project = read_project(root, _choices(args, root))
    # Everything is drafted and checked before the first of our files is written.
    contents: dict[Path, bytes] = {}
    if args.matrix.exists() and not args.force:
        matrix, placement = load(args.matrix), None
        texts = {args.matrix.absolute(): ""} | _missing_inputs(project, matrix)
    else:
        origin = Origin(args.install) if args.install else find_origin(root)
        proposal = propose(project, [origin.requirement] if origin else [])
        matrix, placement = loads(proposal.matrix, args.matrix), proposal.placement
        texts = {args.matrix.absolute(): proposal.matrix}
        texts |= {root / "envs" / name: text for name, text in proposal.files.items()}
        if origin and origin.wheel:
            contents[root / origin.requirement] = origin.wheel.read_bytes()
    texts |= workflow.files(matrix, *repository.locate(matrix))
    contents = {path: text.encode() for path, text in texts.items()} | contents
    replaced = [path for path in contents if args.force and path.name != "actionlint.yaml"]
    for path in filter(Path.exists, replaced):
        files.check_writable(path, _kind(path, matrix))
    for path, content in contents.items():
        _write(path, content, _kind(path, matrix), force=path in replaced)
    _register(project, matrix)
    has_envs = (root / "envs").exists() or any(map(_has_own_lock, matrix.environments.values()))
    if project.building.setup_cfg and has_envs:
        _add_to(root / "setup.cfg", project.building.setup_cfg)
        project.notes.decided.append(
            "setup.cfg now names your code. Left to guess, setuptools would take envs/ for a package."
        )
    if not matrix.ci.install:
        project.notes.needed.append(workflow.NO_INSTALL)
    try:
        _lock(project, matrix)
    finally:
        print(summary(project, placement, matrix, list(contents)))
    return 0


def _choices(args: argparse.Namespace, root: Path) -> Choices:
    if not root.is_dir():
        raise QaError(f"{root} is no folder; run init in an existing repository")
    if args.uv_lock and not (root / "uv.lock").is_file():
        raise QaError(f"--uv-lock needs {root / 'uv.lock'}; run `uv lock` first")
    for folder in args.tests:
        if not (root / folder).exists():
            raise QaError(f"--tests {folder}: there is no {root / folder}")
    for text in args.hub_kernel:
        if not HUB_KERNEL.fullmatch(text):
            raise QaError(f"--hub-kernel {text}: expected a repository such as kernels-community/flash-attn3")
    if args.python_version and not re.fullmatch(r"3\.\d+(\.\d+)?", args.python_version):
        raise QaError(f"--python-version {args.python_version}: expected a version such as 3.12")
    return Choices(
        args.generation,
        [os.path.relpath(root / folder, root) for folder in args.tests],
        args.runner,
        args.python,
        args.python_version,
        args.uv_lock,
        args.extra,
        list(map(_requirement, args.package)),
        args.hub_kernel,
        network=not args.no_lock,
    )


def _requirement(text: str) -> Requirement:
    if requirement := named_requirement(text):
        return requirement
    raise QaError(f"--package {text}: expected NAME==VERSION, `NAME @ URL`, or a wheel's URL or path")


def _missing_inputs(project: Project, matrix: Matrix) -> dict[Path, str]:
    """For the environments of a matrix that the user wrote."""
    texts, project = {}, replace(project, uses_uv_lock=False)
    for name, environment in matrix.environments.items():
        path, generation = matrix.root / "envs" / f"{name}.in", environment.generation
        if path.exists():
            texts[path] = ""
        elif not environment.uv_lock:
            supplies = {each: supply(project, each) for each in PACKAGES if each == generation}
            drafts = environments.draft(project, name, generation, supplies, project.sources.tests).files
            texts |= {path.with_name(each): text for each, text in drafts.items()}
    return texts


def _kind(path: Path, matrix: Matrix) -> files.Kind:
    if path.name == matrix.path.name:
        return files.MATRIX
    return {".yml": WORKFLOW, ".whl": WHEEL}.get(path.suffix, _NAMED)


def _write(path: Path, content: bytes, kind: files.Kind, *, force: bool = False) -> None:
    if os.path.lexists(path) and not force:
        print(f"kept {os.path.relpath(path)}")
    else:
        files.write(path, content, kind)
        print(f"wrote {os.path.relpath(path)}")


def _add_to(path: Path, text: str) -> None:
    earlier = files.read(path, path.name) if path.exists() else b""
    files.write(path, earlier + b"\n" * bool(earlier) + text.encode(), _NAMED)


def _register(project: Project, matrix: Matrix) -> None:
    call = f"attn_qa.register({'' if matrix.path.name == 'matrix.yaml' else repr(matrix.path.name)})"
    _write(noxfile := matrix.root / "noxfile.py", f"import attn_qa\n\n{call}\n".encode(), _NAMED)
    if b"attn_qa" not in noxfile.read_bytes():
        project.notes.needed.append(f"Add to your noxfile.py: `import attn_qa` and `{call}`.")


def _lock(project: Project, matrix: Matrix) -> None:
    stale = [
        (at_variant, name)
        for at_variant, name in each_variant(matrix)
        if _has_own_lock(matrix.environments[name]) and not _is_locked(at_variant, name)
    ]
    commands = project.notes.commands
    if stale and (commands or not project.choices.network):  # Locking may need what those commands fetch.
        commands.append("attn-qa lock")
        return
    for at_variant, name in stale:
        try:
            write_lock(at_variant, name)
        except QaError as error:
            commands.append("attn-qa lock")
            raise QaError(
                f"{error}\nThe other files are written. Fix this, then run `attn-qa lock`."
            ) from None
        print(f"wrote {os.path.relpath(own_lock_path(at_variant, name))}")


def _has_own_lock(environment: Environment) -> bool:
    return not environment.uv_lock or adds_to_uv_lock(environment)


def _is_locked(matrix: Matrix, name: str) -> bool:
    if not own_lock_path(matrix, name).exists():
        return False
    try:
        current_lock(matrix, name)
    except BrokenEnvironment:
        return False
    return True
