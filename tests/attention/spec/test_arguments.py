"""Bad input raises before any kernel runs, and names the argument."""

import warnings

import numpy as np
import pytest
import torch

import attn
import attn.compat
from attn.execution import leveling

DENSE, PACKED = torch.ones(2, 4, 2, 8), torch.ones(8, 2, 8)


@pytest.fixture
def no_kernel(monkeypatch):
    monkeypatch.setattr(leveling, "forward", lambda *_: pytest.fail("a kernel ran"))


@pytest.mark.usefixtures("no_kernel")
@pytest.mark.parametrize("function", [attn.attention, attn.explain])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q must be a tensor"),
        ({"v": torch.nested.as_nested_tensor(DENSE, layout=torch.jagged)}, TypeError, "v is a nested tensor"),
        ({"k": PACKED}, ValueError, r"needs 4 dimensions, but k has shape \(8, 2, 8\)"),
        (dict.fromkeys("qkv", DENSE.long()), TypeError, "q must be float16"),
        ({"v": DENSE.half()}, TypeError, "v is torch.float16 and q is torch.float32"),
        ({"k": DENSE.to("meta")}, ValueError, "k is on meta and q is on cpu"),
        ({"v": DENSE[:1]}, ValueError, "one batch size, got 2, 2 and 1"),
        ({"v": DENSE[:, :3]}, ValueError, "k and v must have one length, got 4 and 3"),
        ({"v": DENSE[:, :, :1]}, ValueError, "one number of heads, got 2 and 1"),
        ({"q": torch.ones(2, 4, 3, 8)}, ValueError, r"heads of q \(3\)"),
        ({"k": DENSE[..., :4]}, ValueError, "one head dimension, got 8 and 4"),
        ({"v": DENSE[..., :0]}, ValueError, "head dimensions must be positive"),
        ({"qkv_format": "BSHD"}, ValueError, "qkv_format must be one of 'bshd'"),
        ({"lse_layout": "rows"}, ValueError, "lse_layout must be one of"),
        ({"backend": "flash"}, ValueError, "backend must be one of 'fa2'"),
        ({"causal": "no"}, ValueError, "causal must be one of"),
        ({"window_size": 3}, TypeError, "window_size must be a pair"),
        ({"window_size": [1, 2, 3]}, TypeError, "window_size must be a pair"),
        ({"window_size": (-2, 0)}, ValueError, "each side of window_size"),
        ({"window_size": (1.5, 0)}, ValueError, "each side of window_size"),
        ({"softmax_scale": float("nan")}, ValueError, "softmax_scale must be finite"),
        ({"softmax_scale": torch.tensor(1.0)}, TypeError, "softmax_scale must be a Python number"),
        ({"softmax_scale": 1e-50}, ValueError, "softmax_scale must be within the range of float32"),
        ({"softcap": 1e60}, ValueError, "softcap must be within the range of float32"),
        ({"dropout_p": 1.0}, ValueError, "dropout_p must be"),
        ({"softcap": -1}, ValueError, "softcap must not be negative"),
        ({"num_splits": 0}, ValueError, "num_splits must be"),
        ({"num_splits": True}, ValueError, "num_splits must be"),
        ({"lse_grad": "yes"}, ValueError, "lse_grad must be one of"),
        ({"cp": "ring"}, TypeError, "cp must be an attn.ContextParallel"),
        ({"packing": [4, 4]}, TypeError, "packing must be an attn.Packing"),
        (
            {"cu_seqlens_q": [0, 4, 8]},
            ValueError,
            "cu_seqlens_q describes packed input and needs qkv_format='thd'",
        ),
        (
            {"packing": attn.Packing(seqlens_kv=[1, 1], starts_kv=[0, 4])},
            ValueError,
            "starts_kv describes packed",
        ),
        ({"seqlens_kv": [4]}, ValueError, "seqlens_kv has 1 entries, but k has a batch of 2"),
        ({"seqlens_q": [5, 1]}, ValueError, "seqlens_q holds 5, but q has a length of 4"),
        ({"max_seqlen_q": 4}, ValueError, "no sequences are described"),
    ],
)
def test_bad_dense_input(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(**{"q": DENSE, "k": DENSE, "v": DENSE, **arguments})


@pytest.mark.usefixtures("no_kernel")
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ValueError, "needs cu_seqlens_q, seqlens_q or packing"),
        ({"cu_seqlens_q": [0, 3, 8], "max_seqlen_q": 4}, ValueError, "max_seqlen_q is 4, but .* 5 tokens"),
        ({"cu_seqlens_q": [0, 3, 8], "max_seqlen_kv": 4}, ValueError, "max_seqlen_kv is 4, but .* 5 tokens"),
        ({"cu_seqlens_q": [0, 5, 3, 8]}, ValueError, "cu_seqlens_q must not decrease, but falls from 5 to 3"),
        ({"cu_seqlens_q": [1, 3, 8]}, ValueError, "cu_seqlens_q must start at 0"),
        ({"cu_seqlens_q": []}, ValueError, "cu_seqlens_q must start at 0"),
        ({"cu_seqlens_q": [0, 3, 7]}, ValueError, "describes 7 tokens, but q has 8"),
        ({"seqlens_q": [8], "seqlens_kv": [9]}, ValueError, "seqlens_kv describes 9 tokens, but k has 8"),
        ({"seqlens_q": [9, -1]}, ValueError, r"seqlens_q\[1\] is -1"),
        ({"seqlens_q": [2**31, 1]}, ValueError, "more than int32 holds"),
        ({"seqlens_q": [3.0, 5.0]}, TypeError, "seqlens_q must be an integer tensor or a list of ints"),
        ({"seqlens_q": {5, 3}}, TypeError, "seqlens_q must be an integer tensor or a list of ints"),
        ({"seqlens_q": 8}, TypeError, "seqlens_q must be an integer tensor or a list of ints"),
        ({"seqlens_q": torch.tensor([3.0, 5.0])}, TypeError, "seqlens_q must hold int32 or int64"),
        ({"seqlens_q": torch.tensor([[3, 5]])}, ValueError, "seqlens_q must have one dimension"),
        ({"seqlens_q": [3, 5], "cu_seqlens_q": [0, 3, 8]}, ValueError, "either seqlens_q .* or cu_seqlens_q"),
        (
            {"seqlens_q": [3, 5], "cu_seqlens_kv": [0, 8]},
            ValueError,
            "2 sequences and cu_seqlens_kv describes 1",
        ),
        ({"seqlens_q": [8], "max_seqlen_q": 8.0}, TypeError, "max_seqlen_q must be an int"),
        (
            {"seqlens_q": [8], "packing": attn.Packing(seqlens_q=[8])},
            ValueError,
            "either packing or seqlens_q",
        ),
        (
            {"packing": attn.Packing(seqlens_q=[8], device="meta")},
            ValueError,
            "packing is on meta and q is on cpu",
        ),
        (
            {"packing": attn.Packing(seqlens_q=[2, 4], starts_q=[0, 5])},
            ValueError,
            "reach token 9, but q has 8",
        ),
    ],
)
def test_bad_offsets(arguments, error, message):
    with pytest.raises(error, match=message):
        attn.attention(PACKED, PACKED, PACKED, qkv_format="thd", **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seqlens_q": [3, 2], "starts_q": [0, 2]}, r"starts_q\[1\] is 2, but the first free token is 3"),
        ({"seqlens_q": [3, 2], "starts_q": [0]}, "starts_q has 1 entries and seqlens_q has 2"),
        ({"cu_seqlens_q": [0, 3], "starts_q": [0]}, "starts_q needs seqlens_q"),
    ],
)
def test_bad_starts(arguments, message):
    with pytest.raises(ValueError, match=message):
        attn.Packing(**arguments)


