import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import zipfile
from fnmatch import fnmatch

import pytest
import yaml
from ci_project import MATRIX, attn_qa, git, write_files

from attn_qa.ci.github.pins import ACTIONS

TIERS = {
    "pull_request": "pull_request",
    "label": "pull_request",
    "merge_queue": "merge_group",
    "push": "push",
    "nightly": "schedule",
    "manual": "workflow_dispatch",
}


def generate(project):
    project.save()
    project.run("workflow").succeeded()
    return yaml.safe_load((project.root / ".github" / "workflows" / "attn-qa.yml").read_text())


def evaluate(text, event, *, fork=False, added=None, action="synchronize", **more):
    """The workflow uses little enough of GitHub's language to be read as Python."""
    request = event == "pull_request"
    context = {
        "github.event_name": event,
        "github.event.pull_request.head.repo.full_name": request and ("fork" if fork else "own"),
        "github.event.pull_request.draft": more.get("draft"),
        "github.event.repository.fork": more.get("in_fork"),
        "github.repository": "own",
        "github.event.action": request and ("labeled" if added else action),
        "github.event.label.name": added,
        "secrets.HF_TOKEN": "the token",
        "vars.ATTN_QA_NIGHTLY": more.get("nightly", ""),
    }
    expression = re.sub(r"needs\.matrix\.outputs\.[\w-]+", repr(more.get("planned", "[{}]")), text[3:-2])
    expression = re.sub(r"(github|vars|secrets)\.[\w.]+", lambda found: repr(context[found[0]]), expression)
    expression = re.sub("!(?!=)", "not ", expression.replace("&&", "and").replace("||", "or"))
    return eval(expression, {"always": lambda: True, "format": str.format})


def starts(job, event, **context):
    return bool(evaluate(job["if"], event, **context))


@pytest.fixture
def planned(project, monkeypatch, tmp_path):
    """What the plan's step hands to each job of the workflow."""

    def run(event, labels=(), tier=""):
        branch = {"sha": project.commit(), "repo": {"full_name": "own"}}
        request = {"head": branch, "base": branch, "labels": [{"name": name} for name in labels]}
        write_files(tmp_path, {"event.json": json.dumps({"pull_request": request}), "output": ""})
        monkeypatch.setenv("GITHUB_EVENT_NAME", event)
        monkeypatch.setenv("GITHUB_EVENT_PATH", str(tmp_path / "event.json"))
        monkeypatch.setenv("GITHUB_OUTPUT", str(tmp_path / "output"))
        monkeypatch.setenv("ATTN_QA_TIER", tier)
        project.run("plan", "--github").succeeded()
        lines = (line.partition("=") for line in (tmp_path / "output").read_text().splitlines())
        return {name: json.loads(entries) for name, _, entries in lines}

    return run


def test_each_event_starts_the_jobs_of_its_tier(project, planned):
    suite = MATRIX["suites"]["l0"] | {"architectures": ["cpu", "h100", "b200"]}
    project.matrix["suites"] = {tier: suite | {"when": [tier]} for tier in TIERS}
    workflow = generate(project)

    def started(*event, **context):
        found = planned(*event, **context)
        assert list(found) == list(workflow["jobs"]["matrix"]["outputs"]) == ["on-cpu", "on-h100"]
        assert all(starts(workflow["jobs"][name], event[0]) for name in found)
        return [entry["suite"] for entry in found["on-h100"]]

    for tier, event in TIERS.items():
        expected = ["pull_request", "label"] if tier == "label" else [tier]
        assert started(event, labels=["run-l3" if tier == "label" else "other"]) == expected
        assert started("release", tier=tier) == expected
    assert not starts(workflow["jobs"]["on-cpu"], "pull_request", planned="")


def test_gpu_jobs_wait_for_the_cheap_checks_and_for_a_draft_to_be_ready(project):
    project.matrix["ci"]["checks"] = ["lint"]
    workflow = generate(project)
    cpu, gpu = workflow["jobs"]["on-cpu"], workflow["jobs"]["on-h100"]
    assert (cpu["needs"], gpu["needs"]) == (["matrix"], ["matrix", "nox-lint"])
    assert "always" not in gpu["if"]
    assert [starts(job, "pull_request", draft=True) for job in (cpu, gpu)] == [True, False]
    assert "ready_for_review" in workflow["on"]["pull_request"]["types"]


