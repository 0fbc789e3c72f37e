"""One chart for any number of runs."""

from __future__ import annotations

import io
import statistics
from collections import defaultdict
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from attn.bench.records import AUTOMATIC, BUNDLED_FLASH, TORCH_DEFAULT, Results

_COLOURS = {"fa2": "#009e73", "fa3": "#0072b2", "fa4": "#d55e00"}
_SHARED = {
    "cudnn": ("cuDNN", "#555555"),
    TORCH_DEFAULT: ("PyTorch's default", "#999999"),
    BUNDLED_FLASH: ("PyTorch's flash", "#cccccc"),
}


def draw(runs: Sequence[Results]) -> bytes:
    """Bars are speeds over the shape's fastest. What several runs share is drawn once, at its median."""
    styles = _styles(runs)
    figure = Figure(figsize=(11, 7), layout="constrained")
    for axes, training in zip(figure.subplots(2), (False, True), strict=True):
        shapes = _speeds(runs, training)
        width = 0.85 / len(styles)
        for column, speeds in enumerate(shapes.values()):
            fastest = max(speeds.values())
            for index, (name, (colour, alpha)) in enumerate(styles.items()):
                if name in speeds:
                    place = column + (index - (len(styles) - 1) / 2) * width
                    bar = axes.bar(place, speeds[name] / fastest, width, color=colour, alpha=alpha)
                    axes.bar_label(bar, [f"{speeds[name]:.3g}"], rotation=90, fontsize=7, padding=2)
        axes.set_xticks(range(len(shapes)), list(shapes), fontsize=9, parse_math=False)
        axes.set(ylim=(0, 1.15), ylabel="Speed over the fastest")
        axes.set_title("Forward and backward" if training else "Forward", loc="left")
        axes.spines[["top", "right"]].set_visible(False)
    legend = [Patch(color=colour, alpha=alpha, label=name) for name, (colour, alpha) in styles.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=5, frameon=False)
    gpus = ", ".join(dict.fromkeys(run.machine.gpu for run in runs))
    figure.suptitle(f"Attention in bfloat16 on {gpus}; labels are TFLOP/s", parse_math=False)
    drawn = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "attn"}):
        figure.savefig(drawn, format="svg", metadata={"Date": None})
    return drawn.getvalue()


def _series(run: Results, contender: str) -> str | None:
    if contender == AUTOMATIC:
        return f"attn with {run.label}"
    if contender in _SHARED:
        return _SHARED[contender][0]
    return f"{contender} directly" if contender in _COLOURS else None


def _styles(runs: Sequence[Results]) -> dict[str, tuple[str, float]]:
    styles = {}
    for run in runs:
        styles[f"attn with {run.label}"] = (_COLOURS.get(run.label, "#cc79a7"), 1.0)
        styles |= {
            f"{name} directly": (_COLOURS[name], 0.45) for name in _COLOURS if name in run.machine.versions
        }
    return styles | {name: (colour, 1.0) for name, colour in _SHARED.values()}


def _speeds(runs: Sequence[Results], training: bool) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for case in (case for case in run.cases if case.training == training and case.is_large):
            for contender, microseconds in case.times.items():
                if name := _series(run, contender):
                    found[case.shape][name].append(case.flops / microseconds / 1e6)
    return {
        shape: {name: statistics.median(each) for name, each in by.items()} for shape, by in found.items()
    }
