import itertools
import json
import re
import shlex
import shutil
from fnmatch import fnmatch

import pytest
import yaml
from ci_project import MATRIX, attn_qa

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


def evaluate(text, event, *, labels=(), fork=False, added=None, action="synchronize", tier=""):
    """The workflow uses little enough of GitHub's language to be read as Python."""
    request = event == "pull_request"
    context = {
        "github.event_name": event,
        "github.event.pull_request.labels.*.name": labels,
        "github.event.pull_request.head.repo.full_name": request and ("fork" if fork else "own"),
        "github.repository": "own",
        "github.event.action": request and ("labeled" if added else action),
        "github.event.label.name": added,
        "inputs.tier": tier,
        "secrets.HF_TOKEN": "the token",
    }
    expression = re.sub(
        r"(github|inputs|secrets)\.[\w.*]+", lambda found: repr(context[found[0]]), text[3:-2]
    )
    functions = {"contains": lambda a, b: b in a, "fromJSON": json.loads, "format": str.format}
    return eval(expression.replace("&&", "and").replace("||", "or"), functions)


def starts(job, event, **context):
    return evaluate(job["if"], event, **context)


@pytest.mark.parametrize("form", ["standalone", "reusable"])
def test_jobs_start_exactly_when_the_plan_says(project, form):
    subsets = [list(when) for size in (1, 2, 6) for when in itertools.combinations(TIERS, size)]
    suite = MATRIX["suites"]["l0"] | {"architectures": ["cpu", "h100", "b200"]}
    project.matrix["suites"] = {f"s{n}": suite | {"when": when} for n, when in enumerate(subsets)}
    project.matrix["ci"]["workflow"] = form
    jobs = {name: job for name, job in generate(project)["jobs"].items() if "--" in name}

    def started(event, **context):
        return [name for name in jobs if starts(jobs[name], event, **context)]

    for tier, event in TIERS.items():
        plan = json.loads(project.run("plan", "--json", "--event", tier).succeeded())
        planned, labels = [job["id"] for job in plan["jobs"]], ["run-l3" if tier == "label" else "other"]
        assert started(event, labels=labels) == planned
        if form == "reusable":
            assert started("push", tier=tier) == started("release", tier=tier) == planned
            assert started("pull_request", tier=tier, fork=True) == started("pull_request", fork=True)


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


def test_each_variant_and_shard_is_a_job_that_the_gate_waits_for(project):
    project.matrix["suites"]["l3"]["canary"] = True
    project.divide()
    jobs = generate(project)["jobs"]
    divided = [jobs[name] for name in jobs["gate"]["needs"] if name.startswith("l3--")]
    assert [(job["env"]["ATTN_QA_VARIANT"], job["env"]["ATTN_QA_SHARD"]) for job in divided] == list(
        itertools.product(["torch-2.10.0", "torch-2.11.0"], ["1/2", "2/2"])
    )
    assert len({job["steps"][-1]["with"]["name"] for job in divided}) == 4
    assert jobs["canary-l3"]["env"] == {"ATTN_QA_ARCHITECTURE": "h100"}


def test_a_secret_reaches_one_step_of_the_named_suites_and_no_fork(project):
    project.matrix["ci"] |= {"secrets": {"HF_TOKEN": ["l0"]}, "checks": ["lint"]}
    workflow = generate(project)
    value = workflow["jobs"]["l0--cpu"]["steps"][-2]["env"].pop("HF_TOKEN")
    assert "secrets" not in json.dumps(workflow)
    assert evaluate(value, "pull_request") == evaluate(value, "schedule") == "the token"
    assert evaluate(value, "pull_request", fork=True, labels=["run-l3"], added="run-l3") == ""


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
    assert jobs["l3--h100"]["steps"][-2]["run"] == f"exec {launcher} nox -s l3"
    assert jobs["canary-l3"]["steps"][-1]["run"] == f"exec {launcher} attn-qa canary l3"
    assert jobs["l0--cpu"]["steps"][-2]["run"] == "exec nox -s l0"


