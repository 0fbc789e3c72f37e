"""Every backend against the reference over random shapes, strides, masks and lengths."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from hypothesis import strategies as st

import attn
from support.cases import Case
from support.refusals import expected_refusal
from support.serving import capability
from support.target import DEVICE

# Kernels that are built on first use cost seconds for each new configuration.
EXAMPLES = {"fa4": 6, "cudnn": 8}
STRIDES = {
    "contiguous": lambda x: x,
    "heads-outermost": lambda x: x.transpose(-2, 0).contiguous().transpose(-2, 0),
    "dim-not-innermost": lambda x: x.mT.contiguous().mT,
    "every-other-head": lambda x: x.repeat_interleave(2, -2)[..., ::2, :],
    "misaligned": lambda x: torch.nn.functional.pad(x, (1, 2))[..., 1:-2],
}


@st.composite
def cases(draw, layout):
    batch = draw(st.integers(1, 3))
    length = st.sampled_from([1, 2, 63, 64, 129]) | st.integers(0 if layout != "dense" else 1, 300)

    def lengths():
        return (draw(length),) * batch if layout == "dense" else tuple(draw(length) for _ in range(batch))

    side = st.none() | st.just(-1) | st.integers(0, 320)
    return Case(
        "random",
        lengths(),
        lengths() if draw(st.booleans()) else None,
        layout,
        heads=draw(st.sampled_from([(2, 2), (8, 2)])),
        dims=(draw(st.sampled_from([64, 128])),) * 2,
        causal=draw(st.booleans()),
        window_size=draw(st.none() | st.tuples(side, side)),
    )


@pytest.mark.parametrize("layout", ["dense", "packed", "padded", "gaps"])
def test_random_calls_match_reference(backend, build, layout):
    build(Case("whole-layout", layout=layout))
    served = []

    @seed(layout)
    @settings(
        max_examples=EXAMPLES.get(backend, 30),
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(cases(layout), st.tuples(*[st.sampled_from(list(STRIDES))] * 4))
    def check(case, strides):
        assume(not expected_refusal(backend, case, capability()))
        problem = case.build(DEVICE)
        q, k, v, problem.dout = (
            STRIDES[name](x) for name, x in zip(strides, (*problem.inputs, problem.dout), strict=True)
        )
        problem.check(
            problem.result(*attn.attention(q, k, v, **problem.arguments, return_lse=True, backend=backend))
        )
        served.append(case)

    check()
    assert len(served) >= 4