def test_a_forks_own_schedule_starts_nothing_unless_it_asks(project):
    project.matrix["ci"]["checks"] = ["lint"]
    project.matrix["suites"]["l3"]["canary"] = True
    jobs = generate(project)["jobs"]
    for name, job in jobs.items():
        if name == "gate" or "needs" not in job:
            assert not starts(job, "schedule", in_fork=True)
            assert starts(job, "schedule", in_fork=True, nightly="1")
            assert all(starts(job, event, in_fork=event != "schedule") for event in TIERS.values())
        else:
            assert "matrix" in job["needs"]


@pytest.mark.parametrize(
    ("runner", "written"),
    [
        ({"group": "gpus"}, {"group": "gpus"}),
        ({"group": "a", "labels": "b"}, {"group": "a", "labels": ["b"]}),
    ],
)
def test_a_runner_group_is_guarded_as_any_runner_of_ones_own(project, runner, written):
    project.matrix["architectures"]["cpu"]["runner"] = runner
    job = generate(project)["jobs"]["on-cpu"]
    assert job["runs-on"] == written
    assert not starts(job, "pull_request", fork=True)
    assert json.loads(project.run("plan", "--json").text)["jobs"][0]["runner_group"] == runner["group"]


@pytest.mark.parametrize(
    ("runner", "cause"),
    [
        ({"labels": ["a"]}, "runner.group: missing"),
        ({"group": "a", "label": "b"}, "runner.label: unknown field"),
        (5, "runner: found 5; expected a list"),
    ],
)
def test_a_mistake_in_a_runner_is_named_once(project, runner, cause):
    project.matrix["architectures"]["cpu"]["runner"] = runner
    project.save()
    assert len(project.run("workflow").failed(cause).splitlines()) == 1


def test_each_step_is_written_once_however_many_suites_there_are(project, planned):
    path = project.root / ".github" / "workflows" / "attn-qa.yml"
    generate(project)
    before = path.read_text()
    assert [before.count(f"uses: {action}@") for action in ACTIONS] == [1] * 4
    project.matrix["suites"]["more"] = MATRIX["suites"]["l0"] | {"shards": 255}
    generate(project)
    assert path.read_text() == before
    project.matrix["suites"]["more"]["shards"] = 256  # With l0, one more than GitHub takes in a matrix.
    assert "on-cpu--2" in generate(project)["jobs"]["gate"]["needs"]
    assert {name: len(jobs) for name, jobs in planned("pull_request").items()} == {
        "on-cpu": 256,
        "on-cpu--2": 1,
    }


def test_a_newer_pin_of_an_action_is_kept_and_an_older_one_is_raised(project):
    path = project.root / ".github" / "workflows" / "attn-qa.yml"
    generate(project)
    ours, pin = path.read_text(), " # ".join(ACTIONS["actions/checkout"])
    for release, kept in (("v10.0.0", True), ("v6.0.0", False)):
        path.write_text(edited := ours.replace(pin, f"{'a' * 40} # {release}"))
        assert (project.run("workflow", "--check").code == 0) == kept
        generate(project)
        assert path.read_text() == (edited if kept else ours)


def test_downloads_are_cached_by_environment_until_a_lock_changes(project, planned):
    project.divide()
    project.matrix["environments"]["plain"]["uv_lock"] = "sub/uv.lock"
    job = generate(project)["jobs"]["on-h100"]
    (uv,) = (step["with"] for step in job["steps"] if "setup-uv" in step.get("uses", ""))
    assert (uv["enable-cache"], uv["prune-cache"]) == ("auto", False)
    assert uv["cache-dependency-glob"].split() == ["envs/*.txt", "sub/uv.lock"]
    assert {entry["cache"] for entry in planned("schedule")["on-h100"]} == {
        "fa4-torch-2.10.0",
        "fa4-torch-2.11.0",
    }


