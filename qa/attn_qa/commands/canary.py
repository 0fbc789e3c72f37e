"""`attn-qa canary`: run a suite on the newest packages, and find the one that breaks it."""

import argparse
import textwrap
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from attn_qa.canary.culprits import CulpritSearch, FirstBad, changes
from attn_qa.canary.speed import SpeedCheck
from attn_qa.canary.trials import Trials
from attn_qa.ci.github.annotations import commands_stopped
from attn_qa.compare import options
from attn_qa.compare.targets import Host
from attn_qa.envs.build import recognising
from attn_qa.envs.build.upgrades import Upgrades, versions_in
from attn_qa.envs.variants import chosen_variant
from attn_qa.errors import QaError
from attn_qa.files import folders
from attn_qa.matrix import Matrix, Suite, choices, load
from attn_qa.model.result import Result
from attn_qa.report.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", metavar="SUITE")
    parser.add_argument(
        "--hold", action="append", default=[], metavar="NAME", help="keep this package's pin; may be repeated"
    )
    parser.add_argument("-e", "--environment", metavar="NAME", help="default: each of the suite's, in turn")
    parser.add_argument(
        "--workload", type=Path, metavar="FILE", help="also fail an upgrade that is worse on this recording"
    )
    options.configure(parser)


def run(args: argparse.Namespace) -> int:
    matrix = load(args.matrix)
    if args.suite not in matrix.suites:
        raise QaError(f"no suite is named {args.suite}; {choices(args.suite, matrix.suites)}")
    suite = matrix.suites[args.suite]
    if args.environment and args.environment not in suite.environment:
        raise QaError(
            f"{suite.name} does not use {args.environment}; {choices(args.environment, suite.environment)}"
        )
    hold = [canonicalize_name(name) for name in args.hold]
    status, speed = 0, None
    if args.workload:
        workload, settings = options.read(args.workload, args)
        speed = SpeedCheck(workload, settings, Host.find(workload.device))
    for at_variant, environment in _searches(matrix, suite, args.environment):
        with commands_stopped():  # Tests and installers wrote some of these words.
            upgrades = Upgrades(at_variant, environment, hold)
            trials = Trials(at_variant, suite, environment, upgrades, speed)
            passed, lines = _investigate(at_variant, suite, environment, upgrades, trials)
            print(printable("\n".join([*lines, *trials.undecided])), flush=True)
        status |= not passed
    return status


def _searches(matrix: Matrix, suite: Suite, only: str | None) -> Iterator[tuple[Matrix, str]]:
    """Each of the suite's environments, in each variant of the suite."""
    known, chosen = [variant for variant in matrix.variants(suite) if variant], chosen_variant()
    if chosen and known and chosen not in known:
        raise QaError(f"ATTN_QA_VARIANT is {chosen}; for {suite.name}, {choices(chosen, known)}")
    for variant in [chosen] if chosen else matrix.variants(suite):
        for name in [only] if only else suite.environment:
            yield matrix.for_variant(variant), name


def _investigate(
    matrix: Matrix, suite: Suite, name: str, upgrades: Upgrades, trials: Trials
) -> tuple[bool, list[str]]:
    label = matrix.environments[name].label
    folders.start_afresh(trials.folder, "a folder of results", recognising.canary_runs)
    newest, locked = upgrades.newest(), versions_in(upgrades.locked)
    moves = changes(upgrades.locked, newest)
    on_newest = trials.result(newest, f"the newest packages ({len(moves)} differ from the lock)")
    if on_newest.status == "passed":
        if not moves:
            return True, [f"{suite.name} passes, and the lock of {label} already holds the newest packages."]
        pins = [f"{package}=={new}  # was {locked.get(package, 'absent')}" for package, new in moves.items()]
        return True, [f"{suite.name} passes on the newest packages. The new pins for {label}:", *pins]
    on_lock = trials.result(upgrades.locked, "the lock")
    if on_lock.status != "passed":
        return False, [
            f"{suite.name} fails on the lock of {label} too, so no upgrade is to blame.",
            *_why(on_lock),
        ]
    search = CulpritSearch(upgrades, trials, newest, matrix.environments[name].groups)
    culprits = search.culprits()
    lines = [f"{suite.name} fails on the newest packages, and passes on the lock of {label}."]
    lines += ["The smallest set of upgrades that breaks it:"] if culprits else _why(on_newest)
    for unit in culprits:
        lines.append(
            "  " + " with ".join(f"{package} {locked[package]} -> {moves[package]}" for package in unit)
        )
    for unit in culprits:
        lines += _describe(search.first_bad(unit, culprits))
    return False, [*lines, f"The results and logs of all {len(trials)} runs are in {trials.folder}."]


def _describe(found: FirstBad) -> list[str]:
    lines = [f"First bad version: {found.package} {found.version} (last good: {found.last_good})"]
    if found.with_it:
        lines.append("  moved with it: " + ", ".join(map(" ".join, found.with_it.items())))
    if found.passed_over:
        lines.append(f"  not tried, as other packages rule them out: {', '.join(found.passed_over)}")
    return [*lines, *_why(found.result)]


def _why(result: Result) -> list[str]:
    causes = [
        f"{failure.test}: {failure.message.strip()}" for failure in result.failures[:3]
    ] or result.reasons
    return [textwrap.indent(cause, "  ") for cause in causes]
