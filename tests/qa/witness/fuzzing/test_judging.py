"""Of a large batch only some sequences are judged, each against its own inputs."""

import dataclasses

import pytest

from attn_qa.witness.families import SUBJECTS
from attn_qa.witness.fuzzing import judging, kit, program
from attn_qa.witness.fuzzing.case import Case

SUBJECT = SUBJECTS["attn"]
MANY = Case(batch=70, heads=2, queries=(4,), keys=(8,), lse=True)


def answered(case):
    scope = dict(vars(kit))
    exec("\n".join([SUBJECT.imports, program.inputs(case, "cpu"), program.run(case, SUBJECT)]), scope)
    inputs = scope["inputs"]()
    return inputs, {name: x.detach() for name, x in scope["run"](**inputs).items()}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"backward": True},
        {"layout": "cache", "keys": (8, 0, 2)},
        {"layout": "paged", "page_size": 16},
        {"layout": "padded", "queries": (4, 3), "keys": (8, 5), "backward": True},
    ],
    ids=str,
)
def test_a_sample_of_the_sequences_is_right_until_the_last_is_spoiled(changes):
    case = MANY.but(**changes)
    inputs, answers = answered(case)
    assert judging.wrong_answer(case, SUBJECT, inputs, answers) is None
    answers["dq" if case.backward else "out"][-1] += 1
    assert judging.wrong_answer(case, SUBJECT, inputs, answers)["row"]["sequence"] == case.batch - 1


def in_two_backwards(inputs, out, dlse_factor=1.0):
    """dq and dk of a kernel that scales and rounds the scores' gradient, run once more for the LSE's."""
    q, k, v, dout, out = (
        x.detach().transpose(1, 2).float() for x in (*map(inputs.get, ("q", "k", "v", "dout")), out)
    )
    scale = q.shape[-1] ** -0.5
    weights = (q @ k.mT * scale).softmax(-1)
    of_output = dout @ v.mT - (dout * out).sum(-1, keepdim=True)
    parts = [
        (weights * x * scale).half().float() for x in (of_output, dlse_factor * inputs["dlse"][..., None])
    ]
    dq, dk = sum((x @ k).half() for x in parts), sum((x.mT @ q).half() for x in parts)
    return {"dq": dq.transpose(1, 2), "dk": dk.transpose(1, 2)}


def test_two_backwards_round_their_own_shares_of_a_gradient_that_underflows():
    case = Case(
        dtype="float16", batch=48, heads=16, kv_heads=16, queries=(1,), keys=(32,), values="large scores"
    ).but(backward=True, lse=True, lse_grad=True)
    inputs, answers = answered(case)
    right = answers | in_two_backwards(inputs, answers["out"])
    assert judging.wrong_answer(case, SUBJECT, inputs, right) is None
    in_one = dataclasses.replace(SUBJECT, adds_a_backward_for_dlse=False)
    assert judging.wrong_answer(case, in_one, inputs, right)
    assert judging.wrong_answer(
        case, SUBJECT, inputs, answers | in_two_backwards(inputs, answers["out"], 1.05)
    )
