"""The manual's links, and the pages that the source names, lead somewhere."""

import functools
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[3]
PATTERNS = ("*.md", "docs/**/*.md", "examples/*/README.md", "qa/README.md")
PAGES = sorted(page for pattern in PATTERNS for page in ROOT.glob(pattern))


def parse(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


@functools.cache
def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = parse(page)
    titles = (tokens[n + 1].content for n, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    for token in parse(page):
        for child in token.children or []:
            link = child.attrs.get("href") or child.attrs.get("src")
            if not link or "://" in link:
                continue
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_has_its_file_and_heading(page):
    assert list(broken_links(page)) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `top`\n[a](#the-top) [b](#end) [c](gone.md) ![d](gone.svg)")
    assert list(broken_links(page)) == ["#end", "gone.md", "gone.svg"]


def test_the_pages_that_the_source_names_exist():
    patterns = ("attn/**/*.py", "qa/attn_qa/**/*.py", "tools/*.py", "benchmarks/*.py", "*.py", "*.yaml")
    sources = (path.read_text(encoding="utf-8") for pattern in patterns for path in ROOT.glob(pattern))
    named = {name for text in sources for name in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []
