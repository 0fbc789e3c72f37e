"""The guard's rules, the measured table and its page agree. Nothing is installed here."""

import pytest

from compatibility import check, page, table

CELLS = table.load()
TESTED = table.Stack(*check.fa4_rules.TESTED.values())


def test_the_rules_say_what_was_measured():
    assert list(check.disagreements(CELLS)) == []


def test_the_page_is_up_to_date():
    text = page.PATH.read_text(encoding="utf-8")
    assert page.updated(text, CELLS) == text, "run `nox -s compatibility -- --missing`"


@pytest.mark.parametrize(
    ("stack", "failed_at", "words"),
    [
        (TESTED, "backward", "the guard accepts it, and its backward fails"),
        (table.Stack("4.0.0b11", "4.9.0", "0.6.5"), None, "it compiles, and the guard refuses it"),
    ],
)
def test_a_disagreement_is_found_in_either_direction(stack, failed_at, words):
    changed = CELLS[stack].model_copy(update={"failed_at": failed_at})
    (problem,) = check.disagreements(CELLS | {stack: changed})
    assert problem.startswith(f"{stack}: {words}")


def test_a_stack_with_no_cell_is_found():
    rest = {stack: cell for stack, cell in CELLS.items() if stack != TESTED}
    assert list(check.disagreements(rest)) == [f"{TESTED}: not measured"]


def test_a_table_of_another_version_is_refused(tmp_path):
    (tmp_path / "table.json").write_text('{"version": 2, "cells": []}')
    with pytest.raises(ValueError, match="format version 2"):
        table.load(tmp_path / "table.json")
