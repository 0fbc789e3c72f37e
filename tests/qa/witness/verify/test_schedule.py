"""Which calls get which checks, and how much time those may take."""

import itertools

import pytest
import torch

from attn_qa.witness.verify.budget import Budget
from qa.witness.verify import flash_like
from qa.witness.verify.watching import Clock, Watched, int32, job, operator, random

CPU_FLASH = "_scaled_dot_product_flash_attention_for_cpu"


def tensors(length=20):
    return random(*[(1, 1, length, 16)] * 3)


def numbers(statuses, wanted="verified"):
    return [number for number, status in enumerate(statuses, 1) if status == wanted]


@pytest.fixture
def free_checks(monkeypatch):
    """So that no test depends on how long a check takes."""
    monkeypatch.setattr(Budget, "spend", lambda self, seconds: None)


def test_rows_are_checked_at_growing_intervals_and_every_call_is_searched(free_checks):
    kernel, inputs = operator(CPU_FLASH, session=job()), tensors()
    for _ in range(700):
        kernel(*inputs)
    checked = numbers(kernel.statuses)
    assert checked[:65] == list(range(1, 66))  # Each layer of the first step.
    assert 66 < len(checked) < 72
    assert all(1.5 <= after / before < 2.6 for before, after in itertools.pairwise(checked[64:]))
    assert set(kernel.checks) == {"finite", "finite rows"}


def test_growing_intervals_come_to_any_layer():
    assert {job(seed=seed).about_twice(96) % 12 for seed in range(100)} == set(range(12))


def test_late_infinity_in_the_lse_is_found_where_every_row_sees_a_key():
    kernel, calls = operator(CPU_FLASH, session=job(0)), itertools.count(1)
    kernel.spoil = lambda result: next(calls) == 5 and result[1][0, 0, 7].fill_(torch.inf)
    for _ in range(6):
        kernel(*tensors())
    assert numbers(kernel.statuses, "wrong") == [5]


def test_with_no_budget_only_each_configurations_first_call_has_its_rows_checked():
    kernel = operator(CPU_FLASH, session=job(0))
    for length, causal in [(20, False)] * 4 + [(21, False), (20, True), (20, False)]:
        kernel(*tensors(length), 0.0, causal)
    assert numbers(kernel.statuses) == [1, 5, 6]


def test_under_pytest_every_call_is_checked():
    kernel = operator(CPU_FLASH, session=job(0, current_test=lambda: 1))
    for _ in range(12):
        kernel(*tensors())
    assert set(kernel.statuses) == {"verified"}


@pytest.mark.parametrize("faulty", [range(4, 41), [37]], ids=["from the fourth call on", "once"])
def test_late_nan_is_found_without_any_budget(faulty):
    kernel, calls = operator(CPU_FLASH, session=job(0)), itertools.count(1)
    kernel.spoil = lambda result: next(calls) in faulty and result[0][0, 0, 7, 3].fill_(torch.nan)
    for _ in range(40):
        kernel(*tensors())
    assert numbers(kernel.statuses, "wrong") == list(faulty)


def test_late_nan_that_came_in_is_no_fault():
    kernel, (q, k, v) = operator(CPU_FLASH, session=job(0)), tensors()
    for factor in (1, 1, torch.inf, 1):
        kernel(q, k, v * factor)
    assert kernel.statuses == ["verified", "repeat", "unverified", "repeat"]


def test_decoding_over_a_fixed_cache_is_checked_as_its_lengths_grow(free_checks):
    q, k, v = random((1, 1, 2, 16), (1, 1024, 2, 16), (1, 1024, 2, 16))
    kernel = Watched("fa4", "m:f", flash_like.fa4_forward, session=job())
    kernel.function = lambda *args, seqused_k: flash_like.fa4_forward(
        *args, seqused_k=seqused_k.clamp(max=128)
    )
    for length in range(20, 320):
        kernel(q, k, v, seqused_k=int32(length))
    assert min(numbers(kernel.statuses, "wrong")) > 128 - 19


