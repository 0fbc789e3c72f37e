"""attn-qa floors: write each suite's floors from the counts of passing results."""

import argparse
from pathlib import Path

from attn_qa import files
from attn_qa.adopt.floors import NoCounts, count, with_floors
from attn_qa.errors import QaError
from attn_qa.matrix import choices, editing, load
from attn_qa.results import read_folder, results_folder


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, nargs="?", metavar="DIR", help="results; default: the last runs'"
    )
    parser.add_argument("--suite", action="append", default=[], help="only this suite; repeatable")
    parser.add_argument("--lower", action="store_true", help="also lower a floor that is above its count")


def run(args: argparse.Namespace) -> int:
    matrix = load(args.matrix)
    for name in args.suite:
        if name not in matrix.suites:
            raise QaError(f"no suite is named {name}; {choices(name, matrix.suites)}")
    place = args.folder or results_folder(matrix)
    folder = read_folder(place)
    if folder.unreadable:
        raise QaError("\n".join(folder.unreadable))
    changes, uncounted = {}, []
    names = list(dict.fromkeys(args.suite or matrix.suites))
    for name in names:
        try:
            counted = count(matrix, matrix.suites[name], folder)
        except NoCounts as error:
            print(f"{name}: kept, as {error}")
            uncounted.append(name)
            continue
        said = []
        for field, number in counted.floors.items():
            before = getattr(matrix.suites[name], field)
            if number > before or (args.lower and 0 < number < before):
                changes[name, field] = number
                said.append(f"{field} {before} -> {number}")
            else:
                said.append(
                    f"{field} stays {before}" + f" (counted {number}; see --lower)" * (number < before)
                )
        print(f"{name}: {', '.join(said)}" + "".join(f"; {remark}" for remark in counted.remarks))
    if changes:
        text = editing.read_text(args.matrix)
        files.write(args.matrix, with_floors(text, matrix, changes), files.MATRIX)
        print(f"wrote {args.matrix}. Commit it: the gate needs results of the new matrix.")
    if uncounted and (args.suite or uncounted == names):
        raise QaError(f"{place} has no passing result of all of {', '.join(uncounted)}")
    return 0
