"""Right answers pass and small faults do not, in FlashAttention's conventions."""

import math

import pytest
import torch

from attn_qa.witness.families import fa4
from qa.witness.verify import flash_like
from qa.witness.verify.flash_like import fa4_backward, fa4_forward
from qa.witness.verify.watching import Watched, int32, random
from support.reference import attend

FORWARD, BACKWARD = (f"flash_attn.cute.interface:_flash_attn_{name}" for name in ("fwd", "bwd"))
PACKED = {"cu_seqlens_q": int32(0, 70, 70, 71, 110, 120), "cu_seqlens_k": int32(0, 90, 95, 130, 140, 140)}


def dense(queries=120, keys=150, dtype=torch.bfloat16, batch=2):
    rows, columns = (batch, queries, 4, 32), (batch, keys, 2, 32)
    return random(rows, columns, columns, rows, dtype=dtype)


def packed():
    return [x[0] for x in dense(batch=1)]


def both_ways(q, k, v, dout, forward=fa4_forward, backward=fa4_backward, dlse=None, **options):
    """The verdicts on forward and backward."""
    first, second = Watched("fa4", FORWARD, fa4_forward), Watched("fa4", BACKWARD, fa4_backward)
    first.function, second.function = forward, backward  # under the right kernels' signatures
    out, lse, *_ = first(q, k, v, **options)
    second(q, k, v, out, dout, lse, dlse=dlse, **options)
    return first.verdict, second.verdict


def assert_verified(verdicts):
    assert [tuple(verdict) for verdict in verdicts] == [("verified", "")] * len(verdicts)


def altered(function, **changes):
    return lambda *args, **kwargs: function(*args, **kwargs | changes)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "softmax_scale": 0.4},
        {"window_size_left": 20, "window_size_right": 5},
        {"window_size_left": 0, "window_size_right": 0},
        {"window_size_left": 7, "window_size_right": -1},
        {"softcap": 1.5},
        {"causal": True, "learnable_sink": torch.tensor([2.0, -1.0, 0.0, 4.0])},
        {"seqused_q": int32(100, 0), "seqused_k": int32(17, 150), "causal": True},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("lengths", [(120, 150), (200, 150)], ids=str)
def test_right_answers_pass(options, lengths):
    assert_verified(both_ways(*dense(*lengths), **options))


@pytest.mark.parametrize("used", [None, int32(50, 5, 0, 10, 0)])
def test_packed_sequences_pass_with_empty_ones_and_unwritten_rows(used):
    assert_verified(both_ways(*packed(), causal=True, seqused_k=used, **PACKED))


def test_a_gradient_of_the_lse_counts():
    (dlse,) = random((2, 4, 120), dtype=torch.float32)
    sinks = {"learnable_sink": torch.ones(4)}
    assert_verified(both_ways(*dense(), dlse=dlse, **sinks))
    _, verdict = both_ways(*dense(), dlse=dlse, backward=altered(fa4_backward, dlse=None), **sinks)
    assert {line.partition(":")[0] for line in verdict.detail.splitlines()} >= {"dq", "dk", "dsinks"}