def test_the_reusable_form_leaves_events_and_concurrency_to_its_caller(project):
    project.matrix["ci"] |= {"workflow": "reusable", "secrets": {"HF_TOKEN": ["l0"], "GITHUB_TOKEN": ["l0"]}}
    workflow = generate(project)
    assert list(workflow["on"]) == ["workflow_call"]
    assert workflow["on"]["workflow_call"]["secrets"] == {"HF_TOKEN": {"required": False}}
    assert "concurrency" not in workflow
    pattern = workflow["jobs"]["gate"]["steps"][-2]["with"]["pattern"]
    assert fnmatch(workflow["jobs"]["l0--cpu"]["steps"][-1]["with"]["name"], pattern)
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
    assert starts(jobs["l0--cpu"], "pull_request", fork=True)
    for added, expected in [(None, False), ("docs", False), ("run-l3", True)]:
        assert starts(jobs["l3--h100"], "pull_request", fork=True, labels=["run-l3"], added=added) == expected


def test_the_gate_always_runs_and_waits_for_all_but_the_canary(project):
    project.matrix["ci"]["checks"] = ["lint"]
    project.matrix["suites"]["l3"]["canary"] = True
    jobs = generate(project)["jobs"]
    gate, canary = jobs.pop("gate"), jobs.pop("canary-l3")
    assert gate["needs"] == list(jobs) == ["matrix", "nox-lint", "l0--cpu", "l3--h100"]
    assert {part["if"] for part in (gate, *gate["steps"])} == {"${{ always() }}"}
    assert gate["runs-on"] == "ubuntu-latest"
    assert canary["steps"][-1]["run"] == "exec attn-qa canary l3"
    assert [event for event in TIERS.values() if starts(canary, event)] == ["schedule"]


def test_no_other_job_can_take_the_required_checks_name(project):
    project.matrix["ci"]["checks"] = ["gate"]
    assert [name for name, job in generate(project)["jobs"].items() if job["name"] == "gate"] == ["gate"]


def test_every_job_is_pinned_limited_and_read_only(project):
    workflow = generate(project)
    assert workflow["permissions"] == {}
    assert set(workflow["on"]) == set(TIERS.values()) - {"push"}
    assert set(workflow["on"]["pull_request"]) == {"types"}
    for job in workflow["jobs"].values():
        assert job["permissions"] == {"contents": "read"}
        assert job["timeout-minutes"] > 0
        assert all(re.search("@[0-9a-f]{40}$", step["uses"]) for step in job["steps"] if "uses" in step)
    run, upload = workflow["jobs"]["l3--h100"]["steps"][-2:]
    assert (run["run"], upload["if"]) == ("exec nox -s l3", "${{ always() }}")


def test_an_architecture_brings_its_container_variables_and_steps_as_text(project):
    project.matrix["architectures"]["h100"] |= {
        "container": "example.invalid/torch:1",
        "setup": ["nvidia-smi\necho '${{ github.token }}'\n"],
        "variables": {"A": "${{ secrets.A }}", "B": "1e3"},
    }
    project.matrix["ci"] |= {"install": ["attn-qa @ git+file:///it's $(here)", "--odd"], "run_label": "it's"}
    job = generate(project)["jobs"]["l3--h100"]
    assert job["container"] == {"image": "example.invalid/torch:1", "options": "--gpus all --ipc host"}
    assert job["env"] == {"A": "${{ '${{' }} secrets.A }}", "B": "1e3", "ATTN_QA_ARCHITECTURE": "h100"}
    assert job["steps"][1]["run"] == "nvidia-smi\necho '${{ '${{' }} github.token }}'\n"
    assert shlex.split(job["steps"][-3]["run"])[-3:] == [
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


def test_attn_qa_is_never_installed_by_its_bare_name(project):
    del project.matrix["ci"]
    install = generate(project)["jobs"]["gate"]["steps"][3]
    assert shlex.split(install["run"])[-1].startswith("${ATTN_QA_INSTALL:?")
    project.run("workflow").succeeded("no ci.install")


def test_check_prints_the_difference(project):
    project.run("workflow", "--check").failed("+name: attn-qa")
    generate(project)
    path = project.root / ".github" / "workflows" / "attn-qa.yml"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    project.run("workflow", "--check").succeeded()
    project.matrix["architectures"]["b200"]["runner"] = ["self-hosted", "blackwell"]
    project.save()
    project.run("workflow", "--check").failed("+  l3--b200:", "actionlint.yaml is out of date")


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
