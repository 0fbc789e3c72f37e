"""The workflow that init writes, unedited, under act in host mode.

GitHub's actions cannot be fetched without GitHub, so a shell step stands in for each. For the real ones, set
ACT_ACTIONS to a folder with `setup-uv`, `upload-artifact`, `download-artifact` and `bin/node` (24).
Take `upload-artifact` 4.6.2, since act 0.2.87 cannot run 6 or 7.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from adopt.conftest import FA4
from ci_project import CiProject, commit_all, write_files
from tiny_wheels import build_wheel
from uv import find_uv_bin

from attn_qa.ci.github.pins import ACTIONS
from attn_qa.ci.github.steps import UV_VERSION

TEST = """\
import pathlib, time
def test_it():
    ending = pathlib.Path({ending!r})
    if ending.read_text() == "hang":
        ending.write_text("hanging")
        time.sleep(600)
    assert ending.read_text() == "pass"
"""
VARIED_TESTS = """\
import importlib.metadata, os, pytest
@pytest.mark.parametrize("number", range(3))
def test_more(number):
    with open({ran!r}, "a") as file:
        print(importlib.metadata.version("torch"), number, file=file)
"""
KERNEL_TEST = "from flash_attn.cute import flash_attn_func\ndef test_it():\n    flash_attn_func(None)\n"
# When told to, it returns success for one job without running anything.
LAUNCHER = 'test "$ATTN_QA_VARIANT $ATTN_QA_SHARD" = "$(cat {left_out})" || exec "$@"'
CALLER = re.search(
    r"```yaml\n(name: ci\n.*?)```", (Path(__file__).parents[4] / "docs/guides/ci.md").read_text(), re.S
)[1]
STAND_INS = {
    "checkout": ("", "false"),  # act copies the project in by itself.
    "setup-uv": (
        "version tool-dir tool-bin-dir enable-cache prune-cache cache-local-path cache-suffix"
        " cache-dependency-glob",
        'echo "UV_TOOL_DIR=${{ inputs.tool-dir }}" >> "$GITHUB_ENV"\n'
        'echo "UV_TOOL_BIN_DIR=${{ inputs.tool-bin-dir }}" >> "$GITHUB_ENV"\n'
        'printf "%s\\n" "$UV_FOLDER" "${{ inputs.tool-bin-dir }}" >> "$GITHUB_PATH"',
    ),
    "upload-artifact": (
        "name path if-no-files-found",
        'test ! -d "${{ inputs.path }}" || cp -r "${{ inputs.path }}" "$ARTIFACTS/${{ inputs.name }}"',
    ),
    "download-artifact": (
        "pattern path",
        'mkdir "${{ inputs.path }}"\n'
        'find "$ARTIFACTS" -maxdepth 1 -name "${{ inputs.pattern }}" -exec cp -r {} "${{ inputs.path }}" ";"',
    ),
}
# act looks up a route to the internet as it starts. Where the system allows it, it gets loopback alone.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up 2>/dev/null; exec "$@"',
    "sh",
]


@dataclass
class Run:
    code: int
    events: list

    @property
    def endings(self):
        return {event["jobID"]: event["jobResult"] for event in self.events if "jobResult" in event}

    @property
    def ran(self):
        return {job: ending for job, ending in self.endings.items() if ending != "skipped"}

    def log(self, job=None):
        return "\n".join(event["msg"] for event in self.events if job in (None, event.get("jobID")))


class Act:
    def __init__(self, user, program, folder):
        self.user, self.program, self.folder, self.root = user, program, folder, folder / "project"
        self.ending = folder / "ending"
        write_files(self.root, {"tests/test_it.py": TEST.format(ending=str(self.ending))})
        self.attn_qa("init")
        self.base = commit_all(self.root)

    def attn_qa(self, *arguments):
        self.user.run(
            self.user.install("attn-qa", "wheel") / "attn-qa", *arguments, cwd=self.root
        ).succeeded()

    @contextlib.contextmanager
    def editing_matrix(self):
        matrix = yaml.safe_load((self.root / "matrix.yaml").read_text())
        yield matrix
        (self.root / "matrix.yaml").write_text(yaml.safe_dump(matrix, sort_keys=False))
        self.attn_qa("lock")
        self.attn_qa("workflow")
        self.base = commit_all(self.root)

    def actions(self):
        if real := os.environ.get("ACT_ACTIONS"):
            cached = self.folder / "cache" / "tool_cache" / "uv" / UV_VERSION / os.uname().machine
            if not cached.exists():
                cached.mkdir(parents=True)
                (cached / "uv").symlink_to(find_uv_bin())
            cached.with_suffix(".complete").touch()
            return Path(real), [f"--artifact-server-path={self.folder / 'artifacts'}"]
        for name, (inputs, script) in STAND_INS.items():
            runs = {"using": "composite", "steps": [{"if": "always()", "shell": "bash", "run": script}]}
            action = {
                "name": name,
                "inputs": {key: {"description": key} for key in inputs.split()},
                "runs": runs,
            }
            write_files(self.folder / "actions", {f"{name}/action.yml": yaml.safe_dump(action)})
        return self.folder / "actions", []

    def pull_request(self, ending, *more_options, fork=False, draft=False):
        self.ending.write_text(ending)
        request = {
            "head": {"sha": commit_all(self.root), "repo": {"full_name": "fork/x" if fork else "own/x"}},
            "base": {"sha": self.base, "repo": {"full_name": "own/x"}},
            "labels": [],
            "draft": draft,
        }
        (self.folder / "event.json").write_text(
            json.dumps({"action": "synchronize", "pull_request": request})
        )
        shutil.rmtree(self.folder / "artifacts", ignore_errors=True)
        (self.folder / "artifacts" / "1").mkdir(parents=True)  # act's server cannot list a run with none.
        actions, options = self.actions()
        options += [
            f"--local-repository={n}@{pin[0]}={actions / n.split('/')[1]}" for n, pin in ACTIONS.items()
        ]
        options += [f"--platform={label}=-self-hosted" for label in ("ubuntu-latest", "self-hosted")]
        options += [
            f"--eventpath={self.folder / 'event.json'}",
            f"--action-cache-path={self.folder / 'cache'}",
        ]
        options += ["--artifact-server-addr=127.0.0.1", "--cache-server-addr=127.0.0.1", "--no-cache-server"]
        options += [
            "--action-offline-mode",
            "--container-daemon-socket=-",
            "--json",
            "--env=GITHUB_REPOSITORY=own/x",
        ]
        variables = self.user.variables | {
            "HOME": str(self.folder),
            "PATH": os.pathsep.join([str(actions / "bin"), self.user.variables["PATH"], "/usr/sbin"]),
            "ACT_DISABLE_VERSION_CHECK": "1",
            "ARTIFACTS": str(self.folder / "artifacts"),
            "UV_FOLDER": str(Path(find_uv_bin()).parent),
        }
        with (self.folder / "log").open("w+") as log:
            command = [*self.program, "pull_request", *options, *more_options]
            with subprocess.Popen(command, cwd=self.root, env=variables, stdout=log, stderr=log) as act:
                while act.poll() is None:
                    if self.ending.read_text() == "hanging":
                        self.ending.write_text("cancelled")
                        act.send_signal(signal.SIGINT)  # The first one cancels the run's jobs.
                    time.sleep(0.1)
            log.seek(0)
            return Run(
                act.returncode, [json.loads(line) if line[0] == "{" else {"msg": line} for line in log]
            )


def tool(name):
    fetcher = Path(__file__).parents[4] / "tools" / "conda_tools.py"
    return subprocess.check_output([sys.executable, fetcher, name], text=True).strip()


@pytest.fixture(scope="session")
def program():
    can_isolate = subprocess.run(["env", *ISOLATED, "true"], capture_output=True).returncode == 0
    return [*(ISOLATED if can_isolate else ()), tool("act")]


@pytest.fixture
def act(user, program, tmp_path):
    return Act(user, program, tmp_path)


def assert_red(run, *causes):
    assert (run.code, run.endings.get("gate")) == (1, "failure"), run.log()
    for cause in ("Gate failed", *causes):
        assert cause in run.log("gate"), run.log()


def test_green_when_every_job_passes(act):
    run = act.pull_request("pass")
    assert run.endings == {"matrix": "success", "on-cpu": "success", "gate": "success"}, run.log()
    assert run.code == 0
    assert "Gate passed: 1 passed" in run.log("gate")


def test_red_when_a_job_fails(act):
    assert_red(act.pull_request("fail"), "on-cpu ended as failure", "file=tests/test_it.py,line=7")


def test_red_when_a_job_is_cancelled(act):
    run = act.pull_request("hang")
    assert act.ending.read_text() == "cancelled", run.log()
    assert_red(run, "on-cpu ended as")  # act says `failure` where GitHub says `cancelled`.


def test_red_when_a_job_is_skipped(act):
    matrix = act.root / "matrix.yaml"
    matrix.write_text(matrix.read_text().replace("cpu: {}", "cpu: {runner: self-hosted}"))
    act.attn_qa("workflow")
    assert_red(act.pull_request("pass", fork=True), "on-cpu ended as skipped", "adds the label run-l3")


def test_a_change_to_docs_alone_starts_no_suite_and_is_green(act):
    with act.editing_matrix() as matrix:
        matrix["ci"]["ignore_paths"] = ["docs"]
    write_files(act.root, {"docs/guide.md": "More words"})
    run = act.pull_request("fail")
    assert (run.code, run.ran) == (0, {"matrix": "success", "gate": "success"}), run.log()
    assert "No suite is due" in run.log("gate")


@pytest.fixture
def with_l3(act):
    """FA4 and torch are stand-ins, and the machine has no GPU, so the suite is on a self-hosted CPU."""
    files = {"tests/test_kernel.py": KERNEL_TEST, "envs/fa4.in": "pytest\nflash-attn-4\ntorch==2.11.0\n"}
    write_files(act.root, files)
    with act.editing_matrix() as matrix:
        matrix["architectures"]["own"] = {"runner": "self-hosted"}
        matrix["environments"]["fa4"] = {"generation": "fa4"}
        matrix["suites"]["l0_cpu"]["tests"] = ["tests/test_it.py"]
        matrix["suites"]["l3_fa4"] = {
            "level": "L3",
            "environment": "fa4",
            "architectures": ["own"],
            "tests": ["tests/test_kernel.py"],
            "when": ["label", "nightly"],
        }
    return act


def test_a_kernels_upgrade_starts_its_suite_with_no_label_and_is_red_without_that_result(with_l3):
    act = with_l3
    write_files(act.root, {"model.py": ""})
    run = act.pull_request("pass")
    assert (run.code, "on-own" in run.ran) == (0, False), run.log()

    build_wheel(act.user.wheels, "flash-attn-4", "4.0.0b44", FA4, requires=["torch"])
    try:
        act.attn_qa("lock", "fa4", "--upgrade-package", "flash-attn-4")
        run = act.pull_request("pass")
    finally:
        next(act.user.wheels.glob("flash_attn_4-4.0.0b44-*")).unlink()
    assert (run.code, run.ran.get("on-own")) == (0, "success"), run.log()
    assert "Gate passed: 2 passed" in run.log("gate")
    assert "flash-attn-4 changes from 4.0.0b43 to 4.0.0b44" in run.log("gate")

    assert_red(act.pull_request("pass", fork=True), "l3_fa4 on own: missing")
    assert_red(act.pull_request("pass", draft=True), "l3_fa4 on own: missing", "is a draft")


def test_a_failing_check_keeps_a_due_suite_off_ones_own_runner(with_l3):
    write_files(
        with_l3.root, {"tests/test_kernel.py": KERNEL_TEST + "# Changed.\n", "tests/test_stray.py": ""}
    )
    run = with_l3.pull_request("pass")
    assert run.ran == {"matrix": "failure", "gate": "failure"}, run.log()
    assert_red(run, "it starts only after matrix passed")


def test_dependabots_pins_end_green_as_the_manual_says(with_l3):
    act, path = with_l3, with_l3.root / ".github/workflows/attn-qa.yml"
    commit, release = ACTIONS["actions/checkout"]
    path.write_text(bumped := path.read_text().replace(f"{commit} # {release}", f"{'a' * 40} # v99.0.0"))
    header = re.findall(r"(?m)^#.*\n", (act.root / "envs/fa4.txt").read_text())
    write_files(act.root, {"envs/fa4.in": "pytest\nflash-attn-4\ntorch==2.12.0\n"})
    act.attn_qa("lock")
    body = re.sub(r"(?m)^#.*\n", "", (act.root / "envs/fa4.txt").read_text())
    write_files(act.root, {"envs/fa4.txt": "".join(header) + body})  # Dependabot leaves the header as it was.
    assert_red(act.pull_request("pass"), "Run `attn-qa lock`")

    act.attn_qa("lock")
    act.attn_qa("generate")
    assert path.read_text() == bumped
    assert (act.root / "envs/fa4.txt").read_text().endswith(body)
    run = act.pull_request("pass")
    assert (run.code, run.ran.get("on-own")) == (0, "success"), run.log()


def test_a_fork_installs_attn_qa_though_the_matrix_names_no_source(act):
    for wheel in act.root.glob("envs/*.whl"):
        wheel.unlink()
    with act.editing_matrix() as matrix:
        matrix["ci"].pop("install", None)
    run = act.pull_request("pass", fork=True)
    assert run.code == 0, run.log()
    assert "Gate passed: 1 passed" in run.log("gate")


def test_a_sharded_suite_with_two_variants_is_green_whole_and_red_with_a_shard_missing(act):
    ran, left_out = act.folder / "ran", act.folder / "left-out"
    write_files(act.root, {"tests/test_more.py": VARIED_TESTS.format(ran=str(ran)), left_out: "none"})
    write_files(act.root, {"envs/varied.in": "pytest\ntorch\n"})
    with act.editing_matrix() as matrix:
        matrix["environments"] = {"varied": {"generation": "none", "vary": {"torch": ["2.9.1", "2.11.0"]}}}
        matrix["architectures"]["cpu"] = {"launcher": ["sh", "-c", LAUNCHER.format(left_out=left_out), "sh"]}
        matrix["suites"]["l0_cpu"] |= {
            "environment": "varied",
            "tests": ["tests"],
            "shards": 2,
            "min_passed": 4,
        }
    run = act.pull_request("pass")
    assert (run.code, set(run.endings.values())) == (0, {"success"}), run.log()
    assert "Gate passed: 4 passed" in run.log("gate")
    assert sorted(ran.read_text().splitlines()) == [f"{v} {n}" for v in ("2.11.0", "2.9.1") for n in range(3)]

    left_out.write_text("torch-2.9.1 2/2")
    run = act.pull_request("pass")
    assert [job for job, ending in run.endings.items() if ending != "success"] == ["gate"], run.log()
    assert_red(run, "l0_cpu on cpu, torch-2.9.1, shard 2/2: missing")


def test_a_projects_own_workflow_calls_it_and_a_secret_reaches_the_tests(act):
    needs_secret = "import os\ndef test_it():\n    assert os.environ['HF_TOKEN'] == 'a made-up token'\n"
    write_files(act.root, {"tests/test_it.py": needs_secret, ".github/workflows/ci.yml": CALLER})
    with act.editing_matrix() as matrix:
        matrix["ci"] |= {"workflow": "reusable", "secrets": {"HF_TOKEN": ["l0_cpu"]}}
    run = act.pull_request("pass", "--secret=HF_TOKEN=a made-up token")
    assert run.code == 0, run.log()
    assert "Gate passed: 1 passed" in run.log("gate")


@pytest.mark.parametrize("form", ["standalone", "reusable"])
def test_a_workflow_with_every_feature_passes_actionlint_and_zizmor(tmp_path, capsys, form):
    project = CiProject(tmp_path / "project", capsys)
    project.matrix["architectures"]["h100"]["launcher"] = ["srun", "--gpus=8"]
    project.matrix["architectures"]["b200"] |= {"runner": {"group": "gpus", "labels": ["b200"]}}
    project.matrix["architectures"]["b200"]["container"] = f"example.invalid/torch@sha256:{'0' * 64}"
    project.matrix["suites"]["l3"] |= {"when": ["label", "push", "nightly"], "canary": True}
    project.matrix["ci"] |= {"workflow": form, "secrets": {"HF_TOKEN": ["l3"]}, "submodules": True}
    project.divide()
    project.run("workflow").succeeded()
    if form == "reusable":
        write_files(project.root, {".github/workflows/ci.yml": CALLER})
    for linter in ([tool("actionlint")], [Path(sys.executable).with_name("zizmor"), "--offline", ".github"]):
        done = subprocess.run(linter, cwd=project.root, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
