"""A watched run becomes a suite with the same counts: first in its own Python, then in a locked venv."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_wheels
from ci_project import Output, attn_qa, commit_all, write_files
from init_project import PLAIN_TEST, asked, checked, pyproject
from run.conftest import DRIVER, FA4_INTERFACE
from uv import find_uv_bin

from attn_qa.adopt.origin import find_origin
from attn_qa.errors import QaError
from attn_qa.matrix.editing import set_environment
from attn_qa.results import read_result
from attn_qa.watch.variables import without_credentials

FA4 = {"flash_attn/cute/__init__.py": "", "flash_attn/cute/interface.py": FA4_INTERFACE}
TESTS = """\
import os, pytest, engine
from flash_attn.cute import interface
def test_forward(): interface._flash_attn_fwd()
def test_both(): interface._flash_attn_fwd(), interface._flash_attn_bwd()
def test_both_again(): test_both()
def test_variable(): assert os.environ["ROLLOUT_NAME"] == "vllm", os.getenv("DB_LOGIN")
def test_skips(): pytest.skip(f"no checkpoint in {os.getcwd()}/weights")
def test_never_skips():
    if not engine: pytest.skip("CUDA context corrupted")
@pytest.mark.slow
def test_slow(): pass
"""


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """Its engine runs on a newer cuDNN than it declares, and the index has later releases of both."""
    folder = tmp_path_factory.mktemp("image")
    wheels = folder / "wheels"
    tiny_wheels.pytest_wheelhouse(wheels)
    tiny_wheels.build_wheel(wheels, "flash-attn-4", "4.0.0b43", FA4)
    tiny_wheels.build_wheel(wheels, "unused")
    tiny_wheels.build_wheel(wheels, "ours")
    for version in ("1.0", "2.0"):
        tiny_wheels.build_wheel(wheels, "engine", version, requires=["cudnn-lib==0.9", "helper"])
        tiny_wheels.build_wheel(wheels, "cudnn-lib", version)
        tiny_wheels.build_wheel(wheels, "helper", version)
    uv = [find_uv_bin(), "--offline", "--no-config", f"--cache-dir={folder / 'uv'}"]
    subprocess.run([*uv, "venv", f"--python={sys.executable}", folder / "python"], check=True)
    install = [*uv, "pip", "install", f"--python={folder / 'python'}", "--no-index", f"--find-links={wheels}"]
    subprocess.run([*install, "pytest", "unused", "flash-attn-4==4.0.0b43"], check=True)
    subprocess.run([*install, "--no-deps", "engine==1.0", "cudnn-lib==1.0", "helper==1.0"], check=True)
    return folder


class Team:
    def __init__(self, root, image, capsys):
        self.root, self.capsys, self.reports = root, capsys, root.parent
        self.python = image / "python" / "bin" / "python"

    def start(self, *arguments, cwd=".", **variables):
        done = subprocess.run(
            [sys.executable, "-m", *map(str, arguments)],
            cwd=self.root / cwd,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return Output(done.returncode, done.stdout)

    def watch(self, *command, name="run", options=(), **more):
        report = self.reports / f"{name}.json"
        self.start("attn_qa", "run", *options, "--json", report, "--", *command, **more)
        return report

    def command(self, *arguments):
        done = attn_qa(self.capsys, *arguments)
        return Output(done.code, " ".join(done.text.split()))

    def passes_as(self, suite, report):
        self.start("nox", "-s", suite).succeeded()
        result = read_result(next(self.root.glob(f".nox/results/{suite}.*.json")))
        assert result.counts.model_dump() == json.loads(report.read_text())["observed"]["counts"]
        return result


@pytest.fixture
def team(tmp_path, image, capsys, monkeypatch):
    root = tmp_path / "project"
    write_files(root, {".gitignore": ".nox\n__pycache__\n", "tests/test_a.py": PLAIN_TEST})
    commit_all(root)
    monkeypatch.chdir(root)
    monkeypatch.setenv("PATH", f"{image / 'python' / 'bin'}:{root.parent / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("ATTN_QA_WHEELHOUSE", str(image / "wheels"))
    monkeypatch.setenv("UV_CACHE_DIR", str(image / "uv"))
    return Team(root, image, capsys)


def test_the_three_steps_keep_the_counts_the_variables_and_the_versions(team, image):
    write_files(team.root, {"tests/test_b.py": TESTS})
    variables = {
        "ROLLOUT_NAME": "vllm",
        "DB_LOGIN": "hunter2",
        "HF_TOKEN": "hf_abcdefgh",
        "OTHER": "elsewhere",
    }
    report = team.watch("pytest", "-m", "not slow", "tests/test_a.py", "tests/test_b.py", **variables)
    assert not [word for word in ("hunter2", "hf_abcdefgh", "elsewhere") if word in report.read_text()]
    team.command("init", "--from", report).succeeded("may read DB_LOGIN", "nox -s l3_fa4")
    write_files(team.root, {"tests/test_tomorrow.py": ""})
    suite = checked().suites["l3_fa4"]
    assert (suite.tests, suite.args, suite.variables) == (
        ("tests",),
        ("-m", "not slow"),
        {"ROLLOUT_NAME": "vllm"},
    )
    assert suite.allowed_skips == ("deselected by -m not slow", "no checkpoint in")
    assert (suite.min_passed, suite.min_calling, suite.min_calling_backward) == (6, 3, 2)
    commit_all(team.root)
    assert "unused" in team.passes_as("l3_fa4", report).environments[0].versions
    assert not list(image.glob("python/**/*attn_qa*"))
    team.command("gate", ".nox/results").succeeded("Gate passed")

    team.command("lock", "--from", report).succeeded("wrote envs/fa4.txt")
    assert {"engine==1.0", "flash-attn-4==4.0.0b43"} < set(asked(team.root, "fa4"))
    assert checked().environments["fa4"].overrides == ("cudnn-lib==1.0",)
    locked = team.passes_as("l3_fa4", report).environments[0].versions
    assert (locked["helper"], locked["cudnn-lib"], "unused" in locked) == ("1.0", "1.0", False)


def test_tests_that_get_their_gpu_from_a_helper_make_a_gpu_suite(team):
    driver = team.reports / "driver.so"
    compiler = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", driver]
    subprocess.run(compiler, input=DRIVER, text=True, check=True)
    write_files(team.reports, {"bin/nvidia-smi": "#!/bin/sh\necho '0, GPU-0, H100, 9.0, 580.1'\n"})
    (team.reports / "bin" / "nvidia-smi").chmod(0o755)
    helper = f"import ctypes\ncuda = ctypes.CDLL({str(driver)!r})\ncuda.start(9), cuda.make_context()"
    test = "import subprocess, sys\ndef test_it(): subprocess.run([sys.executable, 'device.py'], check=True)"
    write_files(team.root, {"device.py": helper, "tests/test_b.py": test})
    reports = [team.watch("pytest", name="all"), team.watch("pytest", "tests/test_a.py", name="plain")]
    team.command("init", "--from", *reports, "--runner", "h100").succeeded(
        "2 must pass on H100", "1 of its tests were not seen to use the GPU: tests/test_a.py::test_it"
    )
    matrix = checked()
    assert {name: suite.architectures for name, suite in matrix.suites.items()} == {
        "l0_gpu": ("sm90",),
        "l0_cpu": ("cpu",),
    }
    assert [each.labels for each in matrix.architectures.values()] == [("h100",), ("ubuntu-latest",)]
    team.passes_as("l0_gpu", reports[0])


def test_a_script_is_repeated_from_its_folder_with_the_kernel_that_was_expected(team):
    script = "set -e\npython -c 'import mine; mine.attend()'\npytest test_a.py"
    write_files(team.root, {"tests/all.sh": script, "tests/mine.py": "def attend(): pass"})
    report = team.watch("sh", team.root / "tests/all.sh", options=["--expect", "mine:attend"], cwd="tests")
    team.command("init", "--from", report).succeeded()
    suite = checked().suites["l0_cpu"]
    assert suite.command == ("env", "--chdir=tests", "sh", "../tests/all.sh")
    assert (suite.witness, suite.min_passed) == (("mine_attend",), 2)
    team.passes_as("l0_cpu", report)


def test_tests_that_ran_in_workers_are_counted_once(team):
    write_files(team.root, {"tests/test_b.py": "import pytest\ndef test_it(): pytest.skip('later')"})
    report = team.watch(
        sys.executable, "-m", "pytest", "-n2", CUDA_LAUNCH_BLOCKING="1", CUDA_VISIBLE_DEVICES="0"
    )
    team.command("init", "--from", report).succeeded()
    assert checked().suites["l0_cpu"].variables["CUDA_LAUNCH_BLOCKING"] == "1"
    assert "CUDA_VISIBLE_DEVICES" not in report.read_text()
    assert team.passes_as("l0_cpu", report).skip_reasons == {"later": 1}


QUOTING = """\
import os, pytest
@pytest.mark.parametrize("login", [os.environ["DB_LOGIN"]])
def test_id(login): pass
def test_login(): pytest.skip("the store turned away " + os.environ["DB_LOGIN"])
def test_backend(): pytest.skip("not for " + os.environ["BACKEND"])
"""


def test_a_value_that_the_report_withholds_is_quoted_nowhere(team):
    write_files(team.root, {"tests/test_b.py": QUOTING})
    variables = {
        "DB_LOGIN": "hunter2",
        "BACKEND": "sglang",
        "ATTN_LICENCE": "hunter2a8Xk29dLq0Zp",
        "TORCH_STORE": "me:hunter2b@db",
        "TORCH_CUDA_ARCH_LIST": "9.0a",
    }
    report = team.watch("pytest", **variables)
    team.command("init", "--from", report).succeeded("may read ATTN_LICENCE, BACKEND, DB_LOGIN")
    assert "hunter2" not in report.read_text() + (team.root / "matrix.yaml").read_text()
    suite = checked().suites["l0_cpu"]
    assert suite.allowed_skips == ("not for sglang", "the store turned away")
    assert suite.variables == {"TORCH_CUDA_ARCH_LIST": "9.0a"}


def test_a_credential_that_a_variable_put_into_the_command_is_masked(team):
    report = team.watch("pytest", "-o", "cache_dir=.nox/a8Xk29dLq0Zp77Tq", ANY_NAME="a8Xk29dLq0Zp77Tq")
    assert "a8Xk" not in report.read_text()
    team.command("init", "--from", report).failed("its command held a secret")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://host/t/a8Xk29dLq0Zp77Tq/a-1.whl", "https://host/t/****/a-1.whl"),
        ("https://host/a-1.whl?k=word#subdirectory=b", "https://host/a-1.whl?****#subdirectory=b"),
        (f"https://host/packages/{'a1' * 30}/a-1+cu12torch2cxx11abiTRUE.whl", None),
        (f"git+https://host/a.git@{'a1' * 20}", None),
    ],
)
def test_a_packages_url_keeps_no_token(url, shown):
    assert without_credentials(url) == (shown or url)


@pytest.mark.parametrize(("query", "origin"), [("", "attn-qa @ https://host/a.whl"), ("?k=word", None)])
def test_the_matrix_does_not_name_a_signed_url_of_attn_qa(tmp_path, monkeypatch, query, origin):
    direct = json.dumps({"url": f"https://host/a.whl{query}"})
    write_files(tmp_path, {"attn_qa-1.dist-info/direct_url.json": direct})
    monkeypatch.syspath_prepend(tmp_path)
    assert find_origin(tmp_path) == origin


def test_a_checkout_that_would_hide_the_installed_package_stays_off_the_path(team):
    files = {
        "engine/__init__.py": "raise SystemExit('not built')",
        "tests/test_b.py": "import engine\n" + PLAIN_TEST,
    }
    write_files(team.root, files)
    report = team.watch("pytest", "tests")
    team.command("init", "--from", report).succeeded()
    team.passes_as("l0_cpu", report)


class TestOneReport:
    @pytest.fixture(scope="class")
    @classmethod
    def stored(cls):
        return {}

    @pytest.fixture
    def changed(self, team, stored):
        """The report of one passing test, with other packages or fields."""
        if not stored:
            stored["text"] = team.watch(team.python, "-m", "pytest", "tests").read_text()

        def write(*packages, name="run", **fields):
            report = json.loads(stored["text"])
            report["observed"]["pythons"][0]["packages"] += [{"used": True, **each} for each in packages]
            for key, value in fields.items():
                (report if key in report else report["observed"])[key] = value
            (path := team.reports / f"{name}.json").write_text(json.dumps(report))
            return path

        return write

    @pytest.mark.parametrize(
        ("fields", "options", "cause"),
        [
            ({"exit_status": 1}, [], "a run that failed (exit status 1)"),
            ({"counts": {"passed": 3, "failed": 1}}, [], "failed tests: 1"),
            ({"counts": {}}, [], "no test passed"),
            ({"observed": None}, [], "Run the command again"),
            ({"pythons": []}, [], "no Python that could be watched"),
            ({"command": ["train", "--token=****"]}, [], "which no matrix may"),
            ({"kernels": 3}, [], "is no report of `attn-qa run --json`: kernels"),
            ({}, ["--generation=fa2"], "cannot go with --from"),
        ],
    )
    def test_one_that_cannot_give_a_suite_is_refused(self, team, changed, fields, options, cause):
        team.command("init", "--from", changed(**fields), *options).failed(cause)
        assert not (team.root / "matrix.yaml").exists()

    @pytest.mark.parametrize(
        ("reason", "allowed"),
        [
            ("/data/llama is not available", "/data/llama is not available"),
            ("{root}/weights is not available", "/weights is not available"),
            ("no /tmp/pytest-3/a", "no /tmp/pytest-3/a"),
            ("nothing was cached in /tmp/pytest-3/a", "nothing was cached in"),
            ("needs a GPU\nsorry", "needs a GPU"),
        ],
    )
    def test_a_skip_is_not_cut_down_to_words_that_allow_others(self, team, changed, reason, allowed):
        root = json.loads(changed().read_text())["observed"]["repository"]
        team.command("init", "--from", changed(skip_reasons={reason.format(root=root): 1})).succeeded()
        assert checked().suites["l0_cpu"].allowed_skips == (allowed,)

    def test_it_says_that_tests_outside_pytest_are_not_counted(self, team, changed):
        team.command("init", "--from", changed(pytest_runs=[])).succeeded(
            "How many tests l0_cpu runs or skips"
        )

    def test_a_projects_name_that_uv_refuses_is_blamed_on_its_file(self, team):
        write_files(team.root, {"pyproject.toml": "[project]\nname = 'my project'"})
        team.command("init", "--no-lock").failed("pyproject.toml: project.name")

    def test_a_matrix_is_replaced_only_by_force(self, team, changed):
        team.command("init", "--from", changed()).succeeded()
        team.command("init", "--from", changed(scheduled=True)).failed("--force replaces it")
        team.command("init", "--force", "--from", changed(scheduled=True)).succeeded()
        assert checked().suites["l0_cpu"].when == ("nightly", "manual")

    def test_jobs_with_other_packages_get_an_environment_each(self, team, changed):
        nightly = changed({"name": "torch", "version": "2.17.0.dev1+cpu"}, name="nightly")
        team.command("init", "--from", changed(), changed(name="again"), nightly).succeeded(
            "torch 2.17.0.dev1"
        )
        assert {name: suite.environment[0] for name, suite in checked().suites.items()} == {
            "l0_cpu": "cpu",
            "l0_cpu_again": "cpu",
            "l0_cpu_nightly": "cpu_nightly",
        }
        team.command("lock", "--from", nightly).failed("Name one of cpu, cpu_nightly")

    @pytest.mark.parametrize(
        "build", [{"version": "1.0+ours"}, {"version": "1.0", "url": "file:///opt/ours-1.0-py3-none-any.whl"}]
    )
    def test_a_build_of_unknown_origin_is_not_replaced_by_a_namesake(self, team, changed, build):
        report = changed({"name": "ours", **build})
        team.command("init", "--from", report).succeeded()
        team.command("lock", "--from", report).failed("no other machine could get ours 1.0", "--package")
        team.command("lock", "--from", report, "--package", "ours==3.0").failed("ours==3.0")
        assert checked().environments["cpu"].existing
        assert not list(team.root.glob("envs/cpu.*"))
        team.command("lock", "--from", report, "--package", "ours==1.0").succeeded()

    def test_a_uv_lock_that_has_the_versions_serves(self, team, changed, image):
        write_files(team.root, pyproject(rest="[dependency-groups]\nci = ['pytest']"))
        options = [
            "--offline",
            "--no-index",
            f"--find-links={image / 'wheels'}",
            f"--python={sys.executable}",
        ]
        subprocess.run([find_uv_bin(), "lock", *options], check=True)
        team.command("init", "--from", changed()).succeeded()
        team.command("lock", "--from", changed()).succeeded("built from your uv.lock")
        environment = checked().environments["cpu"]
        assert (environment.existing, environment.uv_lock, environment.dependency_groups) == (
            False,
            "uv.lock",
            ("ci",),
        )


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "\n    existing: true\n    python: '3.12'  # why\n",
            "\n    python: '3.12'  # why\n    exclude: [a]\n",
        ),
        (
            "\n    exclude:\n    - b\n    python: '3.12'\n    existing: true",
            "\n    python: '3.12'\n    exclude: [a]\n",
        ),
        (" {existing: true, python: '3.12'}  # why", " {python: '3.12', exclude: [a]}  # why"),
        (" {python: '3.12', existing: true}", " {python: '3.12', exclude: [a]}"),
    ],
)
def test_locking_changes_nothing_else_in_the_matrix(newline, before, after):
    before, after = (f"# é\nenvironments:\n  e:{text}".replace("\n", newline) for text in (before, after))
    assert set_environment(before, Path("m"), "e", {"existing": None, "exclude": ["a"]}) == after


def test_an_environment_that_is_tied_to_an_anchor_is_left_alone():
    text = "environments:\n  e: &e {existing: true, python: '3.12'}\n  other: *e\n"
    with pytest.raises(QaError, match="tied to an anchor"):
        set_environment(text, Path("m"), "e", {"existing": None})
