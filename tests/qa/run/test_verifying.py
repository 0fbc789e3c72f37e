"""What `verify: true` takes. tests/qa/witness has the same rules around real tensors."""

import pytest
from ci_project import commit_all

from attn_qa.model import verifying
from attn_qa.model.result import CallKind


def kind(description, verified=0, kernel="fa3", direction="forward", counts=True, **unverified):
    reasons = {reason.replace("_", " "): times for reason, times in unverified.items()}
    return CallKind(
        kernel=kernel,
        direction=direction,
        description=description,
        counts=counts,
        verified=verified,
        unverified=reasons,
    )


PLAIN = kind("bfloat16", verified=1)


@pytest.mark.parametrize(
    ("kinds", "gaps"),
    [
        ([kind("bfloat16", verified=1, graph_capture=9)], []),
        ([PLAIN, kind("bfloat16", graph_capture=9)], []),
        ([PLAIN, kind("float16", graph_capture=9)], ["fa3 forward (float16): graph capture"]),
        ([PLAIN, kind("bfloat16", direction="backward", tracing=1)], ["fa3 backward (bfloat16): tracing"]),
        ([kind("bfloat16", verified=5, the_check_failed=1)], ["fa3 forward (bfloat16): the check failed"]),
        ([kind("dropout", dropout=4)], ["fa3 forward (dropout): dropout", "no call was verified"]),
        ([kind("bfloat16", verified=1, counts=False)], ["no call was verified"]),
        ([kind("float32", verified=1, kernel="math")], ["fa3 forward: no call was verified"]),
    ],
    ids=["warm-up", "in another run", "dtype", "direction", "check failed", "dropout", "probe", "reference"],
)
def test_each_kind_needs_a_verified_call(kinds, gaps):
    found = [*verifying.unchecked(kinds, ()), *verifying.unproven(kinds, [("fa3", "forward")])]
    assert list(map(str, found)) == gaps


def test_a_suite_is_red_until_what_it_did_not_verify_is_accepted_and_that_needs_the_label(project):
    project.tests("import flash_attn_2_cuda as fa\ndef test_it(): fa.fwd()\ndef test_other(): pass")
    project.suite(environment="fa2", verify=True, shards=2)
    project.write(".gitignore", ".nox\n__pycache__")
    base = commit_all(project.root)
    run = project.nox()
    assert (run.code, 'add "torch was not imported" to allowed_unverified' in run.output) == (1, True)

    project.suite(environment="fa2", verify=True, shards=2, allowed_unverified=["torch was not"])
    commit_all(project.root)
    for run in (project.nox(), project.gate()):
        assert (run.code, "unverified: no call was verified" in run.output) == (1, True)

    project.suite(environment="fa2", verify=True, shards=2, allowed_unverified=["torch was not", "no call"])
    commit_all(project.root)
    assert project.nox().code == 0
    gate = project.gate("--base", base)
    assert (gate.code, "more may go unverified: no call" in gate.output) == (1, True)
    assert project.gate("--base", base, "--label", "coverage-approved").code == 0


def test_reports_that_were_lost_fail_a_suite_that_does_not_verify(project):
    project.tests("def test_it(): assert 0")
    project.suite(command=["sh", "-c", "ulimit -f 0; python -B -m pytest -s -p no:cacheprovider; true"])
    project.nox().ended("failed", "a process could not report to TMPDIR")
