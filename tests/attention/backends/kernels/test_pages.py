"""A paged cache, whose unused slots are NaN and whose unused table entries are -1."""

import dataclasses

import pytest
import torch

import attn
from support.cases import Case

STEP = Case("step", (1, 1, 1, 1), (700, 0, 129, 1), "padded", heads=(8, 2), dims=(128, 128), causal=True)
MIXED = dataclasses.replace(STEP, name="prefill-beside-decoding", layout="packed", lengths_q=(150, 2, 1, 0))
CASES = (
    STEP,
    MIXED,
    dataclasses.replace(STEP, name="several-queries", lengths_q=(3, 3, 3, 3), sinks=True),
    dataclasses.replace(STEP, name="padded-queries", lengths_q=(3, 1, 0, 2)),
    dataclasses.replace(STEP, name="window", window_size=(200, 0)),
    dataclasses.replace(STEP, name="alibi", alibi="bh"),
)


@pytest.fixture
def paged(build):
    """A case's problem, and the arguments that give it its keys in pages."""

    def paged(case, size):
        problem = build(case, training=False).for_inference()
        if case.layout == "padded" and len(set(case.lengths_q)) == 1:
            problem.as_cache()
        k, v, table = problem.pages(size)
        return problem, {"q": problem.q, "k": k, "v": v, "block_table": table, **problem.arguments}

    return paged


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_matches_reference(backend, paged, case):
    problem, arguments = paged(case, 16)
    problem.check((*attn.attention(**arguments, return_lse=True, backend=backend), None, None, None))


@pytest.mark.parametrize("size", [1, 128, 256])
@pytest.mark.parametrize("case", [STEP, MIXED], ids=lambda case: case.name)
def test_any_page_size(backend, paged, case, size):
    problem, arguments = paged(case, size)
    problem.check((attn.attention(**arguments, backend=backend), *[None] * 4))


def test_offsets_as_flash_attention_takes_them(backend, paged):
    problem, arguments = paged(MIXED, 16)
    cu_q = torch.nn.functional.pad(arguments.pop("seqlens_q").cumsum(0), (1, 0)).int()
    arguments.update(cu_seqlens_q=cu_q, max_seqlen_q=150, max_seqlen_kv=700)
    problem.check((*attn.attention(**arguments, return_lse=True, backend=backend), None, None, None))


@pytest.mark.parametrize("case", [STEP, MIXED], ids=lambda case: case.name)
def test_one_graph_follows_the_lengths_and_the_table(backend, paged, case):
    torch.compiler.reset()
    compiled = torch.compile(attn.attention, fullgraph=True, backend="aot_eager")
    for lengths, stance in ((case.lengths_kv, "default"), ((129, 700, 1, 0), "fail_on_recompile")):
        problem, arguments = paged(dataclasses.replace(case, lengths_kv=lengths), 16)
        with torch.compiler.set_stance(stance):
            problem.check((*compiled(**arguments, return_lse=True, backend=backend), None, None, None))


def test_a_page_that_does_not_exist_is_refused_whenever_it_appears(backend, paged):
    _, arguments = paged(STEP, 16)
    attn.attention(**arguments, backend=backend)
    arguments["block_table"][2, 8] = 10**6
    with pytest.raises(ValueError, match=r"block_table\[2, 8\] is 1000000, but k has 56 pages"):
        attn.attention(**arguments, backend=backend)
