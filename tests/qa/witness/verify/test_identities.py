"""The checks that need no mask: the identities of backward, and the output's average under dropout."""

import pytest
import torch

from attn_qa.witness.verify.schedule import Schedule, Work
from qa.witness.verify import flash_like
from qa.witness.verify.test_flash import HARD_VALUES, PACKED, packed
from qa.witness.verify.watching import Watched, job, operator, random

FA2 = 0.25, True, -1, -1, 0.0, False, None  # What follows dropout_p.


@pytest.fixture
def identities_alone(monkeypatch):
    monkeypatch.setattr(Schedule, "due", lambda self, configuration: Work(None))


def tensors(length=400, dtype=torch.bfloat16):
    return random((2, length, 4, 16), (2, length, 2, 16), (2, length, 2, 16), (2, length, 4, 16), dtype=dtype)


def both_ways(
    q, k, v, dout, spoil_forward=None, spoil_backward=None, between=lambda *given: given, **options
):
    session = job()
    forward = Watched("fa4", "m:fwd", flash_like.fa4_forward, spoil_forward, session=session)
    backward = Watched("fa4", "m:bwd", flash_like.fa4_backward, spoil_backward, session=session)
    out, lse, *_ = forward(q, k, v, **options)
    k, v, out, lse = between(k, v, out, lse)
    backward(q, k, v, out, dout, lse, **options)
    return backward


@pytest.mark.parametrize("name", ["out", "dq", "dk", "dv"])
def test_a_tile_of_zeros_anywhere_is_found_and_its_rows_are_named(identities_alone, name):
    def spoil(result):
        result[max(0, ["out", "dq", "dk", "dv"].index(name) - 1)][1, 128:160, 1] = 0

    backward = both_ways(*tensors(), **{"spoil_forward" if name == "out" else "spoil_backward": spoil})
    assert backward.verdict.detail.startswith(f"{name}: error")
    assert "32 of" in backward.verdict.detail
    assert "in sequence 1, key head" in backward.verdict.detail


def test_what_spoils_dq_and_dk_alike_is_found_by_the_sum_of_dk(identities_alone):
    """As when a kernel reads another row's dout·out."""

    def with_another_delta(q, k, v, out, dout, lse):
        return flash_like.fa4_backward(q, k, v, out.roll(1, 1), dout, lse)

    q, k, v, dout = tensors()
    session = job()
    out, lse, *_ = Watched("fa4", "m:fwd", flash_like.fa4_forward, session=session)(q, k, v)
    backward = Watched("fa4", "m:bwd", flash_like.fa4_backward, session=session)
    backward.function = with_another_delta
    backward(q, k, v, out, dout, lse)
    assert "the rows of dK do not sum to zero" in backward.verdict.detail


SINK = {"a sink token": lambda q, k, v, dout: (q + 1, k.index_fill(1, torch.tensor(0), 3), v + 2, dout)}


@pytest.mark.parametrize("values", [*HARD_VALUES, *SINK])
def test_hard_values_raise_no_alarm(identities_alone, values):
    backward = both_ways(*(HARD_VALUES | SINK)[values](*tensors(150)), causal=True)
    assert (backward.verdict.status != "wrong", backward.checks) == (True, ["finite identities"])


@pytest.mark.parametrize(
    "options",
    [{"softcap": 1.0}, {"learnable_sink": torch.full((4,), 4.0)}, PACKED],
    ids=lambda each: next(iter(each)),
)
def test_an_identity_is_applied_only_where_it_holds(identities_alone, options, monkeypatch):
    monkeypatch.setattr("attn_qa.witness.verify.suspicions._Pair.examine", None)  # There is no suspicion.
    backward = both_ways(*(packed() if options is PACKED else tensors(100)), **options)
    assert (backward.verdict.status != "wrong", backward.checks) == (True, ["finite identities"])


def test_a_step_of_a_ring_gets_the_one_identity_that_holds_for_it(identities_alone):
    def half_the_keys(k, v, out, lse):
        return k[:, :200], v[:, :200], out, lse

    assert both_ways(*tensors(), between=half_the_keys).verdict.status != "wrong"
    spoiled = both_ways(*tensors(), None, lambda result: result[0][0, :64].zero_(), half_the_keys)
    assert "Qᵀ dQ is not dKᵀ K" in spoiled.verdict.detail


