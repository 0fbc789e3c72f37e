"""Results as tables, for a terminal or in Markdown."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import rich.console
import rich.table

from attn.bench import ratios
from attn.bench.records import AUTOMATIC, Case, Results


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # the first is the header


class Listing(NamedTuple):
    title: str
    lines: list[str]


def show(runs: Sequence[Results]) -> None:
    console = rich.console.Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    for run in runs:
        console.print(_heading(run), *run.notes, sep="\n")
        for part in _parts(run):
            console.print(f"\n{part.title}")
            if isinstance(part, Listing):
                console.print("\n".join(part.lines))
                continue
            table = rich.table.Table(*(rich.table.Column(name, overflow="fold") for name in part.rows[0]))
            for row in part.rows[1:]:
                table.add_row(*row)
            console.print(table)


def markdown(runs: Sequence[Results]) -> str:
    blocks = [_markdown_table(_side_by_side(runs))] if len(runs) > 1 else []
    for run in runs:
        blocks += [f"### With {run.label}", " ".join(map(_plain, [_heading(run), *run.notes]))]
        for part in _parts(run):
            blocks.append(f"{_plain(part.title)}:")
            if isinstance(part, Listing):
                blocks.append("\n".join(f"    {line}" for line in "\n".join(part.lines).splitlines()))
                continue
            blocks.append(_markdown_table(part.rows))
    return "\n\n".join(blocks) + "\n"


def _side_by_side(runs: Sequence[Results]) -> list[list[str]]:
    columns = [dict(ratios.figures(run)) for run in runs]
    measures = dict.fromkeys(measure for column in columns for measure in column)
    rows = [[measure, *(column.get(measure, "-") for column in columns)] for measure in measures]
    return [["Measure", *(f"With {run.label}" for run in runs)], *rows]


def _markdown_table(table: list[list[str]]) -> str:
    header, *rows = ([_plain(cell) for cell in row] for row in table)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _plain(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split()))


def _heading(run: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run.machine.versions.items())
    return f"{run.machine.gpu}; {versions}. Command: {run.command}."


def _parts(run: Results) -> Iterator[Table | Listing]:
    if figures := [list(figure) for figure in ratios.figures(run)]:
        yield Table("Summary", [["Measure", "Result"], *figures])
    if run.sample:
        yield Listing("The workload", run.sample.lines)
        header = ["Contender", "Serves", "Time of those calls, ms", "Over attn"]
        yield Table(
            "All recorded calls", [header, *map(list, ratios.totals(run.cases, _contenders(run.cases)))]
        )
    if loops := [case for case in run.cases if case.loop]:
        rows = [[case.shape, name, _cell(case, name)] for case in loops for name in _contenders([case])]
        yield Table("Loops, µs a step", [["Loop", "Contender", "Time"], *rows])
    if shapes := [case for case in run.cases if case.is_large]:
        names = _contenders(shapes)
        header = ["Shape", *names, "attn chose", "Speed", "Memory"]
        rows = [[case.name, *(_cell(case, name) for name in names), *_judgement(case)] for case in shapes]
        spreads = [each.spread or 0 for case in shapes for each in case.outcomes.values()]
        yield Table(f"TFLOP/s (widest interquartile range: {max(spreads, default=0):.1%})", [header, *rows])
    for title, cases in (
        ("Small calls, end to end, µs", [case for case in run.cases if case.small and not case.weight]),
        ("Each recorded call, end to end, µs", [case for case in run.cases if case.weight]),
        ("Host time of a repeated call, µs", [case for case in run.cases if case.on_host]),
    ):
        if names := _contenders(cases):
            rows = [[case.name, *(_cell(case, name) for name in names), case.chosen or "-"] for case in cases]
            yield Table(title, [["Shape", *names, "attn chose"], *rows])
    if declined := _declined(run.cases):
        yield Table("Not served", [["Contender", "Reason", "Shapes"], *declined])
    if run.failures:
        yield Listing("Failures", run.failures)


def _contenders(cases: list[Case]) -> list[str]:
    names = dict.fromkeys(name for case in cases for name in case.outcomes)
    return sorted(names, key=lambda name: (name != AUTOMATIC, name.startswith(AUTOMATIC)))


def _declined(cases: list[Case]) -> list[list[str]]:
    shapes = defaultdict(list)
    for case in cases:
        for name, outcome in case.outcomes.items():
            if outcome.declined:
                shapes[name, outcome.declined].append(
                    case.shape.partition(":")[0] if case.weight else case.shape
                )
    return [[*key, ", ".join(dict.fromkeys(names))] for key, names in sorted(shapes.items())]


def _cell(case: Case, name: str) -> str:
    if name not in case.times:
        return "failed" if name in case.outcomes and case.outcomes[name].failed else "-"
    if not case.is_large:
        return f"{case.times[name]:.1f}"
    teraflops = case.flops / case.times[name] / 1e6
    return f"{teraflops:.0f}" if teraflops >= 100 else f"{teraflops:.3g}"


def _judgement(case: Case) -> list[str]:
    values = (ratios.speed(case, ratios.fastest_direct(case)), ratios.memory(case))
    return [case.chosen or "-", *("-" if value is None else f"{value:.3f}" for value in values)]