def test_raw_offsets_are_checked_again_after_a_change_that_leaves_no_trace():
    cu = torch.tensor([0, 3, 8])
    attn.attention(PACKED, PACKED, PACKED, qkv_format="thd", cu_seqlens_q=cu)
    cu.data[1] = 9
    with pytest.raises(ValueError, match="must not decrease"):
        attn.attention(PACKED, PACKED, PACKED, qkv_format="thd", cu_seqlens_q=cu)


def test_a_packing_keeps_its_own_copy():
    cu, v = torch.tensor([0, 3, 8], dtype=torch.int32), torch.arange(8.0).view(8, 1, 1).expand(8, 2, 8)
    packing = attn.Packing(cu_seqlens_q=cu)
    cu[1] = 7
    out = attn.attention(PACKED, PACKED, v, qkv_format="thd", packing=packing)
    assert out[:, 0, 0].tolist() == pytest.approx([1] * 3 + [5] * 5)
    assert packing.offsets.cu_q.tolist() == [0, 3, 8]


def test_a_list_serves_as_a_window_and_a_huge_one_as_none():
    q = torch.randn(1, 6, 2, 8)
    assert torch.equal(attn.attention(q, q, q, window_size=[0, 0]), q)
    assert torch.equal(attn.attention(q, q, q, window_size=(2**40, 2**40)), attn.attention(q, q, q))