def test_ever_new_lengths_cost_a_bounded_number_of_free_checks():
    kernel = operator(CPU_FLASH, session=job(0))
    for length in [*range(64, 128), 300]:
        kernel(*tensors(length))
    assert kernel.statuses == ["verified"] * 9 + ["unverified"] * 55 + ["verified"]
    assert (kernel.verdicts[20].detail, kernel.checks[20]) == ("too many different configurations", "finite")


def test_ever_new_numbers_of_sequences_are_bounded_too():
    kernel = Watched("fa4", "m:f", flash_like.fa4_forward, session=job(0))
    q, k, v = (x[0] for x in random(*[(1, 12, 1, 8)] * 3))
    for count in range(1, 13):
        offsets = torch.arange(count + 1)
        kernel(cu_seqlens_q=offsets, cu_seqlens_k=offsets, q=q, k=k, v=v)
    assert kernel.statuses == ["verified"] * 9 + ["unverified"] * 3


def test_a_configuration_that_began_with_nan_is_tried_again():
    kernel, (q, k, v) = operator(CPU_FLASH, session=job(0)), tensors()
    for value in [torch.nan] * 5 + [1.0] * 3:
        kernel(q, k, v * value)
    assert kernel.statuses == ["unverified"] * 7 + ["verified"]


def test_a_kind_gets_its_check_though_the_allowance_went_on_calls_that_could_not_be_judged():
    kernel = operator(CPU_FLASH, session=job(0))
    for length in range(64, 80):
        q, k, v = tensors(length)
        kernel(q, k, v * (torch.nan if length < 78 else 1))
    assert kernel.statuses == ["unverified"] * 14 + ["verified", "unverified"]


def test_a_call_that_comes_during_a_check_says_so():
    kernel, inputs = operator(CPU_FLASH, session=job(0)), tensors()
    function = kernel.function

    def overtaken(*args):
        kernel.function = function
        kernel(*args)
        return function(*args)

    kernel.function = lambda *args: 1 / 0
    with pytest.raises(ZeroDivisionError):
        kernel(*inputs)
    kernel.function = overtaken
    kernel(*inputs)
    assert kernel.verdicts == [("unverified", "an earlier check did not finish"), ("verified", "")]


def admitted(percent, seed=0, scans=0.0, late=0.0, first=0.0, calls=100_000):
    """The calls that get a check of 4 ms, in a job that makes one every 2 ms."""
    clock, found = Clock(), []
    budget = Budget(percent, seed, clock)
    clock.now += late
    budget.spend_on_first_checks(first)
    for number in range(calls):
        clock.now += 0.002
        budget.spend_on_scans(scans)
        if budget.admits_a_call():
            budget.spend(0.004)
            found.append(number)
    return found


@pytest.mark.parametrize("percent", [0, 0.5, 2, 10])
def test_the_budget_is_spent_to_the_end_of_the_run_and_not_overspent(percent):
    found = admitted(percent)
    assert len(found) * 0.004 == pytest.approx(200 * percent / 100, rel=0.03)
    assert not percent or found[-1] > 98_000


def test_the_scans_are_paid_from_the_budget_but_leave_half_of_it():
    assert len(admitted(2, scans=0.00001)) == pytest.approx(750, rel=0.03)
    assert len(admitted(2, scans=0.001)) == pytest.approx(500, rel=0.03)


def test_the_first_checks_are_paid_off_before_those_at_random_calls_begin():
    found = admitted(2, first=1.0)
    assert (len(found), found[0]) == pytest.approx((750, 25_000), rel=0.04)


def test_no_layer_is_favoured_though_a_step_divides_a_second():
    layers = [number % 20 for number in admitted(2)]
    assert min(map(layers.count, range(20))) > len(layers) / 20 / 2


def test_ranks_check_the_same_calls_though_their_clocks_differ_and_another_seed_checks_others():
    first, second, other = admitted(2), admitted(2, late=0.003), admitted(2, seed=999)
    assert len(set(first) & set(second)) > 0.8 * len(first)
    assert len(set(first) & set(other)) < 0.1 * len(first)
