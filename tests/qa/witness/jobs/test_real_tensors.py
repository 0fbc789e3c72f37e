"""The witness against real torch: fake tensors, operators, Triton, torch.compile, `kernels` and torchrun."""

import json

# Registers operators as FA3's extension does, with a CPU kernel.
EXTENSION = """
import torch
library = torch.library.Library({namespace!r}, "DEF")
for name in ("fwd", "bwd"):
    library.define(f"{{name}}(Tensor q) -> Tensor")
    library.impl(name, lambda q: q * 2, "CPU")
    library.impl(name, torch.empty_like, "Meta")
"""
TRITON = """
import triton, triton.language as tl
@triton.jit
def double(values):
    tl.store(values, tl.load(values) * 2)
def halve(values):
    return values / 2
"""
CASES = """
import os
os.environ["TRITON_INTERPRET"] = "1"
import pytest, torch, flash_attn_3._C, mine
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
operators = torch.ops.flash_attn_3

@torch.library.custom_op("flash_attn_3::_flash_attn_forward", mutates_args=())
def forward(q: torch.Tensor) -> torch.Tensor:
    return operators.fwd(q)
forward.register_fake(lambda q: torch.empty_like(q))
q = torch.ones(2)
heads = torch.ones(1, 2, 4, 8, requires_grad=True)

def test_eager(): operators.fwd(q); operators.bwd(q=q)
def test_overload(): operators.fwd.default(q)
def test_meta(): operators.fwd(q.to("meta")); sdpa(*[heads.to("meta")] * 3)
def test_empty(): operators.fwd(q[:0])
def test_fake():
    with FakeTensorMode():
        fake = torch.ones(2)
        operators.fwd(fake)
    operators.fwd(fake)
def test_compiled():
    compiled = torch.compile(lambda q: mine.halve(forward(q)) + 1, fullgraph=True, backend="aot_eager")
    assert compiled(q).tolist() == compiled(q).tolist() == [2, 2]
def test_triton():
    values = q.clone()
    mine.double[(1,)](values)
    assert mine.halve(values).tolist() == [1, 0.5]
def test_flash(): sdpa(heads, heads, heads).sum().backward()
def test_math():
    with sdpa_kernel(SDPBackend.MATH):
        sdpa(heads, heads, heads).sum().backward()
        with torch.inference_mode():
            sdpa(heads, heads, heads)
def test_activated():
    # As torch.nn.attention.activate_flash_attention_impl does it on a GPU.
    def replacement(q, k, v, *args, **kwargs):
        return operators.fwd(q), q[..., 0]
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_flash_attention_for_cpu", replacement, "CPU")
        assert sdpa(heads, heads, heads).mean() == 2
"""


def counts(report):
    """Forward and backward calls, and the tests that made them, by kernel."""
    return {
        kernel["kernel"]: (
            *(
                sum(each["calls"] for each in kernel["calls"] if each["direction"] == way)
                for way in ("forward", "backward")
            ),
            {test.partition("::test_")[2] for test in kernel["tests"]},
        )
        for kernel in report["kernels"]
    }


def test_only_calls_that_ran_on_real_tensors_count(witnessed):
    files = {
        "flash_attn_3/_C.py": EXTENSION.format(namespace="flash_attn_3"),
        "mine.py": TRITON,
        "test_cases.py": CASES,
        "script.py": "import pytest; raise SystemExit(pytest.main(['test_cases.py']))",
    }
    done, report = witnessed(files, "--expect", "mine:double", "--expect", "mine:halve", "--forbid", "math")
    assert counts(report) == {
        "fa3": (5, 1, {"eager", "overload", "compiled", "activated"}),
        "flash": (1, 1, {"flash"}),
        "math": (2, 0, {"math"}),
        "mine:double": (1, 0, {"triton"}),
        "mine:halve": (1, 0, {"triton"}),
    }
    assert (done.returncode, report["problems"]) == (
        1,
        ["math is forbidden, and it ran in test_cases.py::test_math"],
    )


def test_a_build_that_the_kernels_package_loads_is_named_with_its_revision(witnessed):
    revision, namespace = "48fe103" + "0" * 33, "_flash_attn3_48fe103_dirty"
    snapshot = f"hub/models--kernels-community--flash-attn3/snapshots/{revision}"
    metadata = {"name": "flash-attn3", "id": namespace, "version": 1, "license": "MIT", "python-depends": []}
    build = {
        "__init__.py": "from ._ops import ops",
        "_ops.py": f"import torch\nfrom . import {namespace}\nops = torch.ops.{namespace}",
        f"{namespace}.py": EXTENSION.format(namespace=namespace),
        "metadata.json": json.dumps(metadata | {"backend": {"type": "cpu"}}),
    }
    files = {f"{snapshot}/build/torch-cpu/{name}": text for name, text in build.items()}
    files["script.py"] = f"""
        import kernels, pathlib, torch
        kernels.get_local_kernel(pathlib.Path({snapshot!r}).absolute(), backend="cpu").ops.fwd(torch.ones(2))
    """
    done, report = witnessed(files, "--expect", "fa3")
    (kernel,) = report["kernels"]
    assert (done.returncode, kernel["source"], kernel["version"]) == (
        0,
        "kernels: kernels-community/flash-attn3",
        revision[:12],
    )


def test_a_wrong_answer_in_one_rank_of_torchrun_names_its_line(witnessed):
    files = {
        "train.py": """\
            import os, torch
            def off(q, k, v, *args, **kwargs):
                scores = q @ k.mT / 8**0.5
                return (scores * 1.03).softmax(-1) @ v, scores.logsumexp(-1)
            library = torch.library.Library("aten", "IMPL")
            if os.environ["RANK"] == "1":
                library.impl("_scaled_dot_product_flash_attention_for_cpu", off, "CPU")
            torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, 16, 8))
        """,
        "script.py": """
            import socket
            from torch.distributed.run import main
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            main(["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "train.py"])
        """,
    }
    done, report = witnessed(files, "--expect", "flash", "--verify")
    (kernel,), (wrong,) = report["kernels"], report["wrong_answers"]
    assert [(each["rank"], each["calls"]) for each in kernel["calls"]] == [(0, 1), (1, 1)]
    assert (kernel["verification"]["verified"], kernel["verification"]["wrong"]) == (1, 1)
    assert (done.returncode, wrong["rank"], wrong["line"].rpartition("/")[2]) == (1, 1, "train.py:8")
    assert "wrong answer from flash" in done.stderr


def test_a_spawned_rank_that_calls_nothing_is_known_though_it_inherits_a_pods_rank(witnessed, monkeypatch):
    script = """
        import os, torch
        def train(rank):
            store = f"file://{os.getcwd()}/store"
            torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
            if rank == 0:
                torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, 16, 8))
            torch.distributed.barrier()
        torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
    """
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)
    _, report = witnessed({"script.py": script}, "--expect", "flash")
    assert report["problems"] == ["expected flash, and it was not witnessed in rank 1 of 2"]