@pytest.mark.parametrize(
    ("keys", "arguments", "missing"),
    [
        (4, {"seqlens_q": [4, 2]}, "seqlens_kv"),
        (4, {"seqlens_q": [4, 2], "causal": True}, "seqlens_kv"),
        (4, {"seqlens_kv": [4, 2], "causal": True}, "seqlens_q"),
        (4, {"packing": attn.Packing(seqlens_kv=[4, 2]), "window_size": (1, 1)}, "seqlens_q"),
        (4, {"seqlens_q": [4, 2], "seqlens_kv": [4, 2], "causal": True}, None),
        (4, {"seqlens_q": [4, 4], "causal": True}, None),  # nothing is padding
        (4, {"seqlens_kv": [4, 2]}, None),  # an encoder's mask of keys
        (9, {"seqlens_kv": [9, 5], "causal": True}, None),  # a cache
        (9, {"seqlens_q": [4, 2]}, None),  # cross attention
    ],
)
def test_self_attention_with_one_sides_padding_left_out_warns(keys, arguments, missing):
    k = torch.ones(2, keys, 2, 8)
    with warnings.catch_warnings(record=True, action="always") as caught:
        attn.attention(DENSE, k, k, **arguments)
    found = [(f"Pass {missing} too" in str(warning.message), warning.filename) for warning in caught]
    assert found == ([(True, __file__)] if missing else [])


@pytest.mark.parametrize("autocast", [False, True])
def test_meta_tensors_give_shapes(autocast):
    q, v = DENSE.to("meta").requires_grad_(), DENSE[..., :4].to("meta")
    with torch.autocast("cpu", enabled=autocast):
        out = attn.attention(q, q, v, causal=True)
    out.sum().backward()
    assert (out.shape, out.is_meta, q.grad.shape) == (v.shape, True, q.shape)


def test_a_layer_checks_its_arguments_when_it_is_built():
    with pytest.raises(ValueError, match="dropout_p"):
        attn.DotProductAttention(dropout_p=2)


def test_compat_takes_a_numpy_max_seqlen_as_fa2_does():
    cu = [0, 3, 8]
    out = attn.compat.flash_attn_varlen_func(PACKED, PACKED, PACKED, cu, cu, np.int64(5), np.int64(5))
    torch.testing.assert_close(out, PACKED)


@pytest.mark.parametrize(
    "window", [torch.tensor([1, -2]), (np.int64(1), torch.tensor(-1))], ids=["tensor", "pair"]
)
def test_compat_takes_tensors_and_numpy_scalars_for_numbers_as_fa2_does(window):
    q = torch.randn(1, 6, 2, 8)
    out = attn.compat.flash_attn_func(q, q, q, np.float32(0), torch.tensor(0.5), window_size=window)
    assert torch.equal(out, attn.attention(q, q, q, softmax_scale=0.5, window_size=(1, -1)))


