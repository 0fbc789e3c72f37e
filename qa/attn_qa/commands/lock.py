"""`attn-qa lock`: pin each environment's packages, with hashes."""

import argparse
from collections.abc import Sequence

from packaging.utils import canonicalize_name

from attn_qa.envs import BrokenEnvironment, current_lock
from attn_qa.envs.lock import bad_stacks
from attn_qa.envs.lock.locks import adds_to_uv_lock, gaps
from attn_qa.envs.lock.resolve import write_lock
from attn_qa.envs.variants import each_variant
from attn_qa.errors import QaError
from attn_qa.matrix import Matrix, choices, load
from attn_qa.process import say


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
        "--no-external-index",
        action="store_true",
        help="do not ask an external package's source for its hash",
    )


def run(args: argparse.Namespace) -> int:
    wanted = []
    for matrix, name in each_variant(load(args.matrix), args.environments):
        if matrix.environments[name].existing:
            print(f"{name}: existing, so it has no lock")
        else:
            wanted.append((matrix, name))
    if args.check:
        _require_current(wanted)
        if wanted:
            print(f"Locks are current: {', '.join(at.environments[name].label for at, name in wanted)}.")
        for matrix, name in wanted:
            for gap in gaps(matrix, name, current_lock(matrix, name)):
                say(f"warning: {matrix.environments[name].label}: {gap}. Run `attn-qa lock`.")
        _warn_of_bad_stacks(wanted)
        return 0
    forced = args.environments or args.upgrade or args.upgrade_package
    packages = [canonicalize_name(package) for package in args.upgrade_package]
    for matrix, name in wanted:
        environment = matrix.environments[name]
        due = forced or _staleness(matrix, name) or gaps(matrix, name, current_lock(matrix, name))
        changed = due and write_lock(
            matrix,
            name,
            upgrade=args.upgrade,
            upgrade_packages=packages,
            external_indexes=not args.no_external_index,
        )
        if environment.uv_lock:
            _require_current([(matrix, name)])
            print(f"{environment.label}: uses {environment.uv_lock}")
        if not environment.uv_lock or adds_to_uv_lock(environment):
            print(f"{environment.label}: {'wrote' if changed else 'kept'} envs/{environment.label}.txt")
    if packages:
        _require_pinned(wanted, packages)
    _warn_of_bad_stacks(wanted)
    return 0


def _warn_of_bad_stacks(wanted: Sequence[tuple[Matrix, str]]) -> None:
    for matrix, name in wanted:
        for warning in bad_stacks.warnings(matrix, name):
            say(f"warning: {warning}")


def _require_pinned(wanted: Sequence[tuple[Matrix, str]], packages: Sequence[str]) -> None:
    pinned = set[str]()
    for matrix, name in wanted:
        environment, lock = matrix.environments[name], current_lock(matrix, name)
        pinned |= lock.added if environment.uv_lock else {pin.name for pin in lock.pins}
        pinned |= {external.name for external in environment.external}
    for package in packages:
        if package not in pinned:
            expected = choices(package, sorted(pinned))
            raise QaError(f"cannot upgrade {package}, which none of these locks pins; {expected}")


def _staleness(matrix: Matrix, name: str) -> str | None:
    try:
        current_lock(matrix, name)
    except BrokenEnvironment as error:
        return str(error)
    return None


def _require_current(wanted: Sequence[tuple[Matrix, str]]) -> None:
    if problems := [problem for matrix, name in wanted if (problem := _staleness(matrix, name))]:
        raise QaError("\n".join(problems))
