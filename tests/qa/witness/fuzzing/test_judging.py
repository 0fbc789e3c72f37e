"""Of a large batch only some sequences are judged, each against its own inputs."""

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
