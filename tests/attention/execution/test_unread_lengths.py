"""A compiled or exported call refuses the lengths, offsets, pages and indexes that an eager call refuses."""

from unittest import mock

import pytest
import torch

import attn
import attn.compat

CACHE, TOKENS, PAGES = torch.randn(2, 32, 1, 8), torch.randn(8, 1, 8), torch.randn(4, 16, 1, 8)
STEP, TABLE, LENGTHS = CACHE[:, :1], torch.tensor([[0, 1], [2, 3]]), torch.tensor([20, 5])
MASK = torch.ones(32, dtype=torch.bool)
BAD_LENGTHS = [[40, 5], [33, 0], [-1, 5], [2**32 + 3, 5]]
BAD_OFFSETS = [[0, 3, 9], [0, 3, 7], [1, 3, 8], [0, 9, 8], [0, -1, 8]]
BAD_TABLES = [[[0, 4], [2, 3]], [[0, -1], [2, 3]], [[0, 1], [2**32, 3]]]
UNUSED_PAGE = [[0, 1], [2, -1]]


def packed(**lengths):
    return attn.attention(TOKENS, TOKENS, TOKENS, qkv_format="thd", **lengths)


def paged(q=STEP, **arguments):
    return attn.attention(q, PAGES, PAGES, **{"block_table": TABLE, "seqlens_kv": LENGTHS} | arguments)


def appended(cache, **arguments):
    arguments = {"cache_seqlens": LENGTHS} | arguments
    return attn.compat.flash_attn_with_kvcache(STEP, cache.clone(), cache.clone(), STEP, STEP, **arguments)


# A call, values that suit it, and values that do not.
CALLS = {
    "cache": (lambda x: attn.attention(STEP, CACHE, CACHE, seqlens_kv=x), [32, 0], BAD_LENGTHS),
    "cache's bound": (
        lambda x: attn.attention(STEP, CACHE, CACHE, seqlens_kv=x, max_seqlen_kv=9, window_size=(8, 0)),
        [9, 0],
        [[20, 0]],
    ),
    "padded": (
        lambda x: attn.attention(CACHE, CACHE, CACHE, seqlens_q=x, seqlens_kv=x),
        [32, 0],
        BAD_LENGTHS,
    ),
    "masked": (
        lambda x: attn.attention(STEP, CACHE, CACHE, seqlens_kv=x, attn_mask=MASK),
        [32, 1],
        BAD_LENGTHS,
    ),
    "offsets": (lambda x: packed(cu_seqlens_q=x), [0, 8, 8], BAD_OFFSETS),
    "keys' offsets": (
        lambda x: packed(seqlens_q=[4, 4], cu_seqlens_kv=x, max_seqlen_kv=5),
        [0, 3, 8],
        [*BAD_OFFSETS, [0, 2, 8]],
    ),
    "starts": (
        lambda x: packed(packing=attn.Packing(seqlens_q=[3, 2], starts_q=x)),
        [1, 6],
        [[0, 2], [-1, 4], [0, 7], [5, 0]],
    ),
    "pages": (lambda x: paged(block_table=x), UNUSED_PAGE, BAD_TABLES),
    "pages' lengths": (lambda x: paged(seqlens_kv=x), [32, 0], BAD_LENGTHS),
    "pages, padded queries": (lambda x: paged(block_table=x, seqlens_q=[1, 0]), UNUSED_PAGE, BAD_TABLES),
    "pages, masked": (lambda x: paged(block_table=x, attn_mask=MASK), UNUSED_PAGE, BAD_TABLES),
    "pages, packed queries": (
        lambda x: paged(TOKENS, qkv_format="thd", cu_seqlens_q=x),
        [0, 3, 8],
        BAD_OFFSETS,
    ),
    "compat's offsets": (
        lambda x: attn.compat.flash_attn_varlen_func(TOKENS, TOKENS, TOKENS, x, x, 5, 5),
        [0, 3, 7],
        [[0, 4, 9], [0, 1, 7], [0, 4, 3]],
    ),
    "appending": (lambda x: appended(CACHE, cache_seqlens=x), [31, 0], [[32, 0], [-1, 0]]),
    "appending to pages": (lambda x: appended(PAGES, block_table=x), UNUSED_PAGE, BAD_TABLES),
    "batch index": (
        lambda x: appended(PAGES, block_table=TABLE, cache_batch_idx=x),
        [1, 0],
        [[2, 0], [-1, 0]],
    ),
    "left padding": (lambda x: appended(CACHE, cache_leftpad=x), [3, 5], [[-1, 0], [0, 6], [0, 7]]),
}


def assert_as_eager(function, name):
    call, good, bad = CALLS[name]
    torch.testing.assert_close(function(torch.tensor(good)), call(torch.tensor(good)))
    for values in bad:
        for each in (call, function):
            with pytest.raises(ValueError, match=r"seqlen|starts|block_table|cache_"):
                each(torch.tensor(values))


@pytest.mark.parametrize("name", CALLS)
def test_the_path_of_compiled_code(name):
    """Untraced, since tracing each would be slow."""
    torch.compiler.disable(CALLS[name][0])  # Dynamo lists torch's functions once, and must not meet the mock.

    def as_compiled(values):
        with mock.patch.object(torch.compiler, "is_compiling", return_value=True):
            return CALLS[name][0](values)

    assert_as_eager(as_compiled, name)


@pytest.mark.parametrize("name", ["cache", "masked", "starts", "batch index"])
def test_a_graph_keeps_its_checks(name):
    torch.compiler.reset()
    assert_as_eager(torch.compile(CALLS[name][0], fullgraph=True, backend="aot_eager"), name)


@pytest.mark.parametrize("name", ["padded", "offsets"])
def test_an_exported_program_keeps_its_checks(name):
    class Model(torch.nn.Module):
        def forward(self, values):
            return CALLS[name][0](values)

    assert_as_eager(torch.export.export(Model(), (torch.tensor(CALLS[name][1]),)).module(), name)


def test_a_packing_for_other_tensors_is_refused_in_a_graph():
    torch.compiler.reset()
    compiled = torch.compile(packed, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="does not fit the number of tokens"):
        compiled(packing=attn.Packing(seqlens_q=[3, 4]))