HARD_VALUES = {
    "large scores": lambda q, k, v, dout: (6 * q, 6 * k, v, dout),
    "scores beyond float16": lambda q, k, v, dout: (150 * q, 150 * k, v, dout),
    "a common offset": lambda q, k, v, dout: (q / 10 + 3.5, k / 10 - 3.5, v, dout),
    "constants": lambda *tensors: [torch.full_like(x, 0.7) for x in tensors],
    "three distinct tokens": lambda *tensors: [x[:, torch.arange(x.shape[1]) % 3] for x in tensors],
    "equal weights": lambda q, k, v, dout: (0 * q, k + 4, v.sign() + 3, torch.ones_like(dout)),
    "gradients that underflow": lambda q, k, v, dout: (q, k, v, dout * 1e-6),
    "zeros": lambda *tensors: [0 * x for x in tensors],
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("values", HARD_VALUES)
def test_hard_values_raise_no_alarm(values, dtype):
    assert_verified(both_ways(*HARD_VALUES[values](*dense(dtype=dtype, batch=1)), causal=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("size", [1, 3])
def test_plain_attention_passes_and_so_does_a_more_exact_one(dtype, size):
    q, k, v, dout = dense(30, 30)
    q = q * size
    result = attend(q, k, v, dout, dtype, causal=True)
    out, *gradients = (x.to(q.dtype) for x in (result.out, *result[2:]))
    kernels = lambda *args, **kwargs: (out, result.lse.float()), lambda *args, **kwargs: gradients
    assert_verified(both_ways(q, k, v, dout, *kernels, causal=True))


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({}, {"softmax_scale": 1.03 * 32**-0.5}),
        ({"causal": True}, {"causal": False, "window_size_right": 1}),
        ({"window_size_left": 100}, {"window_size_left": 99}),
        ({}, {"seqused_k": int32(150, 149)}),
        ({"softcap": 5.0}, {"softcap": 0.0}),
    ],
    ids=["scale", "causal", "window", "last key", "softcap"],
)
def test_small_faults_are_caught_in_each_direction(options, fault):
    verdict, _ = both_ways(*dense(), forward=altered(fa4_forward, **fault), **options)
    assert verdict.status == "wrong"
    right, verdict = both_ways(*dense(), backward=altered(fa4_backward, **fault), **options)
    assert (right.status, verdict.status) == ("verified", "wrong")


@pytest.mark.parametrize("size", [1.0, 1e-7])
@pytest.mark.parametrize("index", range(3))
def test_three_percent_in_one_gradient_is_caught_at_any_magnitude(index, size):
    q, k, v, dout = dense(400, 400, batch=1)
    out, lse, *_ = fa4_forward(q, k, v)
    backward = Watched("fa4", BACKWARD, fa4_backward, spoil=lambda result: result[index].mul_(1.03))
    backward(q, k, v, out, dout * size, lse)
    assert backward.verdict.detail.startswith(("dq: ", "dk: ", "dv: ")[index])


def test_a_wrong_scale_is_caught_without_an_lse():
    forward = Watched("fa4", FORWARD, fa4_forward)
    forward.function = altered(fa4_forward, softmax_scale=1.03 * 32**-0.5)
    forward(*dense(30, 5000, batch=1)[:3], return_lse=False)
    assert forward.verdict.detail.startswith("out: error")


def test_a_wrong_head_of_the_group_is_caught():
    def interleaved(q, k, v):
        return fa4_forward(q, k.repeat(1, 1, 2, 1), v.repeat(1, 1, 2, 1))

    assert both_ways(*dense(), forward=interleaved)[0].status == "wrong"


@pytest.mark.parametrize("place", [(0, 0, 0), (0, -1, -1), (-1, 0, -1), (-1, -1, 0), (-1, -1, -1)], ids=str)
def test_the_ends_are_always_sampled_and_the_report_names_them(place):
    q, k, v = random((40, 50, 8, 16), (40, 30, 4, 16), (40, 30, 4, 16))
    forward = Watched("fa4", FORWARD, fa4_forward, spoil=lambda result: result[0][place].add_(0.1))
    forward(q, k, v, causal=True)
    named = tuple(index % size for index, size in zip(place, q.shape, strict=False))
    assert f"at (sequence, row, head) {named}\n" in forward.verdict.detail
    assert "q=bfloat16[40, 50, 8, 16]" in forward.verdict.detail
    assert "causal=True" in forward.verdict.detail


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_nan_from_finite_input_is_found_in_any_row(value):
    q, k, v = random((40, 50, 8, 16), (40, 30, 4, 16), (40, 30, 4, 16))
    forward = Watched("fa4", FORWARD, fa4_forward, spoil=lambda result: result[0][17, 23, 5, 3].fill_(value))
    forward(q, k, v)
    assert "out: NaN or infinity from finite input" in forward.verdict.detail
    assert "(17, 23, 5)" in forward.verdict.detail


def test_nan_in_the_input_is_no_fault_unless_it_is_padding():
    q, k, v, dout = dense()
    v[1, 140:] = math.nan
    assert [*map(tuple, both_ways(q, k, v, dout))] == [("unverified", "NaN or infinity in the input")] * 2
    used = {"seqused_k": int32(150, 140)}
    assert_verified(both_ways(q, k, v, dout, **used))
    assert both_ways(q, k, v, dout, forward=altered(fa4_forward, seqused_k=None), **used)[0].status == "wrong"


def test_an_overflowing_loss_scale_is_no_fault():
    q, k, v, dout = dense(dtype=torch.float16)
    _, verdict = both_ways(q, k, 50 * v, dout.sign() * 60000, causal=True)
    assert verdict == ("unverified", "gradients too large for their dtype")


def test_a_row_that_sees_no_key_needs_an_infinite_lse_and_zeros():
    q, k, v, _ = dense(200, 150)
    for spoil in (lambda result: result[1].nan_to_num_(neginf=0), lambda result: result[0][:, 0].fill_(1e-3)):
        forward = Watched("fa4", FORWARD, fa4_forward, spoil=spoil)
        forward(q, k, v, causal=True)
        assert forward.verdict.status == "wrong"


def test_a_ring_step_is_judged_by_the_output_and_lse_that_it_is_given():
    q, k, v, dout = dense()
    out, lse, *_ = fa4_forward(q, k, v)
    k, v = k[:, :60], v[:, :60]
    backward = Watched("fa4", BACKWARD, fa4_backward)
    backward(q, k, v, out, dout, lse)
    backward.function = lambda *_: fa4_backward(q, k, v, out, dout, fa4_forward(q, k, v)[1])
    backward(q, k, v, out, dout, lse)
    assert backward.statuses == ["verified", "wrong"]


def test_pages_are_followed_and_unused_ones_may_be_anything():
    q, k, v = random((2, 3, 4, 32), (7, 16, 2, 32), (7, 16, 2, 32))
    k[1] = math.nan
    options = {"page_table": int32([5, 0, 3], [6, 2, -1]), "seqused_k": int32(41, 32), "causal": True}
    forward = Watched("fa4", FORWARD, fa4_forward)
    forward(q, k, v, **options)
    forward.function = altered(fa4_forward, page_table=int32([5, 0, 4], [6, 2, -1]))
    forward(q, k, v, **options)
    assert forward.statuses == ["verified", "wrong"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cu_seqlens_q": int32(0, 70, 70, 71, 110, 121)}, "from row 110 to 121, but q has rows 0 to 120"),
        ({"cu_seqlens_k": int32(0, 90, 80, 130, 140, 140)}, "sequence 1 runs from row 90 to 80"),
        ({"cu_seqlens_k": int32(-1, 90, 95, 130, 140, 140)}, "sequence 0 runs from row -1"),
        ({"seqused_k": int32(1, 1, 1, 21, 0)}, "from row 130 to 151"),
        ({"max_seqlen_q": 64}, "sequence 0 has 70 rows, but max_seqlen_q is 64"),
    ],
)
def test_offsets_that_do_not_fit_are_reported_before_the_kernel_runs(options, message):
    forward = Watched("fa4", FORWARD, fa4_forward)
    assert forward(*packed()[:3], **PACKED | options) is None
    assert message in forward.verdict.detail


