"""A search's report, as a page."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator

from attn_qa.fuzz import known
from attn_qa.fuzz.records import Finding, Report, Search
from attn_qa.report.page import Bad, Block, Good, Heading, Paragraph, Table, Verbatim

_SHOWN_REASONS = 3


def blocks(report: Report) -> Iterator[Block]:
    for search in report.searches:
        yield from _details(search)
    columns = ("Kernel", "Right", "Of them backward", "Wrong", "Refused", "Not judged", "Findings", "Stack")
    yield Table(columns, [_row(search) for search in report.searches])
    for search in report.searches:
        if not search.judged and not search.unusable:
            reasons = sum((Counter(each) for each in search.reasons.values()), Counter[str]())
            for reason, count in reasons.most_common(_SHOWN_REASONS):
                yield Paragraph(f"{search.kernel}, {count} times: {reason}")
        yield from (Paragraph(Bad(problem)) for problem in search.problems)
    verdict = Good("passed") if report.passed else Bad("interrupted" if report.interrupted else "failed")
    yield Paragraph(("attn-qa fuzz: ", verdict, f", with --seed {report.seed}"))


def _row(search: Search) -> list[str]:
    right, wrong, refused = (search.cases.get(status, 0) for status in ("right", "fault", "refused"))
    figures = (
        right,
        search.backward,
        wrong,
        refused,
        sum(search.cases.values()) - right - wrong - refused,
        len(search.findings),
    )
    stack = [search.device, *(f"{name} {version}" for name, version in search.versions.items())]
    return [search.kernel, *(f"{figure:,}" for figure in figures), ", ".join(stack)]


def _details(search: Search) -> Iterator[Block]:
    by_name: dict[str, list[Finding]] = defaultdict(list)
    for finding in search.findings:
        by_name[finding.known or finding.title].append(finding)
    for first, *others in by_name.values():
        count = first.count + sum(each.count for each in others)
        yield Heading(f"{search.kernel}: {first.title}" + (f" ({count:,} cases)" if count > 1 else ""))
        lines = [first.fault.detail, *(f"earlier: {json.dumps(each)}" for each in first.earlier)]
        lines.append(f"case: {json.dumps(first.case)}")
        lines += [f"script: {each.script}" for each in (first, *others) if each.script]
        yield Verbatim("\n".join(lines))
        if first.known:
            fault = known.faults()[first.known]
            allowed = ", and allowed" if first.allowed else ""
            yield Paragraph(f"Known as {fault.name}{allowed}. {fault.what} Way around: {fault.way_around}")
    if search.absent:
        yield Paragraph(f"{search.kernel} does not have: {', '.join(search.absent)}")
    for name, reason in search.untried.items():
        yield Paragraph(f"{search.kernel} could not be tried for {name}: {reason}")
    for error in search.errors:
        yield Heading(f"{search.kernel}: a fault of attn-qa's own, {error.count} times")
        yield Verbatim(f"{error.traceback}\ncase: {json.dumps(error.case)}")
