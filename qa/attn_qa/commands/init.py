"""attn-qa init: set a repository up, and overwrite nothing unasked."""

import argparse
import os
import re
from pathlib import Path
from typing import get_args

from attn_qa import files, repository
from attn_qa.adopt import building
from attn_qa.adopt.declared import proposal as from_declared
from attn_qa.adopt.declared.project import Choices, Project
from attn_qa.adopt.declared.requirements import chosen_package
from attn_qa.adopt.declared.supply import HUB_KERNEL
from attn_qa.adopt.notes import Notes
from attn_qa.adopt.origin import find_origin
from attn_qa.adopt.seen import proposal as from_seen
from attn_qa.adopt.seen.reports import read_run
from attn_qa.adopt.summary import summary
from attn_qa.adopt.tree import Tree
from attn_qa.ci.github import own_wheel, workflow
from attn_qa.commands.workflow import WORKFLOW
from attn_qa.envs import BrokenEnvironment, current_lock
from attn_qa.envs.lock.locks import has_own_lock, own_lock_path
from attn_qa.envs.lock.resolve import write_lock
from attn_qa.envs.variants import each_variant
from attn_qa.errors import QaError
from attn_qa.matrix import Generation, Matrix, load, loads

_FOR_DECLARED = (
    "generation",
    "tests",
    "package",
    "extra",
    "hub_kernel",
    "python",
    "python_version",
    "uv_lock",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--from",
        dest="reports",
        action="extend",
        nargs="+",
        type=Path,
        default=[],
        metavar="RUN.json",
        help="write a suite for each of these reports of `attn-qa run --json`",
    )
    parser.add_argument(
        "--runner", action="append", default=[], metavar="LABEL", help="a label of your CI runner; repeatable"
    )
    parser.add_argument("--container", metavar="IMAGE", help="the image that its jobs run in")
    parser.add_argument(
        "--install", metavar="URL", help="where CI gets attn-qa; default: where this one is from"
    )
    parser.add_argument("--no-lock", action="store_true", help="use no network; run `attn-qa lock` later")
    parser.add_argument("--force", action="store_true", help="replace the matrix, envs/ files and workflow")
    plain = parser.add_argument_group("without --from, where the project's own files do not say it")

    def repeatable(flag: str, metavar: str, help: str) -> None:
        plain.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{help}; repeatable")

    plain.add_argument(
        "--generation",
        action="append",
        default=[],
        choices=get_args(Generation),
        help="repeatable; default: those that the project requires",
    )
    repeatable("--tests", "DIR", "a test folder; default: pytest's testpaths")
    repeatable("--package", "REQUIREMENT", "a package, version or wheel to use, whatever the project names")
    repeatable("--extra", "[ENVIRONMENT=]NAME", "one of the project's extras to install")
    repeatable("--hub-kernel", "REPOSITORY[@COMMIT]", "the FlashAttention build that `kernels` loads")
    plain.add_argument("--python", metavar="PATH", help="keep this Python's torch and FlashAttention")
    plain.add_argument("--python-version", metavar="3.N", help="the venvs' Python")
    plain.add_argument("--uv-lock", action="store_true", help="insist on uv.lock; default: use it if any")


def run(args: argparse.Namespace) -> int:
    root, notes = args.matrix.absolute().parent, Notes()
    if not root.is_dir():
        raise QaError(f"{root} is no folder; run init in an existing repository")
    # Everything is drafted and checked before the first of our files is written.
    matrix, contents = _draft(args, Tree(root), notes)
    top, folder = repository.locate(matrix)
    earlier = Tree(top).text(str(workflow.workflow_path(top, folder)))  # It may hold newer pins of actions.
    contents |= {path: text.encode() for path, text in workflow.files(matrix, top, folder, earlier).items()}
    contents |= own_wheel.wanted(matrix)
    has_envs = (root / "envs").exists() or any(path.parent == root / "envs" for path in contents)
    has_envs = has_envs or any(map(has_own_lock, matrix.environments.values()))
    setup_cfg = building.setup_cfg(Tree(root)) if has_envs else ""
    replaced = [path for path in contents if args.force and path.name != "actionlint.yaml"]
    for path in filter(Path.exists, replaced):
        files.check_writable(path, _kind(path, matrix))
    for path, content in contents.items():
        _write(path, content, _kind(path, matrix), force=path in replaced)
    _register(matrix, notes)
    building.add_to_setup_cfg(root, setup_cfg, notes)
    try:
        _lock(matrix, notes, network=not args.no_lock)
    finally:
        print(summary(notes, matrix, list(contents)))
    return 0