def test_unequal_numbers_of_sequences_are_a_fault_only_if_the_kernel_takes_them():
    forward = Watched("fa4", FORWARD, fa4_forward)
    arguments = PACKED | {"cu_seqlens_k": int32(0, 150)}
    with pytest.raises(ValueError, match="shorter"):
        forward(*packed()[:3], **arguments)
    forward.function = lambda *args, **kwargs: ()
    forward(*packed()[:3], **arguments)
    assert forward.statuses == ["wrong"]
    assert "q has 5 sequences, but k has 1" in forward.verdict.detail


@pytest.mark.parametrize(
    ("used", "message"), [(17, "names page 7, but k has 7 pages"), (33, "but k has rows 0 to 32")]
)
def test_pages_that_do_not_exist_are_reported(used, message):
    forward = Watched("fa4", FORWARD, fa4_forward)
    tensors = random((1, 3, 4, 32), (7, 16, 2, 32), (7, 16, 2, 32))
    forward(*tensors, page_table=int32([0, 7]), seqused_k=int32(used))
    assert message in forward.verdict.detail


@pytest.mark.parametrize("causal", [False, True])
def test_fa2_with_alibi_in_its_own_lse_convention(causal):
    q, k, v, dout = dense(170, 150)
    slopes = torch.tensor([0.5, 0.25, 0.06, 0.01])
    forward = Watched("fa2", "flash_attn_2_cuda:fwd", flash_like.fa2_forward)
    backward = Watched("fa2", "flash_attn_2_cuda:bwd", flash_like.fa2_backward)
    options = 0.0, 0.2, causal, -1, -1, 0.0, False, None
    out, lse, *_ = forward(q, k, v, None, slopes, *options)
    backward(dout, q, k, v, out, lse, *map(torch.empty_like, (q, k, v)), slopes, *options, None)
    assert_verified([forward.verdict, backward.verdict])
    forward.function = lambda *_: flash_like.fa2_forward(q, k, v, None, slopes.flip(0), *options)
    forward(q, k, v, None, slopes, *options)
    assert forward.verdict.status == "wrong"


