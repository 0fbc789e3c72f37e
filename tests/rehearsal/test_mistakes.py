"""A rehearsal can fail."""

import pytest

from rehearsal.jobs import MATRIX, Job, rehearse


@pytest.mark.parametrize(
    ("subject", "objection"),
    [
        ("test_falls_back would fail", "it must call fa4, and did not"),
        ("test_is_declined would fail", "needs its packed graph"),
        ("test_expects_a_refusal_in_vain would fail", "fa4 now takes causal masks"),
        ("test_asks_fa4_for_too_much would fail", "deterministic backward not supported on SM 12.0"),
        ("test_asks_cudnn_for_too_much would fail", "cudnnGraphNotSupportedError"),
        ("test_skips would be left out", "not in allowed_skips: too slow"),
        ("1 would pass", "min_passed"),
        ("1 passing tests would call fa4", "min_calling"),
        ("no passing test", "fa4 backward"),
    ],
)
def test_is_objected_to(subject, objection):
    outcome = rehearse(Job("l3_fa4", 120), "tests/rehearsal/mistakes.py")
    objections = list(outcome.objections(MATRIX, MATRIX.suites["l3_fa4"]))
    assert any(subject in each and objection in each for each in objections), objections
