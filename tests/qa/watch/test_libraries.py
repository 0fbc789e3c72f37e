"""Libraries that load their kernels in ways of their own, as stand-ins that take no tensor."""

import json
import subprocess
import sys

import pytest
from ci_project import attn_qa, write_files

BY_PATH = """
import importlib.util, sys
def load(name, file):
    spec = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
"""
FILES = {
    "by_path.py": BY_PATH,
    "build/__init__.py": "from .interface import flash_attn_func",
    "build/interface.py": "def _flash_attn_fwd(): pass\ndef flash_attn_func(): _flash_attn_fwd()",
    "extension.py": "def fused_attn_fwd(): pass",
    "transformer_engine/pytorch/__init__.py": "import by_path\n"
    "by_path.load('transformer_engine_torch', 'extension.py')",
    "transformer_engine/pytorch/cpp_extensions/fused_attn.py": "import transformer_engine_torch as tex",
    "flashinfer/decode.py": """
import functools
class BatchDecodeWithPagedKVCacheWrapper:
    def run(self, return_lse=False): return return_lse
    run_return_lse = functools.partialmethod(run, return_lse=True)
""",
    "job.py": """import by_path, flashinfer.decode
from transformer_engine.pytorch.cpp_extensions.fused_attn import tex
by_path.load("_flash_attn4_cuda_747528a", "build/__init__.py").flash_attn_func()
tex.fused_attn_fwd()
assert flashinfer.decode.BatchDecodeWithPagedKVCacheWrapper().run_return_lse()
""",
}


def test_the_hubs_fa4_transformer_engine_and_flashinfer_are_seen_with_their_callers(tmp_path):
    write_files(tmp_path, FILES)
    options = ["--forbid", "fa4", "--json", "report.json", "--", sys.executable, "job.py"]
    subprocess.run([sys.executable, "-m", "attn_qa", "run", *options], cwd=tmp_path, capture_output=True)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["exit_status"], report["problems"]) == (0, ["fa4 is forbidden, and it ran"])
    assert {kernel["kernel"]: kernel["called_from"] for kernel in report["kernels"]} == {
        "fa4": ["build/interface.py:2"],
        "te": ["job.py:4"],
        "flashinfer": ["job.py:5"],
    }


@pytest.mark.parametrize(
    ("reader", "message"),
    [
        ("pkg:attend", "expected KERNEL=module:function"),
        ("pkg:attend=readers.py", "expected KERNEL=module:function"),
        ("fa3=readers:mine", "fa3 is built in"),
        ("mine=readers:mine", "no kernel is named mine"),
    ],
)
def test_a_bad_reader_is_refused_before_the_job_runs(capsys, monkeypatch, tmp_path, reader, message):
    monkeypatch.chdir(tmp_path)
    output = attn_qa(capsys, "run", "--reader", reader, "--", "touch", "ran")
    assert (output.code, message in output.text, (tmp_path / "ran").exists()) == (1, True, False)


def test_a_watched_classmethod_still_gets_its_subclass(tmp_path):
    classes = "class Base:\n    @classmethod\n    def attend(cls): return cls\nclass Sub(Base): pass"
    write_files(tmp_path, {"mine.py": classes, "job.py": "from mine import Sub\nassert Sub.attend() is Sub"})
    command = [
        sys.executable,
        "-m",
        "attn_qa",
        "run",
        "--expect",
        "mine:Base.attend",
        "--",
        sys.executable,
        "job.py",
    ]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0
