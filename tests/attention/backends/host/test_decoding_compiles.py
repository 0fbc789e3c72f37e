"""The decoding kernel compiles for each family of GPUs, with this release of Triton. Nothing is run."""

import contextlib
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from attn.backends import guards, toolchain
from attn.backends.decoding import launch, tiling
from attn.backends.decoding.backend import Triton
from attn.spec.call import Call, Extent, Gpu

SHARED_MEMORY = 99 * 1024  # the least that any of them has


@pytest.fixture
def compiled(sm, monkeypatch):
    """Collects the kernels that would be launched."""
    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", sm, 32), get_current_device=lambda: sm)
    kernels, run = [], triton.JITFunction.run

    def compile_only(*arguments, **options):
        kernels.append(run(*arguments, **options | {"warmup": True}))

    monkeypatch.setattr("triton.runtime.jit.driver", mock.Mock(active=driver))
    monkeypatch.setattr("triton.language.target_info.driver", mock.Mock(active=driver))
    monkeypatch.setattr(toolchain, "problem", toolchain.problem.__wrapped__)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(tiling, "multiprocessors", lambda device: 132)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    return kernels


@pytest.mark.parametrize(("sm", "is_known"), [(90, True), (95, False)])
def test_a_gpu_that_the_assembler_does_not_know_is_declined(sm, is_known, compiled):
    call = Call(
        torch.device("cuda:0"), Gpu("", divmod(sm, 10)), torch.float16, Extent.dense(1, 1, 9), 1, 1, 64, 64, 1
    )
    reasons = Triton().refusals(call)
    assert [reason.partition(":")[0] for reason in reasons] == ["cannot build a kernel for this GPU"] * (
        not is_known
    )


@pytest.mark.parametrize("sm", [90])
def test_a_gpu_is_declined_while_triton_interprets(sm, compiled, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert "TRITON_INTERPRET is set" in toolchain.problem(torch.device("cuda:0"))


@pytest.mark.parametrize(
    ("sm", "queries", "dim", "mask_dtype"),
    [
        (80, 4, 256, None),
        (89, 4, 128, None),
        (86, 1, 256, torch.float32),
        (100, 1, 128, torch.bool),
        (120, 1, 64, torch.bfloat16),
    ],
)
def test_it_compiles_and_fits(sm, queries, dim, mask_dtype, compiled):
    q = torch.empty(2, queries, 32, dim, dtype=torch.bfloat16)
    k = torch.empty(2, 700, 2, dim, dtype=torch.bfloat16)
    gpu, extent = Gpu("", divmod(sm, 10)), Extent.dense(2, queries, 700)
    call = Call(q.device, gpu, q.dtype, extent, 32, 2, dim, dim, 0.1, softcap=30.0)
    mask = None if mask_dtype is None else torch.empty(2, 1, 1, 700, dtype=mask_dtype)
    if mask is None:
        used, table = torch.empty(2, dtype=torch.int32), torch.empty(2, 1, dtype=torch.int32)
        launch.prepare(q, k, k, call._replace(page_size=768 if sm == 80 else 700), used, table).run(
            q, k, k, used, table, None
        )
    else:
        launch.prepare(q, k, k, call._replace(mask_dtype=mask_dtype), attn_mask=mask).run(
            q, k, k, None, None, mask
        )
    attend, join = compiled
    assert ("__assertfail" in join.asm["ptx"]) == (mask is None)
    for kernel in (attend, join):
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY, triton.__version__
        # One that may start before the last launch has ended must wait for that.
        assert ("griddepcontrol.wait" in kernel.asm["ptx"]) == kernel.metadata.launch_pdl == (sm >= 90)


@pytest.mark.parametrize("sm", [90])
def test_hopper_does_not_wait_for_each_step_of_a_product(sm, compiled):
    q, k = torch.empty(2, 4, 48, 128, dtype=torch.bfloat16), torch.empty(9, 16, 1, 128, dtype=torch.bfloat16)
    call = Call(q.device, Gpu("", (9, 0)), q.dtype, Extent.of_cache(2, 4, 704), 48, 1, 128, 128, 0.1)
    used, table = torch.empty(2, dtype=torch.int32), torch.empty(2, 44, dtype=torch.int32)
    launch.prepare(q, k, k, call._replace(page_size=16), used, table).run(q, k, k, used, table, None)
    instructions = compiled[0].asm["sass"]
    assert 0 < instructions.count("WARPGROUP.DEPBAR") < instructions.count("HGMMA") / 2


@pytest.mark.parametrize("sm", [80, 90])
def test_the_guards_compile_and_keep_their_assertions(sm, compiled):
    lengths, table = torch.empty(3, dtype=torch.int32), torch.empty(3, 2, dtype=torch.int32)
    guards.check_offsets(lengths, 5, 8, 8)
    guards.check_rows(lengths.long(), 5, None, 0, 0)
    guards.check_rows(lengths, 5, table, 4, 16, table.view(2, 3))
    guards.mark_nan_queries_(*torch.empty(2, 5, 3, 96, dtype=torch.bfloat16))
    assert ["__assertfail" in kernel.asm["ptx"] for kernel in compiled] == [True, True, True, False]
    for kernel in compiled:
        assert ("griddepcontrol.wait" in kernel.asm["ptx"]) == kernel.metadata.launch_pdl == (sm >= 90)