@pytest.mark.parametrize("user", [0, 1000])
def test_a_container_that_runs_as_root_gives_its_files_back(project, tmp_path, user):
    project.matrix["architectures"]["h100"]["container"] = "example.invalid/torch:1"
    jobs = generate(project)["jobs"]
    last = jobs["on-h100"]["steps"][-1]
    assert last["if"] == "${{ always() }}"
    assert last not in jobs["on-cpu"]["steps"]
    variables = {"GITHUB_WORKSPACE": "a b", "RUNNER_TEMP": str(tmp_path), "RUNNER_TOOL_CACHE": "c"}
    script = f'id() {{ echo {user}; }}; chown() {{ printf "%s\\n" "$@"; }}; {last["run"]}'
    called = subprocess.check_output(["bash", "-ec", script], env=os.environ | variables, text=True)
    owner = f"{tmp_path.stat().st_uid}:{tmp_path.stat().st_gid}"
    assert called.splitlines() == ([] if user else ["-hR", owner, *variables.values()])


def test_generate_does_the_work_of_three_commands(project):
    output = project.run("generate", "--check").failed()
    assert all(f"run `attn-qa {command}`" in output for command in ("workflow", "table", "hardware"))
    assert git(project.root, "status", "--porcelain") == ""
    project.run("generate").succeeded()
    for command in ("workflow", "table", "hardware", "generate"):
        project.run(command, "--check").succeeded()


def test_only_a_new_commit_cancels_a_run(project):
    cancels = generate(project)["concurrency"]["cancel-in-progress"]
    actions = generate(project)["on"]["pull_request"]["types"]
    assert [action for action in actions if evaluate(cancels, "pull_request", action=action)] == [
        "synchronize"
    ]
    assert not any(evaluate(cancels, event) for event in set(TIERS.values()) - {"pull_request"})


def test_a_push_runs_on_the_named_branches_and_is_not_the_required_check(project):
    project.matrix["suites"]["l3"]["when"] = ["push"]
    project.matrix["ci"]["push_branches"] = ["trunk", "release/**"]
    workflow = generate(project)
    assert workflow["on"]["push"] == {"branches": ["trunk", "release/**"]}
    names = [
        evaluate(workflow["jobs"]["gate"]["name"], event) for event in ("pull_request", "merge_group", "push")
    ]
    assert names == ["gate", "gate", "gate on push"]


def test_each_variant_and_shard_is_a_job_of_its_own(project, planned):
    project.matrix["suites"]["l3"]["canary"] = True
    project.divide()
    jobs, divided = generate(project)["jobs"], planned("schedule")["on-h100"]
    assert [(job["variant"], job["shard"]) for job in divided] == list(
        itertools.product(["torch-2.10.0", "torch-2.11.0"], ["1/2", "2/2"])
    )
    assert len({job["id"] for job in divided}) == 4
    assert jobs["on-h100"]["strategy"]["fail-fast"] is False
    assert jobs["canary-l3"]["env"] == {"ATTN_QA_ARCHITECTURE": "h100"}


def test_a_secret_reaches_one_step_of_the_named_suites_and_no_fork(project, planned):
    project.matrix["suites"]["other"] = MATRIX["suites"]["l0"]
    project.matrix["ci"] |= {"secrets": {"HF_TOKEN": ["l0"]}, "checks": ["lint"]}
    workflow = generate(project)
    assert [job["suite"] for job in planned("schedule")["on-cpu--2"]] == ["l0"]
    value = workflow["jobs"]["on-cpu--2"]["steps"][-2]["env"].pop("HF_TOKEN")
    assert "secrets" not in json.dumps(workflow)
    assert evaluate(value, "pull_request") == evaluate(value, "schedule") == "the token"
    assert evaluate(value, "pull_request", fork=True, added="run-l3") == ""


def test_every_job_checks_submodules_out_if_asked(project):
    assert "submodules" not in json.dumps(generate(project))
    project.matrix["ci"] |= {"submodules": True, "checks": ["lint"]}
    assert {job["steps"][0]["with"]["submodules"] for job in generate(project)["jobs"].values()} == {
        "recursive"
    }


