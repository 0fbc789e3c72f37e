"""`attn-qa run --reader`, around the docs' example and around a Triton kernel and an operator."""

from pathlib import Path

EXAMPLE = Path(__file__).parents[4] / "examples/own_kernel"
KERNELS = """
import os
os.environ["TRITON_INTERPRET"] = "1"
import torch, triton, triton.language as tl

@triton.jit
def attend(Q, K, V, Out, scale, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    weights = tl.exp(tl.dot(tl.load(Q + at), tl.trans(tl.load(K + at))) * scale)
    tl.store(Out + at, tl.dot(weights, tl.load(V + at)) / tl.sum(weights, 1)[:, None])

@torch.library.custom_op("mine::off", mutates_args=())
def off(q: torch.Tensor, scale: float = 0.25) -> torch.Tensor:
    return ((q @ q.mT * scale * 1.03).softmax(-1) @ q)
"""
READERS = """
def triton(arguments, result):
    q, k, v, out = (arguments[name] for name in ("Q", "K", "V", "Out"))
    return dict(q=q, k=k, v=v, out=out, qkv_format="bhsd", softmax_scale=arguments["scale"])
def operator(arguments, result):
    q = arguments["q"]
    return dict(q=q, k=q, v=q, out=result, qkv_format="bhsd", softmax_scale=arguments["scale"])
"""
CALLS = """
import kernels_of_mine
q, k, v, out = torch.randn(4, 1, 1, 16, 16)
kernels_of_mine.attend[(1,)](q, k, v, out, 0.3, N=16)
torch.ops.mine.off(q)
"""


def test_a_function_a_triton_kernel_and_an_operator(witnessed):
    files = {path.name: path.read_text() for path in EXAMPLE.glob("*.py")}
    files |= {
        "kernels_of_mine.py": KERNELS,
        "tests/readers.py": READERS,
        "script.py": files["job.py"] + CALLS,
    }
    readers = (
        "sliding:attend=readers:sliding",
        "kernels_of_mine:attend=tests.readers:triton",
        "mine::off=tests.readers:operator",
    )
    done, report = witnessed(files, *(f"--reader={reader}" for reader in readers))
    found = {each["kernel"]: each["verification"] for each in report["kernels"]}
    assert {name: (each["verified"], each["wrong"]) for name, each in found.items()} == {
        "sliding:attend": (1, 0),
        "kernels_of_mine:attend": (1, 0),
        "mine::off": (0, 1),
    }, done.stderr
    assert done.returncode == 1
