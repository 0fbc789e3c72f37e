"""The gate as a job: GitHub's event and `needs` in, a summary and annotations out."""

import functools
import json
import re

import pytest
from ci_project import PINS, git
from markdown_it import MarkdownIt

HOSTILE = "a|b `c` <img src=x> [d](e) **f** \\| @g\n::error::h\r##[error]i \x1b[2J [/red] %0A ``` $x$"


@pytest.fixture
def github(project, monkeypatch, tmp_path):
    def run(*, needs=None, labels=(), fork=False, base=None, head=None, draft=False):
        request = {
            "head": {"sha": head or project.head, "repo": {"full_name": "fork/x" if fork else "own/x"}},
            "base": {"sha": base or project.head, "repo": {"full_name": "own/x"}},
            "labels": [{"name": name} for name in labels],
            "draft": draft,
        }
        (tmp_path / "event.json").write_text(json.dumps({"pull_request": request}))
        endings = {"matrix": "success", "on-cpu": "success", "on-h100": "skipped"} | (needs or {})
        variables = {
            "GITHUB_ACTIONS": "true",
            "GITHUB_EVENT_NAME": "pull_request",
            "GITHUB_EVENT_PATH": str(tmp_path / "event.json"),
            "GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md"),
            "ATTN_QA_NEEDS": json.dumps({job: {"result": end} for job, end in endings.items() if end}),
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return project.gate()

    project.result("l0", "cpu")
    return run


def test_only_a_job_that_is_not_due_may_be_skipped(github):
    github().succeeded()
    github(needs={"on-h100": "failure"}).failed("on-h100 ended as failure")


@pytest.mark.parametrize("job", ["on-cpu", "matrix"])
@pytest.mark.parametrize("ending", ["failure", "cancelled", "skipped"])
def test_a_good_result_does_not_excuse_a_job_that_did_not_succeed(github, job, ending):
    github(needs={job: ending}).failed(f"{job} ended as {ending}")


def test_a_job_that_the_workflow_lacks_fails(github, project):
    project.matrix["ci"]["checks"] = ["lint"]
    project.commit()
    github(needs={"on-cpu": None, "matrix": None}).failed(
        "does not wait for the job on-cpu", "the job nox-lint", "the job matrix"
    )


def test_a_draft_is_never_green(github):
    github(draft=True).failed("is a draft")
    github(draft=True, labels=["run-l3"]).failed("it waits until the pull request is ready for review")


def test_a_gpu_job_that_waited_for_a_failed_check_says_so(github):
    github(labels=["run-l3"], needs={"matrix": "failure"}).failed("it starts only after matrix passed")


def test_a_plan_that_left_a_due_suite_out_does_not_bind_the_gate(github, project):
    base = project.head
    project.lock("fa4", PINS["fa4"] | {"flash-attn-4": "4.0.0b44"})
    project.commit()
    project.result("l0", "cpu")
    github(base=base).failed("l3 on h100: missing", "on-h100 ended as skipped")


def test_a_fork_is_told_how_to_reach_the_gpus(github):
    github(labels=["run-l3"], fork=True).failed("a maintainer adds the label run-l3")


def test_a_fork_is_told_that_a_failing_suite_had_no_secret(github, project):
    project.matrix["ci"]["secrets"] = {"HF_TOKEN": ["l0"]}
    project.commit()
    project.result("l0", "cpu", status="failed")
    github(fork=True).failed("this job had no HF_TOKEN")
    assert "HF_TOKEN" not in github().failed()