def _draft(args: argparse.Namespace, tree: Tree, notes: Notes) -> tuple[Matrix, dict[Path, bytes]]:
    root, kept = tree.root, args.matrix.exists() and not args.force
    if args.reports:
        if given := [name for name in _FOR_DECLARED if getattr(args, name)]:
            raise QaError(
                f"--{given[0].replace('_', '-')} cannot go with --from, which takes what the runs showed"
            )
        if kept:
            raise QaError(f"{args.matrix} exists; --force replaces it, and --matrix names another file")
        proposal = from_seen.propose([read_run(file, root) for file in args.reports], notes)
    elif kept:
        matrix = load(args.matrix)
        inputs = from_declared.missing_inputs(Project(tree, _choices(args, root), Notes()), matrix)
        contents = {root / "envs" / name: text.encode() for name, text in inputs.items()}
        return matrix, {args.matrix.absolute(): b""} | contents
    else:
        proposal = from_declared.propose(Project(tree, _choices(args, root), notes))
    origin = args.install or find_origin(root)
    text = proposal.text(args.runner, args.container, [origin] if origin else [])
    contents = {root / "envs" / name: each.encode() for name, each in proposal.files.items()}
    return loads(text, args.matrix), {args.matrix.absolute(): text.encode()} | contents


def _choices(args: argparse.Namespace, root: Path) -> Choices:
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
        generations=args.generation,
        tests=[os.path.relpath(root / folder, root) for folder in args.tests],
        python=args.python,
        python_version=args.python_version,
        uv_lock=args.uv_lock,
        extras=args.extra,
        packages=list(map(chosen_package, args.package)),
        hub_kernels=args.hub_kernel,
        network=not args.no_lock,
    )


def _kind(path: Path, matrix: Matrix) -> files.Kind:
    if path.name == matrix.path.name:
        return files.MATRIX
    return {".yml": WORKFLOW, ".whl": own_wheel.KIND}.get(path.suffix, building.NAMED)


def _write(path: Path, content: bytes, kind: files.Kind, *, force: bool = False) -> None:
    if os.path.lexists(path) and not force:
        print(f"kept {os.path.relpath(path)}")
    else:
        files.write(path, content, kind)
        print(f"wrote {os.path.relpath(path)}")


def _register(matrix: Matrix, notes: Notes) -> None:
    call = f"attn_qa.register({'' if matrix.path.name == 'matrix.yaml' else repr(matrix.path.name)})"
    _write(noxfile := matrix.root / "noxfile.py", f"import attn_qa\n\n{call}\n".encode(), building.NAMED)
    if b"attn_qa" not in noxfile.read_bytes():
        notes.needed.append(f"Add to your noxfile.py: `import attn_qa` and `{call}`.")


def _lock(matrix: Matrix, notes: Notes, *, network: bool) -> None:
    stale = [
        (at_variant, name)
        for at_variant, name in each_variant(matrix)
        if has_own_lock(matrix.environments[name]) and not _is_locked(at_variant, name)
    ]
    commands = notes.commands
    if stale and (commands or not network):  # Locking may need what those commands fetch.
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


def _is_locked(matrix: Matrix, name: str) -> bool:
    if not own_lock_path(matrix, name).exists():
        return False
    try:
        current_lock(matrix, name)
    except BrokenEnvironment:
        return False
    return True
