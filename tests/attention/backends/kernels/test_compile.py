"""torch.compile through the torch.library boundary."""

import dataclasses

import pytest
import torch

import attn
from attn import library
from support.cases import BY_NAME, Case
from support.target import DEVICE


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["causal", "window", "packed-cross", "padded", "gaps"])
def test_fullgraph(backend, build, name):
    problem = build(BY_NAME[name])
    problem.check(
        problem.run(torch.compile(attn.attention, fullgraph=True, backend="aot_eager"), backend=backend)
    )


def test_packed_offsets_under_inductor_equal_eager(backend, build):
    problem = build(Case("E1", (3, 5), layout="packed", causal=True))
    cu = torch.tensor([0, 3, 8], dtype=torch.int32, device=DEVICE)

    def layer(q, k, v, cu):
        return attn.attention(
            q, k, v, qkv_format="thd", causal=True, cu_seqlens_q=cu, max_seqlen_q=5, backend=backend
        )

    out = torch.compile(layer, fullgraph=True)(*problem.inputs, cu)
    assert torch.equal(out, layer(*problem.inputs, cu))
    problem.check(problem.result(out))


@pytest.mark.parametrize("layout", ["dense", "packed", "padded", "gaps"])
def test_one_graph_serves_every_shape(backend, build, layout):
    compiled = torch.compile(attn.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, length in ((3, 200), (4, 150), (5, 170)):
        lengths = (length,) * batch if layout == "dense" else tuple(range(length, length + batch))
        problem = build(Case("dynamic", lengths, layout=layout, causal=True))
        with torch.compiler.set_stance("default" if batch == 3 else "fail_on_recompile"):
            problem.check(problem.run(compiled, backend=backend))


def test_two_compiled_calls_draw_their_own_dropout(backend, build):
    problem = build(BY_NAME["full"], dropout_p=0.5)
    layer = attn.DotProductAttention(dropout_p=0.5, backend=backend)
    twice = torch.compile(
        lambda *inputs: (layer(*inputs), layer(*inputs)), fullgraph=True, backend="aot_eager_decomp_partition"
    )
    torch.manual_seed(0)
    first, second = twice(*problem.inputs)
    assert not torch.equal(first, second)
    torch.manual_seed(0)
    expected = problem.result(layer(*problem.inputs))
    torch.testing.assert_close(problem.result(first), expected)


@pytest.mark.parametrize("name", ["causal", "packed-causal"])
def test_opcheck(backend, build, name):
    problem = build(dataclasses.replace(BY_NAME[name], lengths_q=(200, 200)))
    cu = torch.tensor([0, 200, 400], dtype=torch.int32, device=DEVICE) if problem.q.dim() == 3 else None
    rest = (cu, cu, 200, 200, None, 0, None, 0.0, 0.0, None, False, True, backend)
    torch.library.opcheck(library.forward, (None, *problem.inputs, *rest))
    inputs = [x.detach() for x in problem.inputs]
    torch.library.opcheck(
        library.backward, (problem.dout, *library.forward(None, *inputs, *rest), *inputs, *rest)
    )