TABLE = torch.tensor([[0], [1]])
PAGED = {"block_table": TABLE, "seqlens_kv": [4, 2]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sinks": torch.ones(3)}, r"sinks must have shape \(2,\)"),
        ({"sinks": [0.0, 0.0]}, "sinks must be a tensor"),
        ({"sinks": torch.ones(2, device="meta")}, "sinks is on meta"),
        ({"alibi_slopes": torch.ones(3)}, "with 2 heads"),
        ({"alibi_slopes": torch.ones(3, 2)}, "alibi_slopes has 3 rows"),
        ({"alibi_slopes": torch.ones(2, requires_grad=True)}, "alibi_slopes gets no gradient"),
        ({"attn_mask": torch.ones(2, 5)}, "attn_mask must broadcast"),
        ({"attn_mask": torch.ones(4, 4, dtype=torch.int64)}, "attn_mask must be bool"),
        ({"block_table": TABLE}, "block_table needs seqlens_kv"),
        (PAGED | {"block_table": TABLE.float()}, "block_table must hold int32"),
        (PAGED | {"block_table": TABLE[:1]}, "a row for each sequence"),
        (PAGED | {"block_table": TABLE - 1}, r"block_table\[0, 0\] is -1"),
        (PAGED | {"block_table": TABLE + 2**32}, "but k has 2 pages"),
        (PAGED | {"seqlens_kv": [5, 2]}, "a row of block_table has 1 pages of 4"),
        (PAGED | {"q": DENSE.clone().requires_grad_()}, "block_table has no backward"),
        (dict.fromkeys("qkv", DENSE.to(torch.float8_e4m3fn)), "attn has no FP8"),
    ],
)
def test_a_bad_optional_tensor_is_named(no_kernel, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attn.attention(**dict.fromkeys("qkv", DENSE) | arguments)


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ({"num_splits": None, "dropout_p": 0}, {"dropout_p": False}, "dropout_p"),
        ({"window_size": (5, 0)}, {"window_size": (5.0, 0)}, "each side of window_size"),
        ({"window_size": (1, 0)}, {"window_size": (True, 0)}, "each side of window_size"),
        ({"softcap": 1}, {"softcap": True}, "softcap must be a Python number"),
        ({}, {"lse_grad": True}, "needs return_lse=True"),
        ({}, {"v": DENSE.double()}, "one dtype"),
        ({}, {"k": DENSE.to("meta")}, "share a device"),
        ({}, {"qkv_format": "thd"}, "needs 3 dimensions"),
        ({}, {"q": DENSE.numpy()}, "q must be a tensor"),
        ({}, {"max_seqlen_q": 4}, "no sequences are described"),
        ({}, {"packing": "none"}, "must be an attn.Packing"),
        (
            dict.fromkeys("qkv", PACKED)
            | {"qkv_format": "thd", "packing": attn.Packing(seqlens_q=[4, 3, 1])},
            {"packing": attn.Packing(seqlens_q=[4, 3, 2])},
            "describes 9 tokens",
        ),
    ],
)
def test_bad_input_raises_after_a_good_call_that_is_like_it(good, bad, message):
    good = dict.fromkeys("qkv", DENSE) | good
    attn.attention(**good)
    with pytest.raises((TypeError, ValueError), match=message):
        attn.attention(**good | bad)


def test_a_repeated_call_sees_a_changed_switch(monkeypatch):
    attn.attention(DENSE, DENSE, DENSE)
    monkeypatch.setenv("ATTN_BACKENDS", "fa2")
    with pytest.raises(attn.BackendError, match="ATTN_BACKENDS=fa2"):
        attn.attention(DENSE, DENSE, DENSE)