def test_the_base_is_the_commit_that_github_merged_into(github, project):
    stale = project.head
    project.matrix["suites"]["l3"]["min_passed"] = 2  # Landed on the base after the event was made.
    project.commit()
    git(project.root, "switch", "--quiet", "--create", "topic")
    project.matrix["suites"]["l3"]["min_passed"] = 1
    topic = project.commit()
    git(project.root, "switch", "--quiet", "--detach", "main")
    git(project.root, "merge", "--quiet", "--no-ff", "--message=Merge", "topic")
    project.head = git(project.root, "rev-parse", "HEAD")
    project.result("l0", "cpu")
    project.result("l3", "h100")
    github = functools.partial(github, needs={"on-h100": "success"})
    github(base=stale, head=topic).failed("min_passed falls from 2 to 1", "file=matrix.yaml")
    github(base=stale, head=topic, labels=["coverage-approved"]).succeeded("Approved by the label")


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("ATTN_QA_NEEDS", "", "is not GitHub's `needs`"),
        ("GITHUB_EVENT_NAME", "release", "event is release; expected one of"),
        ("GITHUB_EVENT_NAME", "pull_request_target", "checks out the base"),
        pytest.param("GITHUB_EVENT_PATH", __file__, "not a pull request event", id="not an event file"),
    ],
)
def test_what_it_cannot_read_fails(github, project, monkeypatch, variable, value, cause):
    github().succeeded()
    monkeypatch.setenv(variable, value)
    project.gate().failed(cause)


def test_a_caller_chooses_the_tier_except_on_a_pull_request(github, project, monkeypatch):
    monkeypatch.setenv("ATTN_QA_TIER", "push")
    github(labels=["run-l3"]).failed("for the tier label")
    monkeypatch.setenv("GITHUB_EVENT_NAME", "release")
    project.gate().succeeded("for the tier push")
    monkeypatch.setenv("ATTN_QA_TIER", "nightly")
    project.gate().failed("for the tier nightly", "l3 on h100: missing")
    monkeypatch.setenv("ATTN_QA_TIER", "nighty")
    project.gate().failed("did you mean nightly?")
    monkeypatch.setenv("ATTN_QA_TIER", "")
    monkeypatch.setenv("GITHUB_EVENT_NAME", "push")
    project.gate().succeeded("for the tier push")


@pytest.fixture
def hostile_output(github, project):
    failure = {"test": HOSTILE, "message": HOSTILE, "file": "tests/a,b:c.py", "line": 12}
    project.result(
        "l0", "cpu", status="failed", reasons=[HOSTILE], failures=[failure], skip_reasons={HOSTILE: 2}
    )
    return github().failed()


def test_names_and_messages_stay_text_in_the_summary(hostile_output, tmp_path):
    tokens = MarkdownIt("commonmark").enable("table").parse((tmp_path / "summary.md").read_text())
    inline = [child for token in tokens for child in token.children or ()]
    assert {t.type for t in inline} <= {"text", "code_inline", "html_inline", "strong_open", "strong_close"}
    assert {t.content for t in inline if t.type == "html_inline"} == {"<br>"}
    assert not any("@g" in t.content for t in inline if t.type == "text")
    shown = HOSTILE.replace("\r", "\\r").replace("\x1b", "\\x1b")
    assert [t.content for t in inline if t.type == "code_inline"].count(shown.replace("\n", " ")) == 3
    assert f"{shown}\n" in [token.content for token in tokens if token.type == "fence"]


def test_names_and_messages_stay_text_in_the_log(hostile_output):
    assert not re.search("[\x1b\r]", hostile_output)
    view, commands = re.fullmatch(
        r"::stop-commands::(\w+)\n(.*)\n::\1::\n(.*)", hostile_output, re.S
    ).groups()[1:]
    assert "[/red]" in view
    failing_line, job = commands.splitlines()
    properties, message = failing_line.removeprefix("::error ").split("::", 1)
    assert properties.split(",")[1:] == ["file=tests/a%2Cb%3Ac.py", "line=12"]
    assert "%0A::error::h" in message
    assert "%250A" in message
    assert job.startswith("::error title=l0 on cpu::failed: ")


def test_a_flood_of_failures_fits_in_the_summary(github, project, tmp_path):
    failures = [{"test": f"test_{n}", "message": "x" * 5000} for n in range(300)]
    project.result("l0", "cpu", status="failed", failures=failures)
    github().failed("290 more failures")
    assert (tmp_path / "summary.md").stat().st_size < 50_000
