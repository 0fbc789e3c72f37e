"""What a backend does not list is refused, and what it cannot index is never launched."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attn
from attn.backends import BACKENDS
from attn.backends.base import Backend, Capacity
from attn.execution.splitting import split
from attn.spec.call import Call, Extent, Gpu, Offsets
from attn.spec.operands import Operands
from attn.spec.options import Options
from support.cases import BY_NAME

CALL = BY_NAME["full"].call("cuda:0", Gpu("test", (9, 0)))


class ListsNothing(Backend):
    name = "mine"

    def installed_version(self):
        return "1"

    def limits(self, call):
        return iter(())

    def forward(self, q, k, v, call, offsets):
        return BACKENDS["math"].forward(q, k, v, call, offsets)

    def backward(self, dout, q, k, v, saved, call, offsets):
        return BACKENDS["math"].backward(dout, q, k, v, saved, call, offsets)


def test_every_option_reaches_the_backends_and_every_listed_feature_exists():
    assert set(Options._fields) <= set(Call._fields)
    for backend in BACKENDS.values():
        assert backend.features <= {*Options._fields, *Operands._fields[3:]}


@pytest.mark.parametrize("name", BACKENDS)
def test_a_tensor_that_no_backend_lists_is_refused_by_all(name):
    call = CALL._replace(needs_grad=False, extent=Extent.dense(2, 1, 512)) if name == "triton" else CALL
    assert BACKENDS[name].general_refusals(call) == []
    assert BACKENDS[name].general_refusals(call._replace(optional=("novelty",))) == ["takes no novelty"]


def test_an_option_that_is_not_listed_is_refused():
    reasons = ListsNothing().refusals(CALL._replace(dropout_p=0.1, softcap=2.0, num_splits=2))
    assert reasons == ["has no dropout", "has no softcap", "takes no num_splits"]


def test_a_backend_that_lists_nothing_serves_caches_and_the_lses_gradient(monkeypatch):
    monkeypatch.setitem(BACKENDS, "mine", ListsNothing())
    q, k = torch.randn(2, 1, 2, 8), torch.randn(2, 5, 2, 8)

    def results(backend):
        cached = attn.attention(q, k, k, seqlens_kv=[2, 5], backend=backend)
        x = k.clone().requires_grad_()
        _, lse = attn.attention(x, x, x, return_lse=True, lse_grad=True, backend=backend)
        return cached, torch.autograd.grad(lse.sum(), x)

    torch.testing.assert_close(results("mine"), results("math"))


@pytest.mark.parametrize("name", ["fa2", "fa3", "fa4", "cudnn", "sdpa"])
@pytest.mark.parametrize(
    ("extent", "heads"),
    [(Extent.dense(1040, 2048, 64), 8), (Extent.dense(66_000, 4, 4), 1), (Extent.dense(1, 2**20, 2**20), 32)],
)
def test_no_launch_passes_32_bit_indexes_or_the_grid(name, extent, heads):
    call = CALL._replace(extent=extent, heads_q=heads, heads_kv=heads, dim_qk=128, dim_v=128)
    assert BACKENDS[name].general_refusals(call) == []
    sizes = [
        (part.call.extent.batch, part.call.heads_q)
        for part in split(BACKENDS[name].capacity(call), call, None)
    ]
    assert sum(batch * its_heads for batch, its_heads in sizes) == extent.batch * heads
    assert all(batch < 2**16 and batch * its_heads * extent.max_q * 128 < 2**31 for batch, its_heads in sizes)


def test_a_head_that_cannot_be_indexed_is_declined():
    call = CALL._replace(extent=Extent.dense(1, 8, 2**25))
    assert [name for name, each in BACKENDS.items() if not each.general_refusals(call)] == ["math"]


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=7),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(1, 5),
)
def test_parts_cover_each_token_and_head_once_with_its_own_keys(lengths, heads_kv, group, most):
    cu = [0, *torch.tensor(lengths).cumsum(0).tolist()]
    offsets = Offsets.from_host(cu, cu, torch.device("cpu"))
    sizes = {"heads_q": heads_kv * group, "heads_kv": heads_kv}
    call = CALL._replace(device=torch.device("cpu"), extent=offsets.extent, needs_grad=False, **sizes)
    seen = torch.zeros(cu[-1], heads_kv * group, 1)
    for part in split(Capacity(most, most, elements=64 * 9 * most), call, offsets):
        part.of_queries(seen).add_(1)
        its_group = part.call.heads_q // part.call.heads_kv
        for place, head in enumerate(range(heads_kv * group)[part.heads_q]):
            assert part.heads_kv.start + place // its_group == head // group
    assert seen.eq(1).all()