def cached_call(paged=False, rotary=None, causal=True):
    cache = (8, 16, 2, 32) if paged else (4, 64, 2, 32)
    q, k, v, k_new, v_new, angles = random((2, 3, 4, 32), cache, cache, *[(2, 3, 2, 32)] * 2, (64, 8))
    tables = (None, None) if rotary is None else (angles.cos(), angles.sin())
    place = (None, None, int32([5, 0, 3], [6, 2, 1])) if paged else (int32(3, 1), int32(4, 0), None)
    return (
        q,
        k,
        v,
        k_new,
        v_new,
        int32(30, 15),
        *tables,
        *place,
        None,
        None,
        0.2,
        causal,
        -1,
        -1,
        0.0,
        bool(rotary),
        0,
    )


@pytest.mark.parametrize(
    "options", [{}, {"paged": True}, {"rotary": True}, {"rotary": False, "causal": False}], ids=str
)
def test_appending_to_a_cache_passes(options):
    forward = Watched("fa2", "flash_attn_2_cuda:fwd_kvcache", flash_like.fa2_cached)
    forward(*cached_call(**options))
    assert_verified([forward.verdict])


def test_a_token_that_never_reaches_the_cache_is_caught():
    def forgetful(q, k, v, k_new, v_new, lengths, *rest):
        return flash_like.fa2_cached(q, k, v, None, None, lengths + 3, *rest)

    forward = Watched("fa2", "flash_attn_2_cuda:fwd_kvcache", lambda *args: forgetful(*args))
    forward(*cached_call())
    assert "the key cache: error" in forward.verdict.detail
    assert "the value cache: error" in forward.verdict.detail


def spoiling(change):
    """A right kernel, after `change` has had its arguments; or else what `change` returns."""
    return lambda *args, **kwargs: change(*args) or fa4_forward(*args, **kwargs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: (q[..., :16], None), "are (2, 150, 4, 16), and not (2, 150, 4, 32)"),
        (lambda q, k, v: (q.transpose(1, 2), None), "are (2, 4, 150, 32), and not"),
        (lambda q, k, v: [None], "not of the library's form"),
        (lambda q, k, v: (v, None), "out: error"),
        (lambda q, k, v: (v.copy_(fa4_forward(q, k, v)[0]), None), "wrote into its input: v"),
        (lambda q, k, v: k[1, 77, 0].fill_(math.nan) is None, "wrote into its input: k"),
        (lambda q, k, v: v.zero_() is None, "wrote into its input: v"),
        (lambda q, k, v: q.mul_(0.5) is None, "wrote into its input: q"),
        (lambda q, k, v: k.copy_(k.flip(1)) is None, "wrote into its input: k"),
        (lambda q, k, v: k.copy_(k.flip(2)) is None, "wrote into its input: k"),
    ],
    ids=[
        "narrow",
        "transposed",
        "nothing",
        "v",
        "into v",
        "NaN in k",
        "zeros in v",
        "scaled q",
        "reordered k",
        "swapped heads",
    ],
)
def test_a_kernel_cannot_escape_by_its_results_form_or_by_changing_its_input(change, message):
    forward = Watched("fa4", FORWARD, fa4_forward)
    forward.function = spoiling(change)
    forward(*random(*[(2, 150, 4, 32)] * 3))
    assert (forward.verdict.status, message in forward.verdict.detail) == ("wrong", True), forward.verdict


