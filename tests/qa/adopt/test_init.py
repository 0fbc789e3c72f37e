"""What init reads from a repository, and what it leaves alone."""

import sys

import pytest
from ci_project import attn_qa, commit_all, write_files
from init_project import FA4_TEST, PLAIN_TEST, asked, checked, owned, pyproject

from attn_qa.matrix import load

FA4 = ("--generation", "fa4")
MARKERS = "[tool.pytest.ini_options]\nmarkers = ['gpu: needs one', 'no_gpu', 'slow']\n"


@pytest.mark.parametrize(
    ("dependency", "suite"),
    [
        ("flash_attn", "l0_fa2"),
        ("flash-attn-3", "l3_fa3"),
        ("flash-attn-4", "l3_fa4"),
        ("flash-attn; sys_platform == 'win32'", "l0_cpu"),
        ("einops", "l0_cpu"),
    ],
)
def test_the_generation_is_the_one_that_is_required(init, dependency, suite):
    init(pyproject(dependency) | FA4_TEST).succeeded(f"nox -s {suite}", "Not known", "--from RUN.json")
    assert owned() == {suite: ["tests"]}


def test_nothing_is_guessed_from_ci_dockerfiles_or_code(init, tmp_path):
    extras = "[project.optional-dependencies]\nnpu = ['torch==2.1.0', 'torch-npu']\nfast = ['flash-attn']"
    steps = "[{run: pip install -e .[npu] torch==2.17.0.dev1}, {run: ROLLOUT_NAME=vllm pytest tests}]"
    files = {
        ".github/workflows/a.yml": f"on: push\njobs: {{a: {{runs-on: ascend, steps: {steps}}}}}",
        "Dockerfile": "RUN pip install https://example.invalid/flash_attn-2.5.0-py3-none-any.whl",
        "tests/test_a.py": "import pytest, flash_attn\npytest.skip('requires at least 2 gpus')",
    }
    init(files | pyproject("torch", rest=extras)).succeeded(
        "what your CI installs and sets", "Whether your tests use flash-attn, which is optional"
    )
    ((name, suite),) = checked().suites.items()
    assert (name, suite.variables, suite.allowed_skips) == ("l0_cpu", {}, ())
    assert asked(tmp_path, "cpu") == ["torch==2.11.0", "pytest"]
    init({}, "--force", "--generation", "fa2").succeeded("the extra fast")
    assert checked().environments["fa2"].external[0].wheel is None


def test_a_registered_marker_divides_the_testpaths_between_the_devices(init, tmp_path):
    settings = MARKERS + "testpaths = 'mine/checks/'\naddopts = \"-n 2 -m 'not gpu and not slow'\""
    files = {"mine/checks/a_test.py": PLAIN_TEST, "tools/test_elsewhere.py": PLAIN_TEST}
    init(files | pyproject(rest=settings), "--generation=fa2").succeeded()
    write_files(tmp_path, {"mine/checks/new_test.py": PLAIN_TEST})
    assert owned() == {"l0_cpu": ["mine/checks"], "l0_fa2": ["mine/checks"]}
    cpu, gpu = checked().suites.values()
    assert (cpu.args, gpu.args) == (("-m", "not gpu and not slow"), ("-m", "gpu and not slow"))
    assert gpu.allowed_skips == ("deselected by -m gpu and not slow",)
    assert asked(tmp_path, "cpu") == ["torch==2.11.0", "pytest", "pytest-xdist"]
    init(pyproject("flash-attn", rest=settings), "--force").succeeded()
    assert {name: suite.args for name, suite in checked().suites.items()} == {"l0_fa2": ("-m", "not slow")}


def test_an_inline_table_may_span_lines_as_it_may_for_uv(init, tmp_path):
    source = "[tool.uv.sources]\nflash-attn = {\n  git = 'https://x.invalid/fa',\n  tag = 'v2.6.1',\n}"
    init(pyproject("flash-attn", rest=source) | FA4_TEST).succeeded()
    assert checked().environments["fa2"].external[0].sdist == "git+https://x.invalid/fa@v2.6.1"


def test_what_setup_py_computes_is_said_to_be_unknown(init, tmp_path):
    script = "needs = ['einops']\nneeds.append(choose())\nsetup(packages=[], install_requires=needs)"
    init({"setup.py": script}).succeeded("The requirements that setup.py computes")
    assert asked(tmp_path, "cpu") == ["torch==2.11.0", "pytest"]


@pytest.mark.parametrize(
    ("files", "torch"),
    [
        (pyproject("Torch==2.9.1"), "torch==2.9.1"),
        (pyproject("torch<2.10"), "torch<2.10"),
        (pyproject("torch==2.9.1+cu128"), "torch==2.9.1+cu128"),
        (pyproject("torch") | {"uv.lock": '[[package]]\nname = "torch"\nversion = "2.9.1"'}, "torch==2.9.1"),
        (
            pyproject("mine[gpu]", rest="[project.optional-dependencies]\ngpu = ['torch==2.8.0']"),
            "torch==2.8.0",
        ),
        ({"requirements.txt": "\ufefftorch==2.9.1  # pinned\r\n-e .\r\n"}, "torch==2.9.1"),
        ({"requirements.txt": "torch==2.9.1 \\\n    --hash=sha256:00\n"}, "torch==2.9.1"),
    ],
)
def test_it_keeps_the_torch_that_the_project_names(init, tmp_path, files, torch):
    init(files | FA4_TEST, *FA4).succeeded()
    assert asked(tmp_path, "fa4")[0] == torch
    assert "nvidia-cutlass-dsl==4.9.0" in asked(tmp_path, "fa4")  # Without the CUDA 13 extra.


