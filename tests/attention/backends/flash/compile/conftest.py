import importlib
import os
import sys
from pathlib import Path

import pytest
import torch

from attn.backends import BACKENDS

sys.path.insert(0, str(Path(__file__).parents[5] / "qa"))  # A rehearsal reads the matrix.

# FA4 and the DSL read these at import. A warm disk cache would answer without compiling anything.
os.environ.update(
    FLASH_ATTENTION_ARCH="sm_100",
    FLASH_ATTENTION_NUM_SMS="148",
    FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="0",
    CUTE_DSL_ARCH="sm_100a",
)


@pytest.fixture
def interface(monkeypatch):
    """FA4, with the two things answered that it asks of the driver while compiling."""
    fa4 = BACKENDS["fa4"]
    assert fa4.status.usable, fa4.status.reason
    monkeypatch.setattr(fa4, "status", fa4.status)  # one failure must not disable it for the other tests
    # A persistent kernel's grid is sized by the number of SMs.
    sms = int(os.environ["FLASH_ATTENTION_NUM_SMS"])
    monkeypatch.setattr("cutlass.utils.HardwareInfo.__init__", lambda *_: None)
    monkeypatch.setattr("cutlass.utils.HardwareInfo.get_device_multiprocessor_count", lambda _: sms)
    # The deterministic backward exports semaphores by DLPack, which would wait on the current stream.
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    export = torch.Tensor.__dlpack__
    monkeypatch.setattr(
        torch.Tensor, "__dlpack__", lambda x, **options: export(x, **options | {"stream": -1})
    )
    return importlib.import_module("flash_attn.cute.interface")
