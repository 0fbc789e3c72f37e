"""A cache's lengths on a GPU are checked after the launch, by a shorter way. It must refuse the same."""

import itertools
from unittest.mock import Mock

import pytest
import torch

from attn.execution.checking import begin_check
from attn.execution.step import Step
from attn.spec.lengths import RawLengths
from attn.spec.operands import Operands

TABLES = {
    "dense": None,
    "pages": [[0, 1], [1, 0]],
    "missing-page": [[0, 1], [1, 2]],
    "unused": [[0, 1], [-1, -1]],
}


def error_of(check, *arguments):
    try:
        check(*arguments)
    except ValueError as error:
        return str(error)
    return None


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_it_says_what_the_full_check_says(table, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", Mock())
    q, k = torch.zeros(2, 1, 1, 8), torch.zeros(2, 4, 1, 8)
    operands, errors = Operands(q, k, k, block_table=table and torch.tensor(table)), set()
    for length, bound in itertools.product(range(-1, 10), (None, 0, 3, 6, 99)):
        raw = RawLengths(seqlens_kv=torch.tensor([2, length]), max_seqlen_kv=bound)
        errors.add(expected := error_of(Step().packing, raw, operands))
        assert error_of(begin_check(raw, operands)) == expected, raw
    assert None in errors
    assert len(errors) > 3