@pytest.mark.parametrize(
    ("installed", "torch"), [("2.9.1+cu128", "2.9.1"), ("2.10.0a0+b558c98.nv25.11", "2.10.0")]
)
def test_it_keeps_the_torch_of_the_python_that_is_named(init, user, tmp_path, installed, torch):
    user.uv("venv", f"--python={sys.executable}", tmp_path / ".venv")
    (packages,) = tmp_path.glob(".venv/lib/*/site-packages")
    write_files(packages, {"torch-0.dist-info/METADATA": f"Name: torch\nVersion: {installed}\n"})
    init(pyproject("torch>=2.8"), "--python=.venv/bin/python").succeeded()
    assert asked(tmp_path, "cpu")[0] == f"torch=={torch}"


def test_a_test_group_brings_the_groups_that_it_includes(init, tmp_path):
    groups = (
        "[dependency-groups]\nTest = [{include-group = 'my.base'}]\nmy_base = ['numpy']\ndocs = ['sphinx']"
    )
    init(pyproject(rest=groups), "--tests", ".", "--tests", "./").succeeded()
    assert asked(tmp_path, "cpu") == ["torch==2.11.0", "numpy", "pytest"]


@pytest.mark.parametrize(("allowed", "python"), [(">=3.9", None), ("<3.11", "3.10"), ("==3.14.2", "3.14")])
def test_the_venvs_get_a_python_that_the_project_allows(init, allowed, python):
    init(pyproject(rest=f"requires-python = '{allowed}'")).succeeded()
    matrix, own = load("matrix.yaml"), f"3.{sys.version_info.minor}"
    assert (matrix.environments["cpu"].python or own) == (python or own)
    assert matrix.ci.python == ("3.14" if python == "3.14" else own)


def test_another_fa4_is_not_given_our_dsl(init, tmp_path):
    init(pyproject("flash-attn-4==4.0.0b24") | FA4_TEST).succeeded()
    assert asked(tmp_path, "fa4") == ["torch==2.11.0", "flash-attn-4==4.0.0b24", "pytest"]


def test_the_projects_own_uv_lock_can_be_the_environment(init, tmp_path):
    init(
        pyproject() | FA4_TEST | {"uv.lock": ""}, *FA4, "--uv-lock", "--extra", "gpu", "--runner", "gpu"
    ).succeeded()
    matrix = load("matrix.yaml")
    assert (matrix.environments["fa4"].uv_lock, matrix.environments["fa4"].extras) == ("uv.lock", ("gpu",))
    assert matrix.architectures["sm90_up"].labels == ("gpu",)
    assert not list(tmp_path.glob("envs/fa4.*"))


def test_a_noxfile_of_their_own_is_told_the_matrixs_name(init):
    init({"noxfile.py": ""}, "--matrix", "gpu.yaml").succeeded("attn_qa.register('gpu.yaml')")


def test_force_replaces_its_own_files_alone(init, tmp_path):
    init(FA4_TEST | {"noxfile.py": "# mine\n"}).succeeded()
    init({}, *FA4, "--force", "--package", "torch==2.9.1", "--runner", "gpu").succeeded("kept noxfile.py")
    assert asked(tmp_path, "fa4")[0] == "torch==2.9.1"
    assert checked().architectures["sm90_up"].labels == ("gpu",)


def test_it_says_which_of_its_files_git_ignores(init, tmp_path):
    write_files(tmp_path, {".gitignore": "env*/\n", "tests/test_a.py": PLAIN_TEST})
    commit_all(tmp_path)
    init({}).succeeded("git ignores envs/cpu.in,", "envs/cpu.txt, which CI needs")


def test_it_overwrites_nothing(init, tmp_path, capsys):
    mine = dict.fromkeys(["noxfile.py", "envs/fa4.in", ".github/actionlint.yaml"], "# mine\n")
    init(mine | FA4_TEST, *FA4).succeeded("kept noxfile.py", "Add to your noxfile.py")
    assert {name: (tmp_path / name).read_text() for name in mine} == mine
    attn_qa(capsys, "workflow", "--check").succeeded()
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert "wrote" not in init({}, "--generation", "fa2").succeeded("kept matrix.yaml")
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("files", "options", "cause"),
    [
        ({"pyproject.toml": "["}, [], "not valid TOML"),
        (pyproject(rest="requires-python = 'three'"), [], "requires-python"),
        (pyproject(rest="[dependency-groups]\ntest = 3"), [], "dependency-groups"),
        (pyproject(rest="[dependency-groups]\na = [{include-group = 'a'}]"), [], "a includes itself"),
        ({"poetry.lock": "[[package]]\nname = 'torch'\nversion = 'new'"}, [], "poetry.lock"),
        ({}, ["--python", "true"], "does not answer as Python"),
        ({}, ["--uv-lock"], "run `uv lock` first"),
        ({}, ["--extra", "gpu"], "no such extra"),
        ({}, ["--package", "two words"], "expected NAME==VERSION"),
        ({}, ["--hub-kernel", "someone/rope"], "expected a repository"),
        ({}, ["--python-version", "new"], "such as 3.12"),
        ({"pytest.ini": "testpaths"}, [], "cannot read pytest.ini"),
        ({"requirements.txt": "two words"}, [], "is no requirement"),
        ({}, ["--tests", "missing"], "--tests missing"),
        ({}, ["--python", "missing-python"], "missing-python"),
        ({}, ["--tests", ".."], "inside the matrix's folder"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(init, tmp_path, files, options, cause):
    init(files, *options).failed(cause)
    assert {path.name for path in tmp_path.iterdir()} == set(files)
