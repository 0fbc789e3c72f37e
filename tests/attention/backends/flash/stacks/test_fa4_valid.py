import subprocess
import sys

import attn
from attn.backends.flash import fa4_rules

STACK = tuple(fa4_rules.TESTED.values())


def test_it_is_usable_and_chosen_on_blackwell(qkv_on_b200):
    assert attn.status()["fa4"] == attn.Status(True, STACK[0])
    assert attn.explain(*qkv_on_b200).backend == "fa4"


def test_its_namespace_package_is_not_taken_for_fa2():
    assert attn.status()["fa2"] == attn.Status(False, None, "not installed")


def test_flags_and_head_dimensions_still_rule_it_out(qkv_on_b200, monkeypatch):
    wide = [x.new_empty(2, 256, 4, 160) for x in qkv_on_b200]
    assert "(160, 160)" in attn.explain(*wide, backend="fa4").rejected["fa4"][0]
    monkeypatch.setenv("NVTE_FLASH_ATTN_V4", "0")
    assert "NVTE_FLASH_ATTN_V4" in attn.explain(*qkv_on_b200).rejected["fa4"][0]


def test_a_call_that_cannot_use_it_does_not_import_it():
    script = (
        "import sys, torch, attn; x = torch.ones(1, 2, 1, 8); attn.attention(x, x, x); "
        "print(sorted({'flash_attn', 'cutlass', 'quack'} & set(sys.modules)), torch.cuda.is_initialized())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[] False"
