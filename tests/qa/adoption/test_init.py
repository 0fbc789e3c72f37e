"""What init reads from a repository, and what it leaves alone."""

import sys

import pytest
from ci_project import attn_qa, commit_all, write_files
from init_project import FA4_TEST, PLAIN_TEST, asked, checked, owned, pyproject

from attn_qa.matrix import load


@pytest.mark.parametrize(
    ("source", "suite"),
    [
        ("import flash_attn", "l0_fa2"),
        ("from flash_attn.bert_padding import pad_input", "l0_fa2"),
        ("import flash_attn_interface", "l3_fa3"),
        ("from flash_attn_3 import flash_attn_interface", "l3_fa3"),
        ("from flash_attn import cute", "l3_fa4"),
        ("import pytest; pytest.importorskip('flash_attn.cute.interface')", "l3_fa4"),
        ("import ring_flash_attn", "l0_fa2"),
        ("import flash_attn_like  # import flash_attn", "l0_cpu"),
        ("print 'import flash_attn'", "l0_cpu"),
        pytest.param("table = " + "1+" * 50_000 + "1", "l0_cpu", id="too deep to parse"),
    ],
)
def test_the_generation_is_the_one_imported(init, tmp_path, source, suite):
    venv = {"venv/pyvenv.cfg": "", "venv/lib/other.py": "import flash_attn_3"}
    init({"tests/test_a.py": source, **venv}).succeeded(f"nox -s {suite}")
    assert owned() == {suite: ["tests"]}


def test_each_test_goes_to_the_generations_that_it_reaches(init, tmp_path):
    files = {
        "src/mine/__init__.py": "",
        "src/mine/old.py": "from .kernels import fa2",
        "src/mine/kernels.py": "import flash_attn as fa2",
        "tests/test_old.py": "from mine import old",
        "tests/test_gpu.py": "DEVICE = 'cuda'",
        "tests/test_plain.py": "import mine",
    }
    init(files | FA4_TEST | pyproject("flash-attn==2.7.4", "einops>=0.8")).succeeded()
    assert owned() == {
        "l0_cpu": ["tests/test_plain.py"],
        "l0_fa2": ["tests/test_gpu.py", "tests/test_old.py"],
        "l3_fa4": ["tests/test_a.py", "tests/test_gpu.py"],
    }
    environments = load("matrix.yaml").environments
    assert environments["fa2"].external[0].version == "2.7.4"
    assert "flash-attn" in environments["fa4"].exclude
    assert asked(tmp_path, "cpu") == ["torch==2.11.0", "einops>=0.8", "pytest"]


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
    init(files | FA4_TEST).succeeded()
    assert asked(tmp_path, "fa4")[0] == torch
    assert "nvidia-cutlass-dsl==4.9.0" in asked(tmp_path, "fa4")  # Without the CUDA 13 extra.


@pytest.mark.parametrize(
    ("installed", "torch"), [("2.9.1+cu128", "2.9.1"), ("2.10.0a0+b558c98.nv25.11", "2.10.0")]
)
def test_it_keeps_the_torch_in_the_projects_venv(user, tmp_path, installed, torch):
    user.uv("venv", f"--python={sys.executable}", tmp_path / ".venv")
    (packages,) = tmp_path.glob(".venv/lib/*/site-packages")
    write_files(packages, {"torch-0.dist-info/METADATA": f"Name: torch\nVersion: {installed}\n"})
    write_files(tmp_path, pyproject("torch>=2.8") | FA4_TEST)
    done = user.run(sys.executable, "-m", "attn_qa", "init", "--no-lock", cwd=tmp_path)
    done.succeeded(f"Your torch is the build {installed}")
    assert asked(tmp_path, "fa4")[0] == f"torch=={torch}"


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
        pyproject() | FA4_TEST | {"uv.lock": ""}, "--uv-lock", "--extra", "gpu", "--runner", "gpu"
    ).succeeded()
    matrix = load("matrix.yaml")
    assert (matrix.environments["fa4"].uv_lock, matrix.environments["fa4"].extras) == ("uv.lock", ("gpu",))
    assert matrix.architectures["sm90_up"].labels == ("gpu",)
    assert not (tmp_path / "envs").exists()


def test_a_noxfile_of_their_own_is_told_the_matrixs_name(init):
    init({"noxfile.py": ""}, "--matrix", "gpu.yaml").succeeded("attn_qa.register('gpu.yaml')")


def test_force_replaces_its_own_files_alone(init, tmp_path):
    init(FA4_TEST | {"noxfile.py": "# mine\n"}).succeeded()
    init({}, "--force", "--package", "torch==2.9.1", "--runner", "gpu").succeeded("kept noxfile.py")
    assert asked(tmp_path, "fa4")[0] == "torch==2.9.1"
    assert checked().architectures["sm90_up"].labels == ("gpu",)


def test_it_says_which_of_its_files_git_ignores(init, tmp_path):
    write_files(tmp_path, {".gitignore": "env*/\n", "tests/test_a.py": PLAIN_TEST})
    commit_all(tmp_path)
    init({}).succeeded("git ignores envs/cpu.in, envs/cpu.txt")


def test_it_overwrites_nothing(init, tmp_path, capsys):
    mine = dict.fromkeys(["noxfile.py", "envs/fa4.in", ".github/actionlint.yaml"], "# mine\n")
    init(mine | FA4_TEST).succeeded("kept noxfile.py", "Add to your noxfile.py")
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
        ({}, ["--python", "true"], "list of its packages"),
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
