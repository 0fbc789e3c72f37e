"""Every kernel that FA4's suites ask for when they are rehearsed as a B200 compiles for SM100. None runs."""

import hashlib

import pytest

from rehearsal.calls import fa4_kernels
from rehearsal.jobs import MATRIX, jobs, rehearse

pytestmark = pytest.mark.filterwarnings("ignore:.* is deprecated")

OUTCOMES = {
    job.suite: rehearse(job)
    for suite in MATRIX.suites.values()
    for job in jobs(suite)
    if job.sm == 100 and MATRIX.generation(suite) == "fa4"
}
CALLS = {kernel: call for outcome in OUTCOMES.values() for kernel, call in outcome.fa4_kernels.items()}


def short_name(kernel):
    function, key = kernel
    return f"{function.lstrip('_')}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"


@pytest.mark.parametrize("name", OUTCOMES)
def test_the_rehearsal_passed_and_so_asked_for_every_kernel(name):
    assert list(OUTCOMES[name].objections(MATRIX, MATRIX.suites[name])) == []
    assert {"_flash_attn_fwd", "_flash_attn_bwd"} <= {function for function, _ in OUTCOMES[name].fa4_kernels}


@pytest.mark.parametrize("kernel", sorted(CALLS), ids=short_name)
def test_compiles(kernel, interface):
    CALLS[kernel].make(interface)
    compiled = fa4_kernels(interface)[kernel]  # By FA4's own key, so it is the one that was asked for.
    assert "-arch sm_100a" in str(compiled.ir_module)  # ptxas writes its options into the machine code.
