"""These tests run attn's decoding kernel on a GPU, or in Triton's interpreter on a CPU."""

from unittest import mock

import pytest
import triton

from attn.backends import toolchain
from attn.backends.decoding import backend, schedule, tiling
from support.target import DEVICE


@pytest.fixture(autouse=True, scope="session")
def _interpreted():
    if DEVICE.type == "cuda":
        yield
        return
    from triton.runtime import interpreter

    assert triton.knobs.runtime.interpret, "on a CPU, set TRITON_INTERPRET=1"
    patch = interpreter._patch_lang_tensor

    def with_ranges(tensor, scope):  # NumPy 2.4 makes no int of an array, which a loop's bounds need.
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    with (
        mock.patch.object(interpreter, "_patch_lang_tensor", with_ranges),
        mock.patch.object(triton.language, "condition", lambda value, **_: value),  # it knows no such hint
        mock.patch.object(backend, "tensor_core_limits", return_value=()),
        mock.patch.object(toolchain, "problem", return_value=None),
        mock.patch.object(tiling, "multiprocessors", return_value=16),
        mock.patch.object(schedule, "_SCANNED", 4),  # so that a small batch takes several passes
    ):
        yield
