"""The report for a terminal."""

from __future__ import annotations

from collections import Counter

from rich.console import Console
from rich.table import Table
from rich.text import Text

from attn.doctor.report import Component, Report

_STYLES = {"usable": "green", "broken": "red", "absent": "dim", "error": "red", "warning": "yellow"}


def show(report: Report) -> None:
    gpus = Counter(f"{gpu.name} (SM{gpu.capability[0]}{gpu.capability[1]})" for gpu in report.gpus)
    rows = {
        "python": Text(f"{report.python_version} at {report.python}"),
        "driver": Text(report.driver or "none"),
        "gpu": Text(", ".join(f"{count} x {name}" for name, count in gpus.items()) or "none"),
        "torch": _describe(report.torch, f"built for CUDA {report.cuda}" if report.cuda else "without CUDA"),
    }
    for name, part in report.generations.items():
        rows[name] = _describe(part, "ran on the GPU" if part.launched else "imports; no kernel was run")
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for name, text in rows.items():
        table.add_row(name, text)
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table)

    # Unwrapped, so that a command can be copied and a message searched for.
    for finding in report.findings:
        label = (f"{finding.severity} [{finding.kind}]", _STYLES[finding.severity])
        console.print(Text.assemble("\n", label, f": {finding.message}"), soft_wrap=True)
        for command in finding.repair:
            console.print(f"  {command}", soft_wrap=True)
    if not report.findings:
        console.print("\nNo problem found.")


def _describe(part: Component, if_usable: str) -> Text:
    detail = if_usable if part.state == "usable" else part.cause
    rest = ", ".join(filter(None, (part.version, detail)))
    return Text.assemble((part.state, _STYLES[part.state]), f": {rest}" if rest else "")
