"""Tests land where the project's own configuration runs them."""

import pytest
from init_project import PLAIN_TEST, asked, checked, owned, pyproject, workflow

from attn_qa.adopt import shell

MARKED = "import pytest, mine\npytestmark = [pytest.mark.gpu]\ndef test_it(): pass\n"
OPTIONAL_FA2 = {"mine/__init__.py": "try:\n    import flash_attn\nexcept ImportError:\n    pass\n"}
SCRIPT = "import flash_attn, torch.distributed as d\nif __name__ == '__main__':\n    d.init_process_group()\n"
COMMIT = "0123456789" * 4


@pytest.mark.parametrize("ci", [{}, workflow("main", "pull_request", "ubuntu-latest", "pytest")])
def test_a_gpu_marker_divides_the_testpaths(init, ci):
    helpers = (
        "import pytest, torch\n"
        "MARKS = (pytest.mark.gpu, pytest.mark.skipif(not has_cuda, reason='Requires a GPU'))\n"
        "def requires_gpu(f):\n    return MARKS[0](MARKS[1](f))\n"
        "needs_fa2 = pytest.mark.skipif(True, reason='Requires flash-attn 2')\n"
        "needs_mps = pytest.mark.skipif(True, reason=f'Requires Metal, and has {0}')\n"
    )
    files = {
        "mine/testing.py": helpers,
        "mine/checks/a_test.py": "from mine.testing import *\n@requires_gpu\ndef test_gpu(): pass\n"
        + PLAIN_TEST,
        "mine/checks/b_test.py": "import mine  # 'cuda'\n" + PLAIN_TEST,
        "mine/checks/c_test.py": PLAIN_TEST,
        "tools/test_elsewhere.py": PLAIN_TEST,
    }
    settings = pyproject(rest="[tool.pytest.ini_options]\ntestpaths = 'mine/checks/'")
    init(files | settings | ci | OPTIONAL_FA2).succeeded(
        "`testpaths` in pyproject.toml", "3 of 4 test functions and scripts run (75%); with a GPU runner, 4"
    )
    assert owned() == {"l0_cpu": ["mine/checks"], "l0_fa2": ["mine/checks"]}
    cpu, gpu = checked().suites.values()
    assert (cpu.args, gpu.args) == (("-m", "not gpu"), ("-m", "gpu"))
    assert {"deselected by -m not gpu", "Requires a GPU", "Requires flash-attn 2"} < set(cpu.allowed_skips)
    assert gpu.allowed_skips == ("deselected by -m gpu", "Requires Metal, and has")


def test_the_selection_in_addopts_holds_on_both_devices(init):
    settings = {"pytest.ini": "\ufeff[pytest]\r\naddopts = -n 2 -m 'not gpu and not slow'\r\n"}
    init(settings | OPTIONAL_FA2 | {"tests/test_a.py": PLAIN_TEST, "tests/test_b.py": MARKED}).succeeded()
    assert [suite.args[1] for suite in checked().suites.values()] == [
        "not gpu and not slow",
        "gpu and not slow",
    ]


def test_the_workflows_decide_the_device_the_tier_and_the_variables(init, tmp_path):
    files = {f"tests/{name}.py": MARKED for name in ("unit/test_gpu", "e2e/test_run", "long/test_train")}
    files |= {"tests/unit/test_cpu.py": "import os\nos.getenv('MINE_FAST')\n" + PLAIN_TEST}
    files |= {"Makefile": "test:\n\t@MINE_FAST=1 UNREAD=1 python -m pytest tests/unit -k 'not big'\n"}
    files |= workflow("cpu", ["pull_request"], "ubuntu-24.04", "pip install -e '.[plots]'", "make test")
    files |= workflow(
        *("gpu", {"pull_request": None}, ["self-hosted", "h100"], "uv run pytest -m gpu ${{ matrix.tests }}"),
        strategy={"matrix": {"include": [{"tests": "tests/unit"}, {"tests": "tests/e2e/test_*.py"}]}},
    )
    files |= workflow("long", ["schedule"], "gpu", "cd tests && pytest long")
    extras = pyproject(rest="[project.optional-dependencies]\nplots = ['matplotlib']\ndocs = ['sphinx']")
    init(files | extras | OPTIONAL_FA2).succeeded("use the labels self-hosted, h100")
    assert owned() == {
        "l0_cpu": ["tests/unit"],
        "l0_fa2": ["tests/e2e", "tests/unit"],
        "nightly_fa2": ["tests/long"],
    }
    cpu, _, nightly = checked().suites.values()
    assert (cpu.args, cpu.variables) == (("-m", "not gpu", "-k", "not big"), {"MINE_FAST": "1"})
    assert nightly.when == ("nightly", "manual")
    assert asked(tmp_path, "cpu") == ["torch==2.11.0", "matplotlib", "pytest"]


def test_a_broken_workflow_is_passed_over(init):
    init({".github/workflows/a.yml": "jobs: [", "tests/test_a.py": PLAIN_TEST}).succeeded(
        "Passed over a workflow"
    )


