"""Which calls each backend may decline. Written apart from the backends, so that a new refusal fails."""

import pytest
import torch

import attn
from attn.backends.base import NOT_IN_BUILD
from attn.call import gpu_of


def may_decline(backend, call):
    """Whether the library itself lacks something that `call` needs."""
    major = call.gpu.capability[0] if call.gpu else None
    unequal = call.dim_qk != call.dim_v
    splits = call.num_splits is not None
    wide = call.dtype.itemsize > 2
    if backend == "math":
        return splits
    if backend == "sdpa":
        lacking_on_device = unequal or call.dropout_p if call.gpu is None else call.dtype == torch.float64
        return bool(splits or call.softcap or lacking_on_device)
    if backend == "fa2":
        extent = call.extent
        past_the_keys = (
            call.windowed and not extent.packed and (call.right is None or call.right >= extent.max_kv)
        )
        return wide or splits or unequal or (past_the_keys and extent.max_q > extent.max_kv + 1)
    if backend == "fa3":
        return bool(wide or call.dropout_p)
    if backend == "fa4":
        many_splits = (call.num_splits or 1) > 1 and major not in (10, 11)
        return bool(wide or call.dropout_p or many_splits)
    beyond_hopper = major != 9 and (call.dim_qk > 128 or call.deterministic)
    return bool(wide or splits or call.softcap or beyond_hopper)


def skip_if_cudnn_cannot_pack(reasons):
    if "needs its packed graph" in reasons and torch.cuda.get_device_capability()[0] not in (9, 10, 11):
        pytest.skip("cuDNN has no packed graph on this GPU")


def serves(backend, problem, **arguments):
    """Whether to run it. A refusal must be an expected one, and forcing the backend must raise it."""
    arguments = {**problem.arguments, **arguments, "backend": backend}
    reasons = attn.explain(*problem.inputs, **arguments).rejected.get(backend)
    if reasons is None:
        return True
    skip_if_cudnn_cannot_pack(str(reasons))
    with pytest.raises(attn.BackendError) as raised:
        attn.attention(*problem.inputs, **arguments)
    assert reasons[0] in str(raised.value)
    call = problem.case.call(problem.q.device, gpu_of(problem.q.device))
    call = call._replace(dropout_p=arguments.get("dropout_p", 0.0))
    assert left_out_of_build(reasons) or may_decline(backend, call), f"{backend} declined: {reasons}"
    return False


def left_out_of_build(reasons):
    return all(reason.startswith(NOT_IN_BUILD) for reason in reasons)


def run_or_refuse(backend, problem, **arguments):
    """The result, or None after an expected refusal. What a cut-down build lacks is skipped, not passed."""
    if serves(backend, problem, **arguments):
        return problem.run(backend=backend, **arguments)
    reasons = attn.explain(*problem.inputs, **{**problem.arguments, **arguments}, backend=backend).rejected[
        backend
    ]
    if left_out_of_build(reasons):
        pytest.skip(reasons[0])
    return None
