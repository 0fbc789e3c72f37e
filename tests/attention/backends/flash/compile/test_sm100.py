"""The kernels that l3_fa4 needs on a B200 compile, for the arguments that the adapter passes. None runs."""

import itertools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from attn.backends import BACKENDS
from attn.spec.call import Extent, Gpu, Offsets, lse_shape
from support.cases import CASES

pytestmark = pytest.mark.filterwarnings("ignore:.* is deprecated")

FA4 = BACKENDS["fa4"]
CALLS = {case.name: case.call("cuda:0", Gpu("NVIDIA B200", (10, 0))) for case in CASES}
TOKENS = {case.name: tuple(map(sum, case.sides)) for case in CASES}


def kinds(call):
    """What makes FA4 generate other code."""
    mask = "causal" if call.causal else "window" if call.windowed else "full"
    grouping = "mha" if call.heads_q == call.heads_kv else "mqa" if call.heads_kv == 1 else "gqa"
    return {
        ("mask", mask, call.extent.packed),
        ("bounded sides", call.left is not None, call.right is not None),
        ("heads", grouping, call.extent.packed),
        ("decode", call.extent.max_q == 1),
        ("dims", call.dim_qk, call.dim_v),
        ("dtype", call.dtype),
        ("softcap", bool(call.softcap)),
        ("deterministic", call.deterministic),
        ("split", (call.num_splits or 1) > 1),
    }


def covering_cases():
    """Few cases that hold every kind between them, since each takes about ten seconds to compile."""
    wanted = set().union(*map(kinds, CALLS.values()))
    while wanted:
        name = max(CALLS, key=lambda name: len(kinds(CALLS[name]) & wanted))
        wanted -= kinds(CALLS[name])
        yield name


def watch_compiles(monkeypatch, functions, compiler):
    """Empty the functions' kernel caches, and list each kernel that then goes through `compiler`."""
    kernels = []

    def compile_and_note(kernel, *arguments, **options):
        compiled = compiler(kernel, *arguments, **options)
        kernels.append(type(kernel).__name__)
        return compiled

    for function in functions:
        assert type(function.compile_cache).__name__ != "JITPersistentCache", "the disk cache is on"
        monkeypatch.setattr(function, "compile_cache", type(function.compile_cache)())
    monkeypatch.setattr("cutlass.cute.compile", compile_and_note)
    return kernels


def forward_and_backward(name, kernels):
    call = CALLS[name]
    extent = call.extent
    assert FA4.refusals(call) == []

    def empty(*shape, dtype=call.dtype):
        return torch.empty(shape, dtype=dtype, device=call.device)

    with FakeTensorMode():
        if extent.packed:
            queries, keys = ((tokens,) for tokens in TOKENS[name])
            cu_q, cu_kv = (empty(extent.batch + 1, dtype=torch.int32) for _ in range(2))
            offsets = Offsets(cu_q, cu_kv, None, None, extent)
        else:
            queries, keys, offsets = (extent.batch, extent.max_q), (extent.batch, extent.max_kv), None
        q = empty(*queries, call.heads_q, call.dim_qk)
        k, v = empty(*keys, call.heads_kv, call.dim_qk), empty(*keys, call.heads_kv, call.dim_v)

        out, lse, _ = saved = FA4.forward(q, k, v, call, offsets)
        assert any("Forward" in kernel and "Sm100" in kernel for kernel in kernels), kernels
        assert (out.shape, out.dtype) == ((*queries, call.heads_q, call.dim_v), call.dtype)
        assert (lse.shape, lse.dtype) == (lse_shape(q), torch.float32)

        gradients = FA4.backward(empty(*out.shape), q, k, v, saved, call, offsets)
        assert any("Backward" in kernel and "Sm100" in kernel for kernel in kernels), kernels
        assert [(x.shape, x.dtype) for x in gradients] == [(x.shape, x.dtype) for x in (q, k, v)]


@pytest.mark.parametrize("name", list(covering_cases()))
def test_kernels_compile(name, interface, monkeypatch):
    main_kernels = (interface._flash_attn_fwd, interface._flash_attn_bwd)
    forward_and_backward(name, watch_compiles(monkeypatch, main_kernels, interface.cute.compile))


def read_pages(kernels, queries, page_size, dim=128):
    """One query in each row is a step of decoding. More are a packed prefill."""
    extent = Extent.of_cache(4, queries, 4096, packed=queries > 1)
    call = CALLS["gqa"]._replace(dim_qk=dim, dim_v=dim, needs_grad=False, page_size=page_size)
    call = call._replace(optional=("used_kv", "block_table")).fit(extent, None, 0)
    assert FA4.refusals(call) == []
    with FakeTensorMode(), torch.device(call.device):
        rows = (4 * queries,) if extent.packed else (4, 1)
        q = torch.empty(*rows, call.heads_q, dim, dtype=call.dtype)
        k = torch.empty(99, page_size, call.heads_kv, dim, dtype=call.dtype)
        used, cu, table = (torch.empty(shape, dtype=torch.int32) for shape in (4, 5, (4, 4096 // page_size)))
        offsets = Offsets(cu, cu, None, None, extent) if extent.packed else None
        out, lse, _ = FA4.forward(q, k, k, call, offsets, used, table)
    assert any("Forward" in kernel and "Sm100" in kernel for kernel in kernels), kernels
    assert (out.shape, lse.shape) == (q.shape, lse_shape(q))


def test_paged_decoding_compiles(interface, monkeypatch):
    kernels = watch_compiles(monkeypatch, [interface._flash_attn_fwd], interface.cute.compile)
    read_pages(kernels, 1, 256)


def test_every_case_passes_the_checks_that_come_before_compiling(interface, monkeypatch):
    cached = [value for value in vars(interface).values() if hasattr(value, "compile_cache")]
    for name in CALLS:
        with monkeypatch.context() as patch:
            forward_and_backward(name, watch_compiles(patch, cached, lambda *_, **__: object()))
    for sizes in itertools.product((1, 300), (1, 16, 128, 256), (64, 80, 128, 256)):
        with monkeypatch.context() as patch:
            read_pages(watch_compiles(patch, cached, lambda *_, **__: object()), *sizes)
