import json

import pytest
from ci_project import H100, PINS

B200 = {"name": "NVIDIA B200", "capability": "10.0"}
OTHER_LOCK = {"name": "fa4", "lock_hash": "f" * 64, "python": "3.12.3", "versions": {}}


@pytest.fixture
def green(project):
    project.result("l0", "cpu")
    project.result("l3", "h100")
    return project


def nightly(project, *arguments):
    return project.gate("--event", "nightly", *arguments)


def test_good_results_pass_and_show_their_evidence(green):
    nightly(green).succeeded(
        "2 passed, 1 not covered", "NVIDIA H100", "flash-attn-4 4.0.0b43", "fa4 backward: 7"
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"status": "failed", "reasons": ["2 tests failed"]}, "failed: 2 tests failed"),
        ({"status": "broken"}, "l3 on h100: broken"),
        ({"status": "not run"}, "l3 on h100: not run"),
        ({"commit": "a" * 40}, "from another commit: aaaa"),
        ({"commit": None}, "from another commit: none is recorded"),
        ({"matrix_hash": "b" * 64}, "from another matrix"),
        ({"environments": [OTHER_LOCK]}, "from another lock of fa4"),
        ({"environments": []}, "no lock of the environment fa4"),
        ({"gpus": [B200]}, "from another architecture: it ran on NVIDIA B200"),
        ({"gpus": [H100, B200]}, "from another architecture: it ran on NVIDIA B200"),
        ({"gpus": [{"name": "Card", "capability": "?"}]}, "from another architecture"),
        ({"gpus": []}, "it ran with no GPU"),
        ({"generation": "fa3"}, "generation fa3; expected fa4"),
        ({"counts": {"passed": 2}}, "2 passed, but min_passed is 3"),
        ({"counts": {"passed": 5, "failed": 1}}, "records failed tests"),
        ({"skip_reasons": {"no cuda": 2}}, "not in allowed_skips, 'no cuda'"),
        (
            {"kernel_calls": [{"kernel": "fa4", "direction": "forward", "calls": 1}]},
            "FA4 was not witnessed backward",
        ),
        ({"concessions": [{"kind": "image_torch", "detail": "2.12"}]}, "concession image_torch: 2.12"),
        ({"concessions": [{"kind": "extra_args", "detail": "-k one"}]}, "concession extra_args: -k one"),
    ],
)
def test_a_result_that_does_not_show_its_job_fails(green, changes, cause):
    green.result("l3", "h100", **changes)
    nightly(green).failed(cause)


def test_results_go_stale_with_the_commit_the_matrix_and_the_lock(green):
    tested = green.head
    green.commit()
    nightly(green).failed("from another commit")
    nightly(green, "--commit", tested[:10]).succeeded()
    green.lock("fa4", PINS["fa4"] | {"torch": "2.12.0"})
    green.matrix["suites"]["l0"]["timeout"] = 5
    green.save()
    nightly(green, "--commit", tested).failed("from another lock of fa4", "from another matrix")


def test_a_permitted_concession_passes_and_is_shown(project):
    project.matrix["suites"]["l0"]["concessions"] = ["image_torch"]
    project.commit()
    project.result("l0", "cpu", concessions=[{"kind": "image_torch", "detail": "torch 2.12"}])
    project.gate().succeeded("with concessions", "image_torch: torch 2.12")


def test_an_allowed_skip_passes_and_is_shown(project):
    project.matrix["suites"]["l0"]["allowed_skips"] = ["no fp8"]
    project.commit()
    project.result("l0", "cpu", skip_reasons={"no fp8 here": 2})
    project.gate().succeeded("2 x no fp8 here")


@pytest.mark.parametrize(("gpus", "permitted", "code"), [(4, [], 0), (2, [], 1), (2, ["shared_gpu"], 0)])
def test_fewer_gpus_than_the_matrix_asks_for_need_its_permission(project, gpus, permitted, code):
    project.matrix["suites"]["l3"] |= {"gpus": 4, "concessions": permitted}
    project.commit()
    project.result("l0", "cpu")
    project.result("l3", "h100", gpus=[H100] * gpus)
    output = nightly(project)
    assert (output.code, "it had 2 of 4 GPUs" in output.text) == (code, bool(code))


def test_a_missing_folder_is_missing_results(project):
    project.gate().failed("l0 on cpu: missing")


def test_another_architectures_result_does_not_stand_in(project):
    project.result("l0", "cpu")
    project.result("l3", "b200", gpus=[B200])
    nightly(project).failed("l3 on h100: missing", "from another architecture: b200")


def test_a_suite_with_no_runner_is_never_passed(green):
    green.result("l3", "b200", gpus=[B200])
    assert "NVIDIA B200" not in nightly(green).succeeded("2 passed, 1 not covered")


def test_a_gate_that_could_test_nothing_fails(project):
    project.matrix["architectures"]["cpu"] = {"runner": "none"}
    project.commit()
    project.gate().failed("nothing was tested")


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff\xfe\x00", b'{"version": 2}', b'{"version": 1}'])
def test_an_unreadable_result_fails_even_beside_good_ones(green, content):
    (green.results / "broken.json").write_bytes(content)
    nightly(green).failed("unreadable result", "broken.json")


def test_a_result_saved_with_a_bom_and_crlf_still_counts(project):
    path = project.result("l0", "cpu")
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    project.gate().succeeded()


@pytest.mark.parametrize("folders", [("a", "b"), ("b", "a")])
@pytest.mark.parametrize(("pass_minute", "code"), [(-1, 1), (0, 1), (1, 0)])
def test_the_newest_result_counts(project, folders, pass_minute, code):
    project.result("l0", "cpu", minute=pass_minute, folder=project.results / folders[0])
    project.result("l0", "cpu", status="failed", folder=project.results / folders[1])
    assert project.gate().code == code


def test_a_label_adds_its_suites_to_a_pull_requests(project):
    project.result("l0", "cpu")
    project.gate().succeeded("1 not due")
    project.gate("--label", "RUN-L3").failed("1 passed, 1 missing")