def test_an_output_that_the_caller_made_itself_is_taken_as_it_is(identities_alone):
    """That is how a gradient of the LSE is given to a kernel that takes none."""
    backward = both_ways(*tensors(), between=lambda k, v, out, lse: (k, v, out + 0.1, lse))
    assert backward.verdict.status != "wrong"


@pytest.mark.parametrize("is_freed", [False, True])
def test_an_output_is_known_by_its_address_only_until_it_is_freed(identities_alone, is_freed):
    """A GPU's allocator may put the caller's own copy, which it has rounded, where the output was."""
    q, k, v, dout = tensors(dtype=torch.float32)
    memory, session = bytearray(q.nbytes), job()

    def placed(x):
        return torch.frombuffer(memory, dtype=x.dtype).view(x.shape).copy_(x)

    forward = Watched("fa4", "m:fwd", flash_like.fa4_forward, session=session)
    backward = Watched("fa4", "m:bwd", flash_like.fa4_backward, session=session)
    exact, lse, *_ = flash_like.fa4_forward(q, k, v)
    forward.function = lambda *_: (placed(exact), lse)
    out = forward(q, k, v)[0]
    out = placed(exact.bfloat16().float()) if is_freed else out.copy_(exact.bfloat16())
    backward(q, k, v, out, dout, lse)
    assert (backward.verdict.status == "wrong") != is_freed


def test_an_output_that_was_moved_still_shows_a_wrong_dv(identities_alone):
    def spoil(result):
        result[2][1, 128:160, 1] = 0

    backward = both_ways(*tensors(), None, spoil, lambda k, v, out, lse: (k, v, out.clone(), lse))
    assert backward.verdict.detail.startswith("dv: error")


def test_a_suspicion_that_was_cleared_does_not_hide_a_later_fault(identities_alone):
    q, k, v, dout = tensors(dtype=torch.float16)
    out, lse, *_ = flash_like.fa4_forward(q, k, v)
    backward = Watched("fa4", "m:bwd", flash_like.fa4_backward, session=job())
    backward(q, k, v, out, dout * 1e-6, lse)
    backward.spoil = lambda result: result[1][1, 128:160, 1].zero_()
    backward(q, k, v, out, dout, lse)
    assert [each == "wrong" for each in backward.statuses] == [False, True]


def test_a_backward_whose_lse_is_too_low_is_wrong():
    backward = both_ways(*tensors(100), between=lambda k, v, out, lse: (k, v, out, lse - 0.1))
    assert backward.verdict.detail.startswith("the LSE that backward was given: it is 0.1")


def test_the_identities_apply_under_functions_that_cannot_be_read():
    def backward(q, k, v, out, dout, lse, mask_mod=None):
        return flash_like.fa4_backward(q, k, v, out, dout, lse, causal=True)

    for name, values in [("plain", lambda *given: given), *(HARD_VALUES | SINK).items()]:
        q, k, v, dout = values(*tensors(100))
        session = job()
        forward = Watched("fa4", "m:fwd", flash_like.fa4_forward, session=session)
        out, lse, *_ = forward(q, k, v, causal=True)
        kernel = Watched("fa4", "m:bwd", backward, session=session)
        kernel(q, k, v, out, dout, lse, mask_mod=print)
        assert (kernel.verdict, kernel.checks) == (
            ("unverified", "the argument mask_mod"),
            ["finite identities"],
        )
        if name == "plain":
            kernel.spoil = lambda result: result[2][0, :, 1].zero_()
            kernel(q, k, v, out, dout, lse, mask_mod=print)
            assert kernel.verdict.detail.startswith("Vᵀ dV is not Oᵀ dO in sequence 0, key head 1")


def dropped(q, k, probability, seed):
    """The weights, and the factors that dropout gives them."""
    scores = torch.stack([flash_like.scores(*each, 0.25, None, 0)[0] for each in zip(q, k, strict=True)])
    kept = torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed)) >= probability
    return scores, kept / (1 - probability)