def test_another_frameworks_folder_is_left_out(init):
    files = {
        "tests/jax/test_attention.py": "import jax  # 'cuda'\n" + PLAIN_TEST,
        "tests/pytorch/test_attention.py": "import torch, flash_attn\n" + PLAIN_TEST,
    }
    init(files).succeeded("Left tests/jax (1 file)")
    assert owned() == {"l0_fa2": ["tests/pytorch"]}


def test_scripts_run_as_the_projects_own_script_runs_them(init):
    runner = 'n=8\nall=(\n  test_ring.py # it\'s slow\n)\nfor t in "${all[@]}"; do\n'
    runner += "  torchrun --nproc_per_node $n test/$t compile > log\ndone\n"
    files = {"test/test_ring.py": SCRIPT, "test/test_other.py": SCRIPT, "test/all.sh": runner}
    init(files | {"test/test_utils.py": "def reference(): pass"}).succeeded("Scripts (2 files)")
    (suite,) = checked().suites.values()
    assert [" ".join(step.command) for step in suite.steps] == [
        "torchrun --standalone --nproc-per-node=2 test/test_other.py",
        "torchrun --standalone --nproc-per-node=8 test/test_ring.py compile",
    ]
    assert (suite.gpus, checked().generation(suite)) == (8, "fa2")


def test_pytest_is_never_given_a_script_or_a_file_that_the_project_hides(init):
    files = {"tests/test_ring.py": SCRIPT, "tests/test_a.py": PLAIN_TEST, "tests/old/test_b.py": PLAIN_TEST}
    init(files | {"tox.ini": "[pytest]\nnorecursedirs = old"}).succeeded()
    assert owned() == {"l0_cpu": ["tests/test_a.py"], "l0_fa2_scripts": [], "manual_cpu": ["tests/old"]}


def test_another_makers_hardware_is_tested_only_on_request(init):
    init(
        {"tests/test_input.py": PLAIN_TEST, "tests/test_ring_npu.py": SCRIPT}, "--generation", "none"
    ).succeeded()
    assert {name: suite.when for name, suite in checked().suites.items()} == {
        "l0_cpu": None,
        "manual_cpu_scripts": ("manual",),
    }


def test_no_cpu_suite_is_made_of_tests_that_all_skip_there(init):
    test = "import pytest, torch\n@pytest.mark.skipif(not torch.cuda.is_available(), reason='needs CUDA')\n"
    init({"tests/test_a.py": test + "def test_it(): SDPBackend.FLASH_ATTENTION"}).succeeded()
    ((name, suite),) = checked().suites.items()
    assert (name, suite.witness, suite.allowed_skips) == ("l0_gpu", ("flash",), ())


@pytest.mark.parametrize(
    ("source", "generation"),
    [
        ("torch.nn.attention.activate_flash_attention_impl('FA3')", "fa3"),
        ("torch.nn.attention.activate_flash_attention_impl('FA4')", "fa4"),
        ("load(attn_implementation='flash_attention_2')", "fa2"),
        (f"kernels.get_kernel('kernels-community/flash-attn3', revision='{COMMIT}')", "fa3"),
    ],
)
def test_a_kernel_that_is_never_imported_is_witnessed(init, source, generation):
    init({"model.py": source, "tests/test_a.py": "import model\nDEVICE = 'cuda'\n" + PLAIN_TEST}).succeeded()
    matrix = checked()
    assert [matrix.witnessed_kernels(suite) for suite in matrix.suites.values()] == [(generation,)]
    hub = matrix.environments[generation].hub_kernel
    assert (hub and hub.revision) == (COMMIT if "get_kernel" in source else None)


def test_fa2_goes_alongside_fa3_where_a_dependency_imports_it(init):
    files = {
        "mine/__init__.py": "import ring_flash_attn, flash_attn_interface",
        "tests/test_a.py": "import mine\n" + PLAIN_TEST,
    }
    init(files, "--generation", "fa3").succeeded("FA2 alongside, as ring_flash_attn")
    (environment,) = checked().environments.values()
    assert environment.alongside == ("fa2",)
    assert [external.name for external in environment.external] == ["flash-attn-3", "flash-attn"]


@pytest.mark.parametrize(
    ("script", "commands"),
    [
        ("a 'b; c' && d | e  # f", [("a", "b; c"), ("d",), ("e",)]),
        ("x=1; a $x ${y:-2} $(b c)", [("a", "1", "2", shell.UNKNOWN)]),
        (
            "cat <<EOF\nb\nEOF\nif true; then bash -c 'c \\\n d'; fi",
            [("cat",), ("true",), ("c", "d"), ("fi",)],
        ),
        ("for i in 1 2; do for j in x; do a $i$j; done; done; b", [("a", "1x"), ("a", "2x"), ("b",)]),
    ],
)
def test_shell_scripts_are_read_as_a_shell_would(script, commands):
    assert [command.words for command in shell.commands(script, {})] == commands


def test_nested_loops_cannot_stall_it():
    assert shell.commands("for i in 1 2 3 4 5 6 7 8 9; do\n" * 12 + "a\n" + "done\n" * 12, {})
