import traceback

import attn
from attn.backends.flash import fa4_rules

STACK = tuple(fa4_rules.TESTED.values())


def test_a_nested_dependency_that_fails_makes_fa4_broken_and_not_absent(attend_on_cpu):
    status = attn.status()["fa4"]
    assert (status.usable, status.version) == (False, STACK[0])
    assert "installed but broken" in status.reason
    assert str(status.cause) in status.reason
    files = [frame.filename for frame in traceback.extract_tb(status.cause.__traceback__)]
    assert any("/flash_attn/cute/" in file for file in files)
    assert "/cutlass/" in files[-1]
    attend_on_cpu()


def test_selection_passes_over_it_with_the_reason(qkv_on_b200):
    explanation = attn.explain(*qkv_on_b200)
    assert explanation.backend not in ("fa4", None)
    assert explanation.rejected["fa4"] == [attn.status()["fa4"].reason]
