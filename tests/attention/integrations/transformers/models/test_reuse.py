"""What the first layer reads is shared with the others only while the tensors hold the same values."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from transformers.masking_utils import causal_mask_function

from attn.integrations.transformers import layer, paged
from attn.integrations.transformers.mask import describe_mask
from attn.integrations.transformers.reuse import Reused
from support import reference

TOKENS = torch.randn(8, 2, 8, generator=torch.Generator().manual_seed(0))
HEADS_FIRST = TOKENS.transpose(0, 1)[None]
WRITES = {
    "counted": (contextlib.nullcontext, lambda x: x),
    "through data": (contextlib.nullcontext, lambda x: x.data),
    "in inference mode": (torch.inference_mode, lambda x: x),
}


def check(out, lengths):
    spans, inputs = reference.packed_spans(lengths), [TOKENS] * 4
    reference.assert_matches((out[0].clone(), None, None, None, None), *inputs, spans, spans, causal=True)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("next_layer", [0, 1])
def test_continuous_batching_follows_offsets_that_are_written_in_place(write, next_layer):
    mode, target = WRITES[write]
    layers = [SimpleNamespace(layer_idx=index) for index in range(2)]
    keywords = {"cache": SimpleNamespace(update=lambda *_, **__: (TOKENS, TOKENS)), "max_seqlen_k": 8}
    with mode():
        cu = torch.tensor([0, 3, 8], dtype=torch.int32)
        keywords |= {"cu_seq_lens_q": cu, "cu_seq_lens_k": cu, "read_index": [], "write_index": []}
        before, _ = paged.attend_paged(layers[0], *[HEADS_FIRST] * 3, **keywords)
        target(cu)[1] = 6
        after, _ = paged.attend_paged(layers[next_layer], *[HEADS_FIRST] * 3, **keywords)
    check(before, (3, 5))
    check(after, (6, 2))


@pytest.mark.parametrize("write", WRITES)
def test_a_mask_that_is_used_again_follows_position_ids_that_are_written_in_place(write):
    mode, target = WRITES[write]
    with mode():
        mask = describe_mask(batch_size=1, q_length=8, kv_length=8, mask_function=causal_mask_function)
        positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])
        before, _ = layer.attend(torch.nn.Module(), *[HEADS_FIRST] * 3, mask, position_ids=positions)
        target(positions).copy_(torch.tensor([0, 1, 2, 3, 4, 5, 0, 1]))
        after, _ = layer.attend(torch.nn.Module(), *[HEADS_FIRST] * 3, mask, position_ids=positions)
    check(before, (3, 5))
    check(after, (6, 2))


def test_what_was_read_from_a_device_serves_each_layer_once_and_no_write():
    x, layers = torch.empty(3, device="meta"), [object() for _ in range(3)]
    kept = Reused(layers[0], (x,), None)
    assert [kept.serves(layers[index], (x,)) for index in (1, 0, 1)] == [True, False, False]
    x.add_(1)
    assert not kept.serves(layers[2], (x,))
