"""`attn-qa lock`: pin each environment's packages, with hashes."""

import argparse
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from attn_qa.adopt.declared.requirements import chosen_package
from attn_qa.adopt.notes import Notes
from attn_qa.adopt.seen import locking
from attn_qa.adopt.seen.reports import read_run
from attn_qa.adopt.summary import summary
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
    parser.add_argument(
        "--from",
        dest="reports",
        action="extend",
        nargs="+",
        type=Path,
        default=[],
        metavar="RUN.json",
        help="turn an existing environment into a venv with the packages that these runs used",
    )
    parser.add_argument(
        "--package",
        action="append",
        default=[],
        metavar="REQUIREMENT",
        help="with --from: a version or wheel to use in place of the run's; may be repeated",
    )


def run(args: argparse.Namespace) -> int:
    if args.reports:
        return _from_reports(args)
    if args.package:
        raise QaError("--package goes with --from; or else name the package in envs/NAME.in")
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


def _from_reports(args: argparse.Namespace) -> int:
    if args.check or args.upgrade or args.upgrade_package:
        raise QaError("--from locks what was seen, so it cannot go with --check or an upgrade")
    matrix, notes = load(args.matrix), Notes(commands=["attn-qa workflow"])
    chosen, runs = list(map(chosen_package, args.package)), defaultdict(list)
    for file in args.reports:
        seen = read_run(file, matrix.root)
        runs[locking.environment_of(matrix, seen, args.environments)].append(seen)
    written = []
    for name, own in runs.items():
        for path in locking.lock(args.matrix, name, own, chosen, notes, network=not args.no_external_index):
            print(f"wrote {os.path.relpath(path)}")
            written.append(path)
    print(summary(notes, load(args.matrix), written))
    return 0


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
