"""Settle, before a test runs a case, whether its backend must refuse it or must reach its kernel."""

import pytest
import torch

import attn
from attn.backends.base import NOT_IN_BUILD
from support.refusals import a_build_may_lack, expected_refusal
from support.target import DEVICE

CALLS_MARKER = "calls(*kernels): under attn-qa, the test fails unless it called each of these kernels"


def capability():
    return torch.cuda.get_device_capability(DEVICE) if DEVICE.type == "cuda" else None


def kernel_marks(backend, case=None):
    """PyTorch's own kernels cannot be witnessed, and cuDNN's only when it runs as a frontend graph."""
    graph = backend == "cudnn" and case is not None and case.layout != "dense"
    empty = case is not None and not all(map(any, case.sides))
    return [pytest.mark.calls(backend)] if (backend in ("fa2", "fa3", "fa4") or graph) and not empty else []


def skip_if_refused(backend, case, *, dropout_p=0.0, training=True):
    """An expected refusal must happen, and is a skip: it is no pass of the kernel."""
    lacks = expected_refusal(backend, case, capability(), dropout_p=dropout_p, training=training)
    if lacks is None:
        return
    problem = case.build(DEVICE)
    arguments = {**problem.arguments, "dropout_p": dropout_p, "backend": backend}
    with torch.set_grad_enabled(training):
        reasons = attn.explain(*problem.inputs, **arguments).rejected.get(backend)
        assert reasons, f"{backend} now takes {lacks}: remove that from support/refusals.py"
        with pytest.raises(attn.BackendError) as raised:
            attn.attention(*problem.inputs, **arguments)
    assert reasons[0] in str(raised.value)
    pytest.skip(f"expected refusal: {backend} does not take {lacks}")


def require_kernel(test, backend, case):
    """`test` must call the backend's kernel, unless a cut-down build leaves that kernel out."""
    if a_build_may_lack(backend, case):
        problem = case.build(DEVICE)
        reasons = attn.explain(*problem.inputs, **problem.arguments, backend=backend).rejected.get(backend)
        if reasons and all(reason.startswith(NOT_IN_BUILD) for reason in reasons):
            pytest.skip(reasons[0])
    for mark in kernel_marks(backend, case):
        test.add_marker(mark)
