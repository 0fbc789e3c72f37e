"""A comparison as a page."""

from collections import Counter
from collections.abc import Iterator
from statistics import median

from attn_qa.compare.records import Comparison, Replay, Sampled, Verdict, Workload
from attn_qa.compare.summary import Summary, duration, mebibytes, percent, summaries
from attn_qa.report.page import Bad, Block, Cell, Code, Good, Heading, Paragraph, Table, Verbatim

_FLAGS = ("top_left", "deterministic", "alibi", "sinks", "bias")


def blocks(comparison: Comparison) -> Iterator[Block]:
    yield Paragraph(f"On {comparison.machine}: {describe_sample(comparison.workload)}.")
    if rows := [_row(each) for each in summaries(comparison)]:
        over = f"Over {comparison.baseline.environment}"
        yield Table(["Environment", "Kernel", "Serves", "Error", "Time", over, "Memory", "First calls"], rows)
    for replay in comparison.replays:
        yield from _notes(comparison.workload, replay)
    for reason, count in comparison.workload.left_out.items():
        yield Paragraph((f"not replayed: {count:,} calls, ", Code(reason)))
    for reason in dict.fromkeys(comparison.not_run.values()):
        names = ", ".join(name for name, own in comparison.not_run.items() if own == reason)
        yield Paragraph(f"not run: {names} ({reason})")
    for verdict in comparison.verdicts:
        yield Paragraph(verdict_line(verdict, comparison.baseline.environment))


def each_call(comparison: Comparison) -> Iterator[Block]:
    replays = [replay for replay in comparison.replays if replay.served]
    rows: list[list[Cell]] = [
        [
            f"{place + 1}",
            describe_call(sampled),
            f"{sampled.calls:,}",
            *(duration(median(seconds)) if (seconds := x.outcomes[place].seconds) else "-" for x in replays),
        ]
        for place, sampled in enumerate(comparison.workload.sample)
    ]
    yield Heading("Each call")
    yield Table(["Call", "Shape", "Stands for", *(replay.environment for replay in replays)], rows)


def describe_sample(workload: Workload) -> str:
    size = len(workload.sample)
    how = "all replayed" if size == workload.distinct else f"replayed by a sample of {size}"
    return f"{workload.calls:,} calls, {workload.distinct:,} distinct, {how}"


def describe_call(sampled: Sampled) -> str:
    call = sampled.call
    queries, keys = (f"{min(x)} to {max(x)}" if len(x) > 1 else f"{x[0]}" for x in (call.queries, call.keys))
    sides = ("open" if side is None else side for side in (call.left, call.right))
    parts = [
        f"{call.layout} {call.batch} x {queries}" + (f" over {keys}" if call.keys != call.queries else ""),
        f"{call.heads}/{call.kv_heads} heads of {call.dim}",
        call.dtype,
        "window ({}, {})".format(*sides) if call.left is not None or call.right else "",
        "causal" if call.right == 0 else "",
        *(
            f"{name} {x:g}"
            for name in ("page_size", "chunk", "softcap", "dropout")
            if (x := vars(call)[name])
        ),
        *(name for name in _FLAGS if getattr(call, name)),
        "with backward" if sampled.training else "",
    ]
    return ", ".join(filter(None, parts))


def verdict_line(verdict: Verdict, baseline: str) -> tuple[str, ...]:
    style = {"passed": Good, "undecided": str, "regressed": Bad}[verdict.status]
    subject = f"{verdict.environment} against {baseline}: "
    return subject, style(verdict.status), ": ", Code("; ".join(verdict.reasons))


def _row(summary: Summary) -> list[Cell]:
    ratio = summary.ratio
    return [
        summary.environment,
        ", ".join(summary.kernels),
        percent(summary.share),
        "-" if summary.error is None else f"{summary.error:.1e}",
        duration(summary.seconds),
        "-"
        if ratio is None
        else "1"
        if ratio == (1, 1, 1)
        else f"{ratio.value:.2f} ± {(ratio.high - ratio.low) / 2:.2f}",
        mebibytes(summary.peak_bytes),
        f"{duration(summary.first_seconds)} (median {duration(summary.typical_first_seconds)})",
    ]


def _notes(workload: Workload, replay: Replay) -> Iterator[Block]:
    name = replay.environment
    if replay.broken:
        yield Paragraph((f"{name}: ", Bad("broken")))
        yield Verbatim(replay.broken)
        return
    versions = ", ".join(map(" ".join, replay.versions.items()))
    if facts := "; ".join(filter(None, (versions, *replay.concessions))):
        yield Paragraph(f"{name}: {facts}")
    counts: Counter[tuple[str, str]] = Counter()
    first: dict[tuple[str, str], Sampled] = {}
    for sampled, outcome in zip(workload.sample, replay.outcomes, strict=True):
        verb = "fails on" if outcome.fault else "cannot serve" if outcome.not_served else "is unchecked on"
        if reason := outcome.not_served or outcome.unchecked:
            counts[verb, reason] += sampled.calls
            first.setdefault((verb, reason), sampled)
    for (verb, reason), count in counts.most_common():
        example = describe_call(first[verb, reason])
        yield Paragraph((f"{name} {verb} {count:,} calls: ", Code(reason), f" (such as {example})"))
