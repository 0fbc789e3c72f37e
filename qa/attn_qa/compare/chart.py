"""A comparison as an SVG file: a panel of bars for each measure."""

from collections.abc import Callable
from xml.etree import ElementTree

from attn_qa.compare.records import Comparison
from attn_qa.compare.report import describe_sample
from attn_qa.compare.summary import duration, mebibytes, percent, summaries
from attn_qa.report.text import printable

_PANEL, _BAR, _ROW, _TOP, _LETTER = 170, 100, 26, 64, 7.5  # Pixels.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")


def svg(comparison: Comparison) -> str:
    rows = summaries(comparison)
    panels: dict[str, tuple[list[float | None], Callable[[float], str]]] = {
        "Calls served": ([row.share for row in rows], percent),
        f"Time over {comparison.baseline.environment}": (
            [row.ratio.value if row.ratio else None for row in rows],
            "{:.2f}".format,
        ),
        "Error against float64": ([row.error for row in rows], "{:.1e}".format),
        "Memory": ([row.peak_bytes for row in rows], mebibytes),
        "First calls": ([row.first_seconds for row in rows], duration),
    }
    longest = max((len(row.environment) for row in rows), default=0)
    left, panel = 24 + _LETTER * longest, max(_PANEL, _LETTER * (1 + max(map(len, panels))))
    size = {"width": f"{left + panel * len(panels):g}", "height": f"{_TOP + _ROW * len(rows) + 8}"}
    font = {"font-family": "sans-serif", "font-size": "12"}
    root = ElementTree.Element("svg", {"xmlns": "http://www.w3.org/2000/svg", **size, **font})
    ElementTree.SubElement(root, "rect", size, fill="white")

    def text(x: float, y: float, content: str, weight: str = "normal") -> None:
        place = {"x": f"{x:g}", "y": f"{y:g}", "font-weight": weight}
        ElementTree.SubElement(root, "text", place).text = printable(content)

    text(10, 20, f"On {comparison.machine}: {describe_sample(comparison.workload)}", "bold")
    for number, row in enumerate(rows):
        text(10, _TOP + _ROW * number + 13, row.environment)
    for column, (title, (values, show)) in enumerate(panels.items()):
        x, largest = left + panel * column, max(filter(None, values), default=1)
        text(x, _TOP - 12, title, "bold")
        for number, value in enumerate(values):
            y, width = _TOP + _ROW * number, _BAR * (value or 0) / largest
            bar = {"x": f"{x:g}", "y": f"{y}", "width": f"{width:.1f}", "height": "18"}
            ElementTree.SubElement(root, "rect", bar, fill=_COLOURS[number % len(_COLOURS)])
            text(x + width + 4, y + 13, "-" if value is None else show(value))
    return ElementTree.tostring(root, encoding="unicode") + "\n"
