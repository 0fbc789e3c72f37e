import pytest

import attn

STACK = ("4.0.0b11", "4.9.0", "0.6.5")


def test_the_rule_refuses_it(attend_on_cpu):
    status = attn.status()["fa4"]
    assert (status.usable, status.version, status.cause) == (False, "4.0.0b11", None)
    assert "needs nvidia-cutlass-dsl<4.6, found nvidia-cutlass-dsl 4.9.0" in status.reason
    attend_on_cpu()


def test_with_no_rule_the_real_attribute_error_is_kept(without_rules, attend_on_cpu):
    status = attn.status()["fa4"]
    assert not status.usable
    assert isinstance(status.cause, AttributeError)
    for fact in ("flash-attn-4 4.0.0b11", "nvidia-cutlass-dsl 4.9.0", "has no attribute 'ThrMma'"):
        assert fact in status.reason
    attend_on_cpu()


def test_forcing_it_raises_from_that_error(without_rules, qkv_on_b200):
    with pytest.raises(attn.BackendError, match="ThrMma") as raised:
        attn.attention(*qkv_on_b200, backend="fa4")
    assert isinstance(raised.value.__cause__, AttributeError)