def test_a_backward_that_clears_its_incoming_gradient_is_wrong():
    def clearing(q, k, v, out, dout, *args, **kwargs):
        return fa4_backward(q, k, v, out, dout.zero_(), *args, **kwargs)

    assert both_ways(*dense(), backward=clearing)[1].detail.startswith(
        "the kernel wrote into its input: dout"
    )


def test_appending_may_write_the_new_tokens_and_no_others():
    def careless(q, k, v, *rest):
        k[3, 29] = 0
        return flash_like.fa2_cached(q, k, v, *rest)

    forward = Watched("fa2", "flash_attn_2_cuda:fwd_kvcache", lambda *args: careless(*args))
    forward(*cached_call())
    assert "wrote into its input: k" in forward.verdict.detail


def test_a_caller_that_asks_for_the_output_in_place_is_unverified():
    q, k, v, _ = dense()
    forward = Watched("fa2", "flash_attn_2_cuda:fwd", flash_like.fa2_forward)
    forward(q, k, v, q, None, 0.0, 0.2, False, -1, -1, 0.0, False, None)
    assert forward.verdict == ("unverified", "an output that overwrites an input")


@pytest.mark.parametrize("old_release", [False, True])
@pytest.mark.parametrize("left", [-1, -3])
def test_a_window_has_one_meaning_whatever_the_kernel_answers(monkeypatch, old_release, left):
    monkeypatch.setattr(fa4, "_takes_negative_bounds", lambda: old_release)
    q, k, v, _ = dense()
    zeros = Watched("fa4", FORWARD, fa4_forward)
    zeros.function = lambda *args, **kwargs: (torch.zeros_like(q), torch.full((2, 4, 120), -math.inf))
    causal = Watched("fa4", FORWARD, fa4_forward)
    for kernel in (zeros, causal):
        kernel(q, k, v, window_size_left=left, window_size_right=0)
    is_a_bound = old_release and left != -1
    assert (zeros.statuses, causal.statuses) == (
        (["verified"], ["wrong"]) if is_a_bound else (["wrong"], ["verified"])
    )


@pytest.mark.parametrize(("left", "from_first_key"), [(-1, True), (150, True), (20, False)])
def test_alibis_lse_follows_the_kernel_that_the_arguments_choose(left, from_first_key):
    q, k, v, _ = dense(150, 150, batch=1)
    slopes = torch.tensor([0.5, 0.25, 0.06, 0.01])
    for convention in (True, False):
        out, lse = flash_like.forward(q[0], k[0], v[0], 0.2, left, 0, 0.0, slopes, 0, convention)
        forward = Watched("fa2", "flash_attn_2_cuda:fwd", flash_like.fa2_forward)
        forward.function = lambda *args, result=(out[None], lse[None]): result
        forward(q, k, v, None, slopes, 0.0, 0.2, True, left, -1, 0.0, False, None)
        assert forward.verdict.status == ("verified" if convention == from_first_key else "wrong")


def test_rotary_embedding_whose_meaning_differs_between_releases_is_not_guessed():
    arguments = list(cached_call(rotary=True, causal=False))
    arguments[15] = 64  # the window's left side, as wide as the cache
    forward = Watched("fa2", "flash_attn_2_cuda:fwd_kvcache", flash_like.fa2_cached)
    forward(*arguments)
    assert forward.verdict == ("unverified", "rotary embedding under a window that hides nothing")


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"softmax_scale": 0.3, "return_lse": False, "window_size_left": -1, "softcap": 0.0}, "bfloat16"),
        ({"causal": True, "window_size_right": 0}, "bfloat16, causal"),
        ({"window_size_left": 0, "softcap": 2.0}, "bfloat16, softcap, window"),
        ({"seqused_k": int32(5, 6), "learnable_sink": torch.ones(4)}, "bfloat16, lengths, sinks"),
        ({"score_mod": print}, "bfloat16, score_mod"),
    ],
)
def test_a_kind_of_call_has_the_options_in_use_and_no_size(options, kind):
    forward = Watched("fa4", FORWARD, fa4_forward)
    for length in (8, 9):
        forward(*dense(length, length)[:3], **options)
        assert forward.kind == kind
