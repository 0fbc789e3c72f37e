import json
import subprocess
import sys

import pytest

import attn

STACK = ("4.0.0b24", "4.5.3", "0.5.0")


def test_it_is_refused_before_any_import(monkeypatch, attend_on_cpu):
    monkeypatch.delitem(sys.modules, "flash_attn.cute.interface", raising=False)
    status = attn.status()["fa4"]
    assert (status.usable, status.version) == (False, "4.0.0b24")
    assert "needs nvidia-cutlass-dsl>=4.6.2, found nvidia-cutlass-dsl 4.5.3" in status.reason
    assert "flash_attn.cute.interface" not in sys.modules
    attend_on_cpu()


def test_forcing_it_raises_the_rule(qkv_on_b200):
    with pytest.raises(attn.BackendError, match=r"needs nvidia-cutlass-dsl>=4\.6\.2"):
        attn.attention(*qkv_on_b200, backend="fa4")


def test_a_stack_that_imports_and_cannot_compile_is_reported_at_its_first_call(without_rules, qkv_on_b200):
    assert attn.status()["fa4"].usable
    with pytest.raises(attn.BackendError, match="imports but cannot compile") as raised:
        attn.attention(*qkv_on_b200, causal=True, backend="fa4")
    for fact in ("flash-attn-4 4.0.0b24", "nvidia-cutlass-dsl 4.5.3", "quack-kernels 0.5.0", "fmax()"):
        assert fact in str(raised.value)
    assert isinstance(raised.value.__cause__, TypeError)

    status = attn.status()["fa4"]
    assert not status.usable
    assert status.cause is raised.value.__cause__
    assert attn.explain(*qkv_on_b200, causal=True).rejected["fa4"] == [status.reason]


def test_the_doctor_names_the_rule_and_the_utils_that_this_dsl_exposes(tmp_path):
    (tmp_path / "tests" / "utils").mkdir(parents=True)
    (tmp_path / "tests" / "utils" / "helper.py").write_text("")
    done = subprocess.run(
        [sys.executable, "-m", "attn", "doctor", "--json"], cwd=tmp_path, capture_output=True
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["generations"]["fa4"]["state"]) == (1, "broken")
    versions, utils = report["findings"]
    assert (versions["kind"], utils["kind"]) == ("incompatible-versions", "shadowed-utils")
    assert "importing nvidia-cutlass-dsl 4.5.3 exposes" in utils["message"]
    assert utils["repair"] == [f"touch {tmp_path}/tests/utils/__init__.py"]
