"""On Blackwell, an FA4 beta declines what its source gets wrong, so that another backend runs."""

import dataclasses

import pytest

from attn.backends import BACKENDS
from attn.backends.flash import fa4_rules
from attn.selection import dispatch
from attn.spec.call import Gpu
from support import stand_ins
from support.cases import BY_NAME

WIDE = {"dims": (256, 256)}
# The case, what is changed in it, whether it trains, and the first beta that serves it.
FAULTS = [
    ("causal", WIDE, False, 20),
    ("window", WIDE, False, 34),
    ("window", WIDE, True, 39),
    ("deterministic", WIDE, True, 34),
    ("two-splits", WIDE, False, 34),
    ("softcap", WIDE, False, 43),
    ("causal", {"dims": (128, 96)}, True, 43),
    ("gqa", {"dims": (128, 64)}, True, 43),
    ("causal", {"dims": (72, 72)}, True, 33),
]


@pytest.fixture
def install(site, monkeypatch):
    monkeypatch.setattr(fa4_rules, "RULES", ())  # which DSL suits a beta is another matter
    return lambda beta: site.fa4(f"4.0.0b{beta}", stand_ins.source("flash-attn-4", "4.0.0b43"))


def call_on(sm, name, changes, trains):
    call = dataclasses.replace(BY_NAME[name], **changes).call("cuda:0", Gpu("test", divmod(sm, 10)))
    return call._replace(needs_grad=trains)


@pytest.mark.parametrize("mended", [False, True])
@pytest.mark.parametrize(("name", "changes", "trains", "beta"), FAULTS)
def test_a_fault_is_declined_until_the_beta_that_mends_it(install, name, changes, trains, beta, mended):
    install(beta if mended else beta - 1)
    for sm in (100, 103, 110):
        reasons = BACKENDS["fa4"].refusals(call_on(sm, name, changes, trains))
        assert [reason.partition(",")[0] for reason in reasons] == [f"before 4.0.0b{beta}"] * (not mended)


def test_an_old_beta_keeps_what_it_gets_right(install):
    install(11)
    for call in (
        call_on(90, "window", WIDE, True),
        call_on(100, "window", {}, True),
        call_on(100, "narrow-value", {}, True),
        call_on(100, "causal", {"dims": (128, 96)}, False),
    ):
        assert BACKENDS["fa4"].refusals(call) == []


def test_another_backend_runs_instead(install, monkeypatch):
    install(33)
    monkeypatch.setenv("ATTN_BACKENDS", "fa4,sdpa")
    assert dispatch.backend_for(call_on(100, "causal", WIDE, True)).name == "fa4"
    assert dispatch.backend_for(call_on(100, "window", WIDE, True)).name == "sdpa"
