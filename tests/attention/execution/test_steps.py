"""A step's layers share what the first one prepared, and notice whatever has changed since."""

import weakref
from unittest.mock import Mock

import pytest
import torch

import attn
from attn import torch_private
from attn.backends import BACKENDS
from attn.execution import arrangement, kernels, step, unread
from attn.spec.lengths import RawLengths
from support import stand_ins

Q, K, TOKENS = torch.randn(2, 1, 2, 8), torch.randn(2, 8, 2, 8), torch.randn(8, 2, 8)
PAGES = K.view(4, 4, 2, 8)


@pytest.fixture(autouse=True)
def _as_if_on_a_gpu(cpu_site, monkeypatch):
    """Tensors keep their values, so results can be judged. A device-side assertion is a RuntimeError."""
    cpu_site.fa3(disabled=())
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", Mock())
    monkeypatch.setattr(torch_private, "current_device", lambda: 0)
    monkeypatch.setattr(unread, "_kernels_for", lambda values: None)


def counted(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, counter := Mock(wraps=getattr(owner, name)))
    return counter


def cache(x, **more):
    return attn.attention(Q, K, K, seqlens_kv=x, **more)


def offsets(x, **more):
    return attn.attention(TOKENS, TOKENS, TOKENS, qkv_format="thd", cu_seqlens_q=x, max_seqlen_q=6, **more)


def pages(x, lengths=torch.tensor([8, 5], dtype=torch.int32), **more):  # noqa: B008
    return attn.attention(Q, PAGES, PAGES, block_table=x, seqlens_kv=lengths, **more)


def pages_of_a_packing(x, packing=attn.Packing(seqlens_kv=[8, 5]), **more):  # noqa: B008
    return pages(x, None, packing=packing, **more)


def appending(x, backend=None, **more):
    with torch.inference_mode():
        return attn.compat.flash_attn_with_kvcache(Q, K.clone(), K.clone(), Q, Q, cache_seqlens=x, **more)


TABLES = [[0, 1], [2, 3]], [[3, 0], [1, 2]], [[0, 1], [2, 4]]
# A call, two sets of values that suit it, and one that does not.
CALLS = {
    "cache": (cache, [3, 5], [8, 1], [9, 1]),
    "offsets": (offsets, [0, 3, 8], [0, 6, 8], [0, 7, 8]),
    "appending": (appending, [3, 5], [7, 0], [-1, 5]),
    "pages": (pages, *TABLES),
    "pages of a packing": (pages_of_a_packing, *TABLES),
}
each_call = pytest.mark.parametrize(("call", "first", "good", "bad"), CALLS.values(), ids=CALLS)


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


def after_some_layers(call, values):
    x = integers(values)
    for _ in range(3):
        call(x)
    return x


@each_call
def test_layers_of_two_kinds_cost_one_read_and_two_bindings(call, first, good, bad, monkeypatch):
    reads = [counted(monkeypatch, step, name) for name in ("begin_check", "check_page_numbers")]
    bindings, x = counted(monkeypatch, kernels, "bind"), integers(first)
    scales = (0.1, 0.2) * 4
    found = [call(x, softmax_scale=scale) for scale in scales]
    assert (sum(each.call_count for each in reads), bindings.call_count) == (1, 2)
    for out, scale in zip(found, scales, strict=True):
        torch.testing.assert_close(out, call(x.clone(), softmax_scale=scale, backend="math"))


@each_call
def test_a_counted_write_is_read_and_refused_in_every_call(call, first, good, bad):
    x = after_some_layers(call, first)
    x.copy_(integers(bad))
    for _ in range(3):
        with pytest.raises(ValueError, match=r"seqlen|block_table"):
            call(x)


@each_call
def test_an_uncounted_write_is_followed_or_caught(call, first, good, bad):
    x = after_some_layers(call, first)
    x.data.copy_(integers(good))
    torch.testing.assert_close(call(x), call(integers(good), backend="math"))
    x.data.copy_(integers(bad))
    with pytest.raises(RuntimeError, match=r"seqlen|block_table"):
        call(x)


@each_call
def test_a_tensor_that_is_given_other_memory_is_read_again(call, first, good, bad):
    x = after_some_layers(call, first)
    x.data = integers(bad)
    with pytest.raises(ValueError, match=r"seqlen|block_table"):
        call(x)


@pytest.mark.parametrize(
    ("call", "first", "good"),
    [
        (lambda x: pages_of_a_packing(x, backend="math"), *TABLES[:2]),
        (lambda x: attn.attention(K, K, K, seqlens_q=x, seqlens_kv=x), [3, 5], [8, 1]),
    ],
    ids=["gathered pages", "padding"],
)
def test_what_was_gathered_by_a_tensor_follows_an_uncounted_write(call, first, good):
    x = after_some_layers(call, first)
    x.data.copy_(integers(good))
    torch.testing.assert_close(call(x), call(integers(good)))


MASK = torch.ones(2, 1, 1, 8)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"return_lse": True}),
        ({"return_lse": True}, {"return_lse": True, "sinks": torch.zeros(2)}),
        ({}, {"alibi_slopes": torch.zeros(2)}),
        ({"attn_mask": MASK}, {"attn_mask": MASK.bool()}),
        ({"attn_mask": MASK}, {"attn_mask": MASK[:1]}),
        ({"attn_mask": MASK}, {"attn_mask": MASK[:1].expand_as(MASK)}),
        ({}, {"k": K.mT.contiguous().mT}),
    ],
)
def test_a_call_that_differs_gets_a_launch_of_its_own(first, second, monkeypatch):
    bindings = counted(monkeypatch, kernels, "bind")
    for arguments in (first, second) * 2:
        attn.attention(**{"q": Q, "k": K, "v": K} | arguments)
    assert bindings.call_count == 2


