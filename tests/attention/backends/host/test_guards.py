"""Absent, broken and cut-down installations, staged."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

import attn
from attn.backends import BACKENDS
from attn.backends.flash.cache import CANNOT_MEND
from attn.selection import dispatch
from attn.spec.call import Gpu
from support import stand_ins
from support.cases import BY_NAME

HOPPER = Gpu("test", (9, 0))
CAUSAL = BY_NAME["causal"].call("cuda:0", HOPPER)


def test_import_loads_no_kernel_library_and_leaves_cuda_alone(site):
    site.fa2(files={"flash_attn/__init__.py": "raise SystemExit('imported FA2')"})
    site.fa4(interface="raise SystemExit('imported FA4')")
    script = (
        "import sys, attn\n"
        "assert 'torch' not in sys.modules\n"
        "import torch\n"
        "attn.attention(*torch.ones(3, 1, 4, 2, 8))\n"
        "assert not {'flash_attn', 'cudnn', 'cutlass', 'triton'} & set(sys.modules)\n"
        "assert not torch.cuda.is_initialized()\n"
    )
    subprocess.run(
        [sys.executable, "-c", script], check=True, env={**os.environ, "PYTHONPATH": str(site.folder)}
    )


@pytest.mark.parametrize("name", ["fa2", "fa3", "fa4"])
def test_an_absent_generation(site, name):
    assert attn.status()[name] == attn.Status(False, None, "not installed")
    with pytest.raises(attn.BackendError, match=f"{name}: not installed"):
        dispatch.backend_for(CAUSAL, name)


def test_an_extension_built_for_another_torch(site):
    site.fa2(
        version="2.8.0.post2",
        files={"flash_attn_2_cuda.py": "raise ImportError('undefined symbol: _ZN3c10')"},
    )
    status = attn.status()["fa2"]
    assert (status.usable, status.version) == (False, "2.8.0.post2")
    for part in ("installed but broken", "undefined symbol: _ZN3c10", "2.8.0.post2", torch.__version__):
        assert part in status.reason
    with pytest.raises(attn.BackendError, match="undefined symbol") as raised:
        dispatch.backend_for(CAUSAL, "fa2")
    assert isinstance(raised.value.__cause__, ImportError)


def test_the_cute_folder_of_fa2_is_not_taken_for_fa4(site):
    site.fa2(files={"flash_attn/cute/__init__.py": "raise AttributeError('ThrMma')"})
    site.install("nvidia-cutlass-dsl", "4.6.0")
    assert attn.status()["fa4"] == attn.Status(False, None, "not installed")
    assert attn.status()["fa2"].usable
    assert "flash_attn.cute" not in sys.modules


@pytest.mark.parametrize(
    "error", ["AttributeError", "OSError", "RuntimeError", "SystemExit", "ModuleNotFoundError"]
)
def test_any_failure_of_fa4s_import_is_kept_as_its_cause(site, error):
    site.fa4(interface=f"raise {error}('from deep inside')")
    status = attn.status()["fa4"]
    assert type(status.cause).__name__ == error
    assert f"{error}: from deep inside" in status.reason
    assert "nvidia-cutlass-dsl 4.9.0, quack-kernels 0.6.5" in status.reason


def test_a_nested_failure_in_fa3_is_not_taken_for_the_other_layout(site):
    site.fa3(nested=True)
    (site.folder / "flash_attn_3/flash_attn_interface.py").write_text("import flash_attn_3._C")
    assert "No module named 'flash_attn_3._C'" in attn.status()["fa3"].reason


def test_fa4_overwritten_by_fa2_is_refused_although_it_imports(site):
    site.fa4()
    site.fa2()
    record = next(site.folder.glob("flash_attn_4-*")) / "RECORD"
    record.write_text("flash_attn/cute/interface.py,sha256=the-hash-of-another-file,1\n")
    assert (
        "flash-attn 2.8.3 has overwritten the files of flash-attn-4 4.0.0b43" in attn.status()["fa4"].reason
    )


@pytest.mark.parametrize(("error", "usable_after"), [("TypeError", False), ("AssertionError", True)])
def test_fa4_that_cannot_compile_is_reported_at_its_first_call(cpu_site, error, usable_after):
    whole = stand_ins.source("flash-attn-4", "4.0.0b43")
    cpu_site.fa4(interface=f"{whole}\ndef kernel(*_):\n    raise {error}('fmax() is missing b')")
    q = torch.ones(1, 4, 2, 8)
    with pytest.raises(attn.BackendError, match=r"quack-kernels 0.6.5 imports but cannot compile.*fmax"):
        attn.attention(q, q, q, backend="fa4")
    assert attn.status()["fa4"].usable == usable_after
    with pytest.raises(attn.BackendError, match="fmax"):
        attn.attention(q, q, q, backend="fa4")


@pytest.mark.parametrize("version", ["2.8.3+local", "2.8.3.post2", "2.6.0"])
def test_local_and_post_releases_are_in_range(site, version):
    site.fa2(version=version)
    assert attn.status()["fa2"] == attn.Status(True, version)


def test_a_newer_fa2_warns_once_and_cannot_be_forced(site, monkeypatch):
    site.fa2(version="2.8.4+local")
    monkeypatch.setenv("ATTN_BACKENDS", "fa2,sdpa")
    with pytest.warns(attn.FallbackWarning, match=r"2\.8\.4\+local is outside the supported range"):
        assert dispatch.backend_for(CAUSAL._replace(gpu=Gpu("test", (8, 0)))).name == "sdpa"
    with warnings.catch_warnings(action="error"):
        dispatch.backend_for(BY_NAME["full"].call("cuda:0", Gpu("test", (8, 0))))
    with pytest.raises(attn.BackendError, match=r"2\.8\.4\+local"):
        dispatch.backend_for(CAUSAL, "fa2")


@pytest.mark.parametrize(
    ("flags", "case", "lacks"),
    [
        (["FP16"], "float16", "float16"),
        (["LOCAL"], "window", "windows"),
        (["SOFTCAP"], "softcap", "softcap"),
        (["VARLEN"], "packed", "packed input"),
        (["SPLIT"], "two-splits", "num_splits above 1"),
        (["BACKWARD"], "full", "backward"),
        (["HDIM256"], "dim-256", "head dimension 256"),
        (["HDIMDIFF192"], "narrow-value", "unequal key and value dimensions"),
        (["HDIM96"], "dim-96", None),
        (["SPLIT"], "one-split", None),
        (["LOCAL", "SOFTCAP", "FP16"], "causal", None),
    ],
)
def test_fa3_declines_what_its_build_left_out(site, flags, case, lacks):
    site.fa3(disabled=flags)
    expected = [f"not in this build: {lacks}"] if lacks else []
    assert BACKENDS["fa3"].refusals(BY_NAME[case].call("cuda:0", HOPPER)) == expected


def test_with_one_split_fa3_declines_a_cache_in_place(site):
    site.fa3(disabled=[])
    call = BY_NAME["one-split"].call("cuda:0", HOPPER)._replace(optional=("used_kv",), needs_grad=False)
    assert BACKENDS["fa3"].refusals(call) == [CANNOT_MEND]


@pytest.mark.parametrize("name", ["fa2", "fa3"])
def test_a_build_for_another_gpu_says_so_once_and_is_then_passed_over(cpu_site, monkeypatch, name):
    def launch(*_):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nAdvice.")

    monkeypatch.setattr(stand_ins, "kernel", launch)
    getattr(cpu_site, name)()
    q = torch.ones(1, 4, 2, 8)
    with pytest.raises(attn.BackendError, match=f"{name}: .* was not built for this GPU.*no kernel image"):
        attn.attention(q, q, q)
    torch.testing.assert_close(attn.attention(q, q, q), q)
    assert "no kernel image" in attn.explain(q, q, q).rejected[name][0]