def test_a_launcher_stands_before_nox_and_the_canary_as_text(project):
    project.matrix["architectures"]["h100"]["launcher"] = ["srun", "--comment=$(a) ${{ b }}"]
    project.matrix["suites"]["l3"]["canary"] = True
    jobs = generate(project)["jobs"]
    launcher = "srun '--comment=$(a) ${{ '${{' }} b }}'"
    assert jobs["on-h100"]["steps"][-2]["run"] == f'exec {launcher} nox -s "$SUITE"'
    assert jobs["canary-l3"]["steps"][-1]["run"] == f"exec {launcher} attn-qa canary l3"
    assert jobs["on-cpu"]["steps"][-2]["run"] == 'exec nox -s "$SUITE"'


def test_the_reusable_form_leaves_events_and_concurrency_to_its_caller(project):
    project.matrix["ci"] |= {"workflow": "reusable", "secrets": {"HF_TOKEN": ["l0"], "GITHUB_TOKEN": ["l0"]}}
    workflow = generate(project)
    assert list(workflow["on"]) == ["workflow_call"]
    assert workflow["on"]["workflow_call"]["secrets"] == {"HF_TOKEN": {"required": False}}
    assert "concurrency" not in workflow
    pattern = workflow["jobs"]["gate"]["steps"][-2]["with"]["pattern"]
    assert fnmatch(workflow["jobs"]["on-cpu"]["steps"][-1]["with"]["name"], pattern)
    assert not fnmatch("result-of-the-caller", pattern)


def test_another_system_gets_no_workflow_and_is_told_of_one_that_is_left(project):
    generate(project)
    project.matrix["ci"]["workflow"] = "none"
    project.save()
    project.run("workflow").failed("attn-qa.yml would still run")
    shutil.rmtree(project.root / ".github")
    project.run("workflow").succeeded("no workflow to write")
    assert not (project.root / ".github").exists()


@pytest.mark.parametrize("runner", [["self-hosted", "h100"], "ubuntu-h100"])
def test_a_fork_reaches_a_gpu_runner_only_as_the_label_is_added(project, runner):
    project.matrix["architectures"]["h100"]["runner"] = runner
    project.matrix["suites"]["l3"]["when"] = ["pull_request"]
    jobs = generate(project)["jobs"]
    assert starts(jobs["on-cpu"], "pull_request", fork=True)
    for added, expected in [(None, False), ("docs", False), ("run-l3", True)]:
        assert starts(jobs["on-h100"], "pull_request", fork=True, added=added) == expected


def test_the_gate_always_runs_and_waits_for_all_but_the_canary(project):
    project.matrix["ci"]["checks"] = ["lint"]
    project.matrix["suites"]["l3"]["canary"] = True
    jobs = generate(project)["jobs"]
    gate, canary = jobs.pop("gate"), jobs.pop("canary-l3")
    assert gate["needs"] == list(jobs) == ["matrix", "nox-lint", "on-cpu", "on-h100"]
    assert gate["if"].startswith("${{ always() && ")
    assert {step["if"] for step in gate["steps"]} == {"${{ always() }}"}
    assert gate["runs-on"] == "ubuntu-latest"
    assert canary["steps"][-1]["run"] == "exec attn-qa canary l3"
    assert [event for event in TIERS.values() if starts(canary, event)] == ["schedule"]


def test_no_other_job_can_take_the_required_checks_name(project):
    project.matrix["ci"]["checks"] = ["gate"]
    assert [name for name, job in generate(project)["jobs"].items() if job["name"] == "gate"] == []


def test_every_job_is_pinned_limited_and_read_only(project):
    workflow = generate(project)
    assert workflow["permissions"] == {}
    assert set(workflow["on"]) == set(TIERS.values()) - {"push"}
    assert set(workflow["on"]["pull_request"]) == {"types"}
    for job in workflow["jobs"].values():
        assert job["permissions"] == {"contents": "read"}
        assert job["timeout-minutes"]
        assert all(re.search("@[0-9a-f]{40}$", step["uses"]) for step in job["steps"] if "uses" in step)
    run, upload = workflow["jobs"]["on-h100"]["steps"][-2:]
    assert (run["run"], upload["if"]) == ('exec nox -s "$SUITE"', "${{ always() }}")


