"""The decoding kernel compiles for each family of GPUs, with this release of Triton. Nothing is run."""

from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from attn.backends.decoding import kernel, launch
from attn.spec.call import Call, Extent

SHARED_MEMORY = 99 * 1024  # the least that any of them has


@pytest.mark.parametrize(
    ("sm", "dim", "mask_dtype"),
    [(80, 64, None), (86, 256, torch.float32), (100, 128, torch.bool), (120, 128, torch.bfloat16)],
)
def test_it_compiles_and_fits(sm, dim, mask_dtype, monkeypatch):
    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", sm, 32), get_current_device=lambda: sm)
    compiled, run = [], kernel.attend.run

    def compile_only(*arguments, **options):
        compiled.append(run(*arguments, **options | {"warmup": True}))

    monkeypatch.setattr("triton.runtime.jit.driver", mock.Mock(active=driver))
    monkeypatch.setattr(kernel.attend, "run", compile_only)
    monkeypatch.setattr(launch, "_wanted_programs", lambda device: 512)
    q, k = (torch.empty(2, length, heads, dim, dtype=torch.bfloat16) for length, heads in ((1, 32), (700, 2)))
    call = Call(q.device, None, q.dtype, Extent.dense(2, 1, 700), 32, 2, dim, dim, 0.1, softcap=30.0)
    mask = None if mask_dtype is None else torch.empty(2, 1, 1, 700, dtype=mask_dtype)
    used = torch.empty(2, dtype=torch.int32) if mask is None else None
    launch.prepare(q, k, k, call._replace(mask_dtype=mask_dtype), used, mask).run(q, k, k)
    assert compiled[0].asm["cubin"]
    assert compiled[0].metadata.shared <= SHARED_MEMORY, triton.__version__
