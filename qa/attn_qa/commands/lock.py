"""`attn-qa lock`: pin each environment's packages, with hashes."""

import argparse
from collections.abc import Sequence

from packaging.utils import canonicalize_name

from attn_qa.envs import BrokenEnvironment, current_lock
from attn_qa.envs.locks import environment_names
from attn_qa.envs.resolve import write_lock
from attn_qa.errors import QaError
from attn_qa.matrix import Matrix, choices, load


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("environments", nargs="*", metavar="ENVIRONMENT", help="default: each that is stale")
    parser.add_argument(
        "--check", action="store_true", help="write nothing, use no network, fail if any is stale"
    )
    parser.add_argument("--upgrade", action="store_true", help="move every pin to the newest allowed")
    parser.add_argument(
        "--upgrade-package",
        action="append",
        default=[],
        metavar="NAME",
        help="move this pin; may be repeated",
    )
    parser.add_argument(
        "--no-external-index", action="store_true", help="do not ask an external package's index for its hash"
    )


def run(args: argparse.Namespace) -> int:
    matrix = load(args.matrix)
    names = environment_names(matrix, args.environments)
    if args.check:
        _require_current(matrix, names)
        print(f"Locks are current: {', '.join(names)}.")
        return 0
    forced = args.environments or args.upgrade or args.upgrade_package
    packages = [canonicalize_name(package) for package in args.upgrade_package]
    for name in names:
        if matrix.environments[name].uv_lock:
            _require_current(matrix, [name])
            print(f"{name}: uses {matrix.environments[name].uv_lock}")
            continue
        changed = (forced or _staleness(matrix, name)) and write_lock(
            matrix,
            name,
            upgrade=args.upgrade,
            upgrade_packages=packages,
            external_indexes=not args.no_external_index,
        )
        print(f"{name}: {'wrote' if changed else 'kept'} envs/{name}.txt")
    if packages:
        _require_pinned(matrix, names, packages)
    return 0


def _require_pinned(matrix: Matrix, names: Sequence[str], packages: Sequence[str]) -> None:
    own = [name for name in names if not matrix.environments[name].uv_lock]
    pinned = sorted({pin.name for name in own for pin in current_lock(matrix, name).pins})
    for package in packages:
        if package not in pinned:
            raise QaError(
                f"cannot upgrade {package}, which none of these locks pins; {choices(package, pinned)}"
            )


def _staleness(matrix: Matrix, name: str) -> str | None:
    try:
        current_lock(matrix, name)
    except BrokenEnvironment as error:
        return str(error)
    return None


def _require_current(matrix: Matrix, names: Sequence[str]) -> None:
    if problems := [problem for name in names if (problem := _staleness(matrix, name))]:
        raise QaError("\n".join(problems))