def test_an_architecture_brings_its_container_variables_and_steps_as_text(project):
    project.matrix["architectures"]["h100"] |= {
        "container": "example.invalid/torch:1",
        "setup": ["nvidia-smi\necho '${{ github.token }}'\n"],
        "variables": {"A": "${{ secrets.A }}", "B": "1e3"},
    }
    project.matrix["ci"] |= {"install": ["attn-qa @ git+file:///it's $(here)", "--odd"], "run_label": "it's"}
    job = generate(project)["jobs"]["on-h100"]
    assert job["container"] == {"image": "example.invalid/torch:1", "options": "--gpus all --ipc host"}
    assert job["env"].items() >= {"A": "${{ '${{' }} secrets.A }}", "B": "1e3"}.items()
    assert job["steps"][1]["run"] == "nvidia-smi\necho '${{ '${{' }} github.token }}'\n"
    assert shlex.split(job["steps"][-4]["run"])[-3:] == [
        "--with=--odd",
        "--",
        project.matrix["ci"]["install"][0],
    ]
    assert "'it''s'" in job["if"]


@pytest.mark.parametrize("label", ["a }} b", "${{ a"])
def test_a_label_that_could_end_a_condition_is_refused(project, label):
    project.matrix["ci"]["run_label"] = label
    project.save()
    project.run("workflow").failed(f"ci.run_label is {label}; expected a label without `${{{{` or `}}}}`")


def test_with_no_ci_install_jobs_need_nothing_that_a_fork_lacks(project):
    del project.matrix["ci"]
    install = generate(project)["jobs"]["gate"]["steps"][3]
    assert "env" not in install
    assert "$" not in install["run"]
    wheel = project.root / shlex.split(install["run"])[-1]
    held = zipfile.ZipFile(wheel).namelist()
    assert {"attn_qa/cli.py", "attn_qa/fuzz/known.yaml", "attn_qa/envs/lock/bad_stacks.json"} <= set(held)
    assert not any(name.endswith(".pyc") for name in held)
    project.run("workflow", "--check").succeeded()
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("attn_qa/more.py", "")
    project.run("workflow", "--check").failed("is another attn-qa than this")


def test_check_prints_the_difference(project):
    project.run("workflow", "--check").failed("+name: attn-qa")
    generate(project)
    path = project.root / ".github" / "workflows" / "attn-qa.yml"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    project.run("workflow", "--check").succeeded()
    project.matrix["architectures"]["b200"]["runner"] = ["self-hosted", "blackwell"]
    project.save()
    project.run("workflow", "--check").failed("+  on-b200:", "actionlint.yaml is out of date")


def test_files_that_someone_wrote_are_left_alone(project):
    generate(project)
    settings, workflow = (
        project.root / ".github" / name for name in ("actionlint.yaml", "workflows/attn-qa.yml")
    )
    settings.write_text("mine")
    project.run("workflow").succeeded()
    workflow.write_text("mine")
    project.run("workflow").failed("was not written by attn-qa")
    assert settings.read_text() == workflow.read_text() == "mine"


def test_a_matrix_in_a_subfolder_gets_a_workflow_at_the_root(project, capsys):
    (project.root / "kernels").mkdir()
    matrix = shutil.move(project.root / "matrix.yaml", project.root / "kernels" / "gpu.yaml")
    attn_qa(capsys, "workflow", "--matrix", matrix).succeeded()
    workflow = yaml.safe_load((project.root / ".github" / "workflows" / "attn-qa-kernels.yml").read_text())
    assert workflow["defaults"]["run"]["working-directory"] == "kernels"
    assert workflow["jobs"]["gate"]["steps"][-1]["run"].endswith("--matrix=gpu.yaml")


@pytest.mark.parametrize(
    ("pairs", "cause"),
    [
        ({"a--b": "c", "a": "b--c"}, "both be called a--b--c"),
        ({"s" * 60: "a" * 60}, "more than 99 characters"),
    ],
)
def test_names_that_github_would_refuse_are_refused(project, pairs, cause):
    for suite, architecture in pairs.items():
        project.matrix["architectures"][architecture] = {}
        project.matrix["suites"][suite] = MATRIX["suites"]["l0"] | {"architectures": [architecture]}
    project.save()
    project.run("workflow").failed(cause)