def test_every_layer_warns_of_one_padded_side():
    packing = attn.Packing(seqlens_q=[3, 5])
    for _ in range(2):
        with pytest.warns(UserWarning, match="seqlens_q is given without seqlens_kv"):
            attn.attention(K, K, K, packing=packing)


def test_wide_lengths_are_narrowed_in_every_call():
    x = torch.tensor([3, 5])
    for _ in range(3):
        cache(x)
    x.data[0] = 8
    torch.testing.assert_close(cache(x), cache([8, 5]))
    x.data[0] = 2**32 + 3
    with pytest.raises(RuntimeError, match="seqlens_kv"):
        cache(x)


def test_lengths_that_passed_are_checked_against_a_smaller_cache():
    x = after_some_layers(cache, [3, 8])
    with pytest.raises(ValueError, match="seqlens_kv holds 8, but k has a length of 6"):
        attn.attention(Q, K[:, :6], K[:, :6], seqlens_kv=x)


def test_a_bound_that_only_equals_an_int_is_refused():
    x = after_some_layers(lambda x: cache(x, max_seqlen_kv=1), [1, 0])
    for bound in (1.0, True):
        with pytest.raises(TypeError, match="max_seqlen_kv must be an int"):
            cache(x, max_seqlen_kv=bound)


def test_a_switch_takes_effect_at_the_next_layer(monkeypatch):
    x = after_some_layers(offsets, [0, 3, 8])
    assert len(stand_ins.CALLS) == 3
    monkeypatch.setenv("ATTN_BACKENDS", "math")
    offsets(x)
    assert len(stand_ins.CALLS) == 3


def test_a_backend_that_has_failed_is_passed_over_at_the_next_layer():
    x = after_some_layers(offsets, [0, 3, 8])
    BACKENDS["fa3"].status = attn.Status(False, "3.0.0", "it failed at a launch")
    offsets(x)
    assert len(stand_ins.CALLS) == 3


def test_gradients_follow_layers_that_needed_none():
    x, q = integers([0, 3, 8]), TOKENS.clone().requires_grad_()
    arguments = {"qkv_format": "thd", "cu_seqlens_q": x, "max_seqlen_q": 6}
    with torch.no_grad():
        attn.attention(q, q, q, **arguments)
    outs = [attn.attention(q, q, q, **arguments, backend=name) for name in (None, None, "math")]
    x[1] = 6  # the next batch
    *found, expected = (torch.autograd.grad(out, q, TOKENS) for out in outs)
    torch.testing.assert_close(found, [expected] * 2)


def test_a_step_keeps_no_tensor_of_a_layer():
    lengths = {"seqlens_kv": integers([3, 5])}
    padded = {"packing": attn.Packing(seqlens_q=[1, 0], seqlens_kv=[3, 5])}
    for arguments in ({}, lengths, padded):
        for optional in ({}, {"attn_mask": torch.ones(2, 1, 1, 8) > 0}, {"sinks": torch.zeros(2)}):
            tensors = {name: x.clone() for name, x in ({"q": Q, "k": K, "v": K} | optional).items()}
            for _ in range(3):
                attn.attention(**tensors, **arguments, backend="sdpa")
            alive = [weakref.ref(x.untyped_storage()) for x in tensors.values()]
            del tensors
            assert not any(each() for each in alive)


def test_a_step_does_not_grow_while_its_lengths_are_rewritten_unseen():
    table, lengths, sizes = integers(TABLES[0]), integers([1, 1]), set()
    for length in range(1, 9):
        lengths.data[0] = length
        pages(table, lengths, backend="math")
        sizes.add(len(step.shared(table, *RawLengths(seqlens_kv=lengths)).read))
    assert sizes == {1}


def test_a_step_does_not_grow_with_every_size_of_cache(monkeypatch):
    monkeypatch.setattr(step, "_MOST_KEPT", 3)
    lengths = integers([1, 1])
    for room in range(2, 9):
        attn.attention(Q, K[:, :room], K[:, :room], seqlens_kv=lengths)
    assert 0 < len(step.shared(None, *RawLengths(seqlens_kv=lengths)).read) <= 3


def test_a_launch_serves_later_steps(monkeypatch):
    after_some_layers(cache, [3, 5])
    monkeypatch.setattr(kernels, "bind", None)
    after_some_layers(cache, [4, 6])


def test_a_layout_without_a_launch_is_tried_once(monkeypatch):
    monkeypatch.setattr(kernels, "bind", bindings := Mock(return_value=None))
    for lengths in map(integers, ([3, 5], [4, 6])):
        torch.testing.assert_close(cache(lengths), cache(lengths, backend="math"))
    assert bindings.call_count == 2  # one for each backend


def test_padding_is_laid_out_once_for_each_stream(monkeypatch):
    placings, packing = counted(monkeypatch, arrangement, "place"), attn.Packing(seqlens_q=[1, 0])
    for stream in (0, 0, 1, 1, 0):
        monkeypatch.setattr(torch_private, "current_stream", lambda device, stream=stream: stream)
        attn.attention(Q, K, K, packing=packing)
    assert placings.call_count == 2


def test_a_capture_shares_no_tensor_with_other_calls(monkeypatch):
    packing, made_in_capture = attn.Packing(seqlens_q=[1, 0]), integers([3, 5])
    attn.attention(Q, K, K, packing=packing)
    monkeypatch.setattr(step, "may_read", lambda device: False)
    placings = counted(monkeypatch, arrangement, "place")
    attn.attention(Q, K, K, packing=packing)
    assert placings.call_count == 1
    cache(made_in_capture)
    alive = weakref.ref(made_in_capture)
    del made_in_capture
    stand_ins.CALLS.clear()
    assert alive() is None
