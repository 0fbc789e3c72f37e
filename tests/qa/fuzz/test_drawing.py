"""Drawing and shrinking, which need no torch."""

import ast
import json
import math
import random

import pytest

from attn_qa.fuzz import extremes, known, shrink
from attn_qa.fuzz.draw import Drawer
from attn_qa.fuzz.findings import Causes
from attn_qa.fuzz.fit import fit, need
from attn_qa.fuzz.records import Fault, Outcome
from attn_qa.fuzz.shrink import Calls
from attn_qa.fuzz.traits import traits
from attn_qa.fuzz.worker import OutOfTime
from attn_qa.witness.families import SUBJECTS
from attn_qa.witness.fuzzing import program, strides
from attn_qa.witness.fuzzing.case import Case

ATTN = SUBJECTS["attn"]


def walk(subject, seed, steps=20, near=()):
    drawer = Drawer(subject, "cuda", random.Random(seed), near)
    cases = [drawer.new()]
    while len(cases) < steps:
        cases.append(drawer.beside(cases[-1]))
    return cases


@pytest.mark.parametrize("kernel", SUBJECTS)
def test_each_case_fits_its_library_and_is_a_program(kernel):
    subject = SUBJECTS[kernel]
    for case in (case for seed in range(10) for case in walk(subject, seed, 10)):
        assert fit(case, subject) == case == Case.of(json.loads(json.dumps(case.fields())))
        ast.parse(subject.imports + "\n" + program.inputs(case, "cuda") + program.run(case, subject))


def test_a_seed_draws_the_same_cases():
    assert walk(ATTN, 1) == walk(ATTN, 1) != walk(ATTN, 2)


def test_a_library_that_compiles_mostly_gets_the_kernel_that_it_has():
    def changes_of_kind(kernel):
        kinds = [(x.dtype, x.dim, x.layout, x.right) for x in walk(SUBJECTS[kernel], 0, 400)]
        return sum(kinds[i] != kinds[i + 1] for i in range(399))

    assert 0 < 4 * changes_of_kind("fa4") < changes_of_kind("fa3")


def test_a_search_near_a_recorded_call_keeps_its_kind():
    recorded = Case(batch=4, heads=32, kv_heads=8, queries=(4096,), keys=(4096,), right=0, backward=True)
    cases = walk(ATTN, 0, 200, [recorded])
    assert {(x.dtype, x.heads, x.kv_heads, x.dim, x.right, x.backward) for x in cases} == {
        ("bfloat16", 32, 8, 64, 0, True)
    }
    assert all(x.queries == x.keys and x.keys[0] <= 4097 for x in cases)
    assert len({x.keys for x in cases}) > 10


def test_only_a_broadcast_lets_two_elements_share_memory():
    plain = Case(batch=2, heads=3, kv_heads=3, dim=4, queries=(5,))
    for how in ("", *strides.ORDERS, *strides.GAPS, *strides.UNALIGNED, *strides.FAR, *strides.BROADCASTS):
        case = plain.but(strides={"q": how})
        places = {0}
        for size, step in zip(case.shape("q"), strides.place(case, "q")[0], strict=True):
            places = {place + index * step for place in places for index in range(size)}
        assert (len(places) < math.prod(case.shape("q"))) == (how in strides.BROADCASTS)
        assert max(places) >= strides.FAR.get(how, 0)


def test_the_large_cases_cross_each_limit_and_most_fit_one_gpu():
    crossed, needs = set(), []
    for turn in range(110):
        drawer = Drawer(ATTN, "cuda", random.Random(turn))
        case = extremes.grown(drawer.new(), drawer, turn, extremes.Limits())
        crossed |= {name for name in traits(case) if "2^31" in name or "65,535" in name}
        needs.append(need(case))
    assert crossed >= {
        *("over 2^31 elements in q", "over 2^31 elements in k", "over 2^31 scores", "strides past 2^31"),
        *("over 65,535 sequences", "over 65,535 heads"),
    }
    assert sorted(needs)[80] < 40e9


def test_shrinking_keeps_only_what_a_fault_needs():
    def fails(calls):
        return bool(calls.case.softcap and calls.case.group > 1 and calls.case.keys[0] % 128 == 65)

    large = Case(batch=5, heads=24, kv_heads=3, dim=96, value_dim=96, queries=(700,), keys=(1089,))
    large = large.but(dtype="float16", right=0, softcap=15.0, values="sink token", strides={"q": "fused"})
    calls = shrink.smallest(shrink.plainest(Calls(large), ATTN, fails), ATTN, fails)
    assert calls.case == Case(heads=2, dim=64, queries=(8,), keys=(65,), softcap=15.0)
    assert list(traits(calls.case)) == ["softcap", "grouped heads"]


def test_a_pair_shrinks_together_and_keeps_its_difference():
    def fails(calls):
        return calls.differences == ["dout's strides"]

    case = Case(batch=4, queries=(300,), keys=(300,), right=0, backward=True, strides={"k": "fused"})
    pair = Calls(case, (case.but(strides={"k": "fused", "dout": "heads first"}),))
    small = shrink.smallest(shrink.plainest(pair, ATTN, fails), ATTN, fails)
    assert small.case == Case(queries=(8,), keys=(8,), backward=True)
    assert small.earlier == (small.case.but(strides={"dout": "heads first"}),)


@pytest.mark.parametrize("fault", known.faults().values(), ids=known.faults())
def test_a_known_fault_s_case_is_valid_and_has_what_the_fault_needs(fault):
    calls = fault.calls
    for kernel in fault.kernels + fault.on_a_cpu:
        assert all(fit(case, SUBJECTS[kernel]) == case for case in (calls.case, *calls.earlier))
    assert any(traits(calls.case).keys() >= set(needs) for needs in fault.needs)


def test_a_fault_at_the_end_of_a_search_is_kept_and_says_that_it_was_not_narrowed_down():
    def no_time(calls, anew):
        raise OutOfTime

    causes, crash = Causes(ATTN), Outcome(status="fault", fault=Fault(symptom="crash", detail=""))
    with pytest.raises(OutOfTime):
        causes.add(Case(right=0), crash, [], no_time)
    assert [each.finding().title for each in causes.all] == ["crash with causal, too late to narrow down"]