def with_dropout(
    q, k, v, dout, probability=0.1, backward_seed=0, spoil_forward=None, spoil_backward=None, moved=False
):
    """A causal kernel with FA2's signature and rounding."""
    keys, values = (x.float().repeat_interleave(2, 2) for x in (k, v))

    def forward(*args):
        scores, factors = dropped(q, k, probability, 0)
        weights = (scores.softmax(-1) * factors).to(q.dtype).float()
        return torch.einsum("bhqk,bkhd->bqhd", weights, values).to(q.dtype), scores.logsumexp(-1)

    def backward(dout, q, k, v, out, lse, *args):
        scores, factors = dropped(q, k, probability, backward_seed)
        weights, delta = (scores - lse[..., None]).exp(), (dout.float() * out.float()).sum(-1).mT[..., None]
        dweights = torch.einsum("bqhd,bkhd->bhqk", dout.float(), values) * factors
        dscores = (weights * (dweights - delta)).to(q.dtype).float() * 0.25
        dk = torch.einsum("bhqk,bqhd->bkhd", dscores, q.float())
        dv = torch.einsum("bhqk,bqhd->bkhd", (weights * factors).to(q.dtype).float(), dout.float())
        dq = torch.einsum("bhqk,bkhd->bqhd", dscores, keys).to(q.dtype)
        return dq, *(x.to(q.dtype).unflatten(2, (2, 2)).sum(3) for x in (dk, dv))

    session = job()
    first = Watched("fa2", "flash_attn_2_cuda:fwd", forward, spoil_forward, session=session)
    second = Watched(
        "fa2", "flash_attn_2_cuda:bwd", lambda *args: backward(*args), spoil_backward, session=session
    )
    out, lse = first(q, k, v, None, None, probability, *FA2)
    out = out.clone() if moved else out
    second(dout, q, k, v, out, lse, None, None, None, None, probability, *FA2, None)
    return first.verdict, second.verdict


@pytest.mark.parametrize("probability", [0.1, 0.6])
@pytest.mark.parametrize("values", [None, *HARD_VALUES, *SINK])
def test_dropout_is_verified_in_part(values, probability):
    given = (HARD_VALUES | SINK)[values](*tensors(150)) if values else tensors(150)
    assert with_dropout(*given, probability) == (("in part", ""),) * 2


@pytest.mark.parametrize(
    ("fault", "direction", "said"),
    [
        ({"backward_seed": 1}, 1, "in sequence"),
        ({"spoil_backward": lambda result: result[2][1, 64:192, 0].zero_()}, 1, "Vᵀ dV is not Oᵀ dO"),
        ({"spoil_backward": lambda result: result[0][1, 64:192, 0].zero_()}, 1, "Qᵀ dQ is not dKᵀ K"),
        ({"spoil_backward": lambda result: result[1][1, 9, 0, 2].fill_(torch.nan)}, 1, "dk: NaN"),
        ({"spoil_forward": lambda result: result[0][1, :, 3].zero_()}, 0, "(1, 3) is 0.00 times"),
        ({"spoil_forward": lambda result: result[0][1, 77, 3].fill_(torch.nan)}, 0, "out: NaN"),
        ({"spoil_forward": lambda result: result[1].mul_(1.03)}, 0, "lse: error"),
    ],
    ids=["another mask", "dv", "dq", "NaN in dk", "a head of zeros", "NaN in the output", "LSE"],
)
def test_faults_under_dropout_are_found(fault, direction, said):
    verdict = with_dropout(*tensors(), **fault)[direction]
    detail = verdict.detail.replace("-0.00 ", "0.00 ")  # The sign of a rounding error differs by processor.
    assert (verdict.status, said in detail) == ("wrong", True), verdict


@pytest.mark.parametrize(("seed", "status"), [(0, "in part"), (1, "unverified")])
def test_under_dropout_an_output_that_was_moved_must_fit_to_count(seed, status):
    assert with_dropout(*tensors(), backward_seed=seed, moved=True)[1].status == status


@pytest.mark.parametrize(("length", "status"), [(200, "in part"), (8, "unverified")])
def test_dropout_with_no_lse_needs_enough_rows_to_tell_zeros_from_a_right_answer(length, status):
    kernel = operator("_scaled_dot_product_attention_math")
    kernel(*random(*[(1, 2, length, 16)] * 3, dtype=torch.float32), None, 0.1)
    assert kernel.verdict.status == status
