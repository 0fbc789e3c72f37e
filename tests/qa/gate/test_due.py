"""What a pull request makes due. In each case only l0 has a result, so the gate is red if l3 is due."""

import json
import os
import subprocess

import pytest
from ci_project import PINS, attn_qa, commit_all, git, write_files

FILES = {
    "README.md": "",
    "docs/guide.md": "",
    "src/model.py": "",
    "src/kernels/fast.cu": "a kernel\n" * 20,
    "pyproject.toml": "[project]\nname = 'a'\n",
    "tests/cpu/test_cpu.py": "",
    "tests/cpu/conftest.py": "",
    "tests/cpu/shapes.py": "from . import sizes\n",
    "tests/cpu/sizes.py": "",
    "tests/cpu/plugin.py": "",
    "tests/cpu/own_helper.py": "",
    "tests/cpu/test_base.py": "",
    "tests/gpu/test_gpu.py": "from cpu import shapes\nimport test_base\npytest_plugins = ['cpu.plugin']\n",
    "tests/gpu/cases.json": "",
    "tests/support/reference.py": "",
}


class PullRequest:
    def __init__(self, project):
        self.project, self.root, self.matrix = project, project.root, project.matrix
        self.l0, self.l3 = (project.matrix["suites"][name] for name in ("l0", "l3"))
        self.l3["paths"] = ["src/kernels/**"]
        self.matrix["ci"]["ignore_paths"] = ["docs", "**/*.md"]
        self.begin(FILES)

    def begin(self, files=None):
        """All that was done so far is the base."""
        write_files(self.root, files or {})
        self.base = self.project.commit()

    def edit(self, *names):
        for name in names:
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a") as file:
                file.write("# Changed.\n")

    def gate(self, *options):
        self.project.commit()
        self.project.result("l0", "cpu")
        return self.project.gate("--base", self.base, "--label", "coverage-approved", *options)

    def due(self):
        """By the plan. The gate must agree."""
        verdict = self.gate()
        plan = json.loads(self.project.run("plan", "--json", "--base", self.base).succeeded())
        suites = {job["suite"] for job in plan["jobs"]}
        verdict.failed("l3 on h100: missing") if "l3" in suites else verdict.succeeded()
        return suites


@pytest.fixture
def pull(project):
    return PullRequest(project)


def test_a_change_to_docs_alone_needs_no_result(pull):
    pull.edit("README.md", "docs/guide.md", "docs/new/picture.svg", "src/kernels/NOTES.md")
    pull.project.commit()
    pull.project.gate("--base", pull.base).succeeded("No suite is due")
    assert "No suite is due" in pull.project.run("plan", "--base", pull.base).succeeded()


def test_an_upgrade_of_a_kernel_is_red_until_its_suite_has_run(pull):
    pull.project.lock("fa4", {"torch": "2.11.0", "flash-attn-4": "4.0.0b33"})
    pull.begin()
    pull.project.lock("fa4", {"torch": "2.12.0", "flash-attn-4": "4.0.0b43"})
    pull.gate().failed("l3 on h100: missing", "envs/fa4.txt: flash-attn-4 changes from 4.0.0b33 to 4.0.0b43")
    pull.project.result("l3", "h100")
    pull.project.gate("--base", pull.base).succeeded("Not run on B200 or newer")


@pytest.mark.parametrize(
    ("name", "suites"),
    [
        ("src/model.py", "l0"),
        ("src/kernels_old.py", "l0"),
        ("src/kernels/fast.cu", "l0 l3"),
        ("src/kernels/new/.hidden", "l0 l3"),
        ("pyproject.toml", "l0"),
        ("tests/cpu/test_cpu.py", "l0"),
        ("tests/cpu/conftest.py", "l0"),
        ("tests/cpu/own_helper.py", "l0"),
        ("tests/gpu/README.md", ""),
        ("tests/gpu/test_gpu.py", "l0 l3"),
        ("tests/gpu/test_new.py", "l0 l3"),
        ("tests/gpu/cases.json", "l0 l3"),
        ("tests/support/reference.py", "l0 l3"),
        ("tests/data/golden.bin", "l0 l3"),
        ("tests/conftest.py", "l0 l3"),
        ("conftest.py", "l0 l3"),
        ("pytest.ini", "l0 l3"),
        ("tests/cpu/shapes.py", "l0 l3"),
        ("tests/cpu/sizes.py", "l0 l3"),
        ("tests/cpu/plugin.py", "l0 l3"),
        ("tests/cpu/test_base.py", "l0 l3"),
    ],
)
def test_a_file_makes_due_the_suites_that_it_reaches(pull, name, suites):
    pull.edit(name)
    assert pull.due() == set(suites.split())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pyproject.toml", "[tool.pytest.ini_options]\naddopts = '-k nothing'\n"),
        ("pyproject.toml", "not TOML ["),
        ("setup.cfg", "[tool:pytest]\naddopts = -k nothing\n"),
        ("tox.ini", "[pytest]\naddopts = -k nothing\n"),
    ],
)
def test_pytests_settings_reach_every_suite(pull, name, text):
    write_files(pull.root, {name: text})
    assert "l3" in pull.due()


def test_a_test_that_cannot_be_parsed_may_import_anything(pull):
    pull.begin({"tests/gpu/test_later.py": "lazy import own_helper\n"})
    pull.edit("tests/cpu/own_helper.py")
    assert "l3" in pull.due()


def test_helpers_count_where_test_folders_does_not_reach(pull):
    pull.l3["tests"] = ["pkg/test/gpu/test_a.py::test_one"]
    pull.begin({"pkg/test/gpu/test_a.py": ""})
    pull.edit("pkg/test/utils.py")
    assert "l3" in pull.due()


@pytest.mark.parametrize("name", ["ci/run.sh", "ci/gpu.ini", "tests/cpu/test_cpu.py"])
def test_a_command_owns_the_files_that_it_names_and_any_test(pull, name):
    del pull.l3["tests"]
    pull.l3["command"] = ["bash", "./ci/run.sh", "--config=ci/gpu.ini"]
    pull.begin()
    pull.edit(name)
    assert "l3" in pull.due()


def test_what_a_machines_setup_installs_from_counts(pull):
    pull.matrix["architectures"]["h100"]["setup"] = ["nvidia-smi; pip install -r 'ci/pins.txt'"]
    pull.begin({"ci/pins.txt": ""})
    pull.edit("ci/pins.txt")
    assert "l3" in pull.due()
    (pull.root / "ci/pins.txt").unlink()
    assert "l3" in pull.due()


@pytest.mark.parametrize(
    ("command", "changed", "due"),
    [
        ("env --chdir=ci bash run.sh", "ci/run.sh", True),
        ("bash ci/run.sh", "ci/lib/inner.sh", True),
        ("bash ci/run.sh", "ci/pins.txt", True),
        ("bash ci/run.sh", "ci/other.sh", False),
        ("bash ci/run.sh", "README.md", False),
        ("make gpu", "Makefile", True),
        ("make gpu", "ci/pins.txt", True),
        ("python -m ci.smoke", "ci/smoke.py", True),
        ("pytest -p smoke", "ci/smoke.py", True),
    ],
)
def test_what_a_command_runs_counts_from_any_folder_and_cannot_be_ignored(pull, command, changed, due):
    pull.l3["command"] = command.split()
    pull.matrix["ci"]["ignore_paths"] = ["**"]
    pull.begin(
        {
            "Makefile": "gpu:\n\tsh ci/run.sh\n",
            "ci/run.sh": '# See README.md\n. "$(dirname "$0")/lib/inner.sh"\n',
            "ci/lib/inner.sh": "pip install -r pins.txt || sh run.sh\n",
        }
    )
    pull.edit(changed)
    assert ("l3" in pull.due()) == due


@pytest.mark.parametrize(("name", "due"), [("tests/gpu/test_gpu.py", True), ("src/model.py", False)])
def test_a_command_owns_every_test_where_the_matrix_names_no_test_folder(pull, name, due):
    del pull.l3["tests"]
    pull.l3["command"], pull.matrix["test_folders"] = ["python", "-m", "unittest"], []
    pull.begin()
    pull.edit(name)
    assert ("l3" in pull.due()) == due


@pytest.mark.parametrize("name", ["tests/gpu/reference.cu", "tests/gpu/launch.sh"])
def test_code_in_any_language_cannot_be_ignored_among_tests(pull, name):
    pull.matrix["ci"]["ignore_paths"] = ["**"]
    pull.begin()
    pull.edit(name)
    assert pull.due() == {"l3"}


@pytest.mark.parametrize(
    ("name", "text", "due"),
    [
        ("pyproject.toml", "[project]\ndependencies = ['flash-attn-4==4.0.0b43']", True),
        ("uv.lock", "", True),
        ("requirements/gpu.txt", "torch==2.12.0", True),
        ("environment.yml", "dependencies: [pytorch=2.12]", True),
        ("docker/Dockerfile.ci", "FROM pytorch:26.01", True),
        ("docs/requirements.txt", "flash_attn==2.8.3", True),
        ("docs/requirements.txt", "sphinx==9", False),
        ("src/model.py", "import torch", False),
    ],
)
def test_an_existing_python_is_due_when_what_it_is_installed_from_changes(pull, name, text, due):
    pull.matrix["environments"]["fa4"] = {"generation": "fa4", "existing": True}
    pull.begin()
    write_files(pull.root, {name: text})
    assert ("l3" in pull.due()) == due


@pytest.mark.parametrize(("old", "new", "due"), [("b43", "b44", True), ("14", "15", False)])
def test_a_kernels_pin_that_moves_in_the_project_and_not_in_its_lock_counts(pull, old, new, due):
    text = "[project]\nname = 'a'\ndependencies = [\n'flash-attn-4==4.0.0b43',\n'rich==14',\n]"
    pull.matrix["environments"]["fa4"]["project"] = "editable"
    pull.begin({"pyproject.toml": text})
    write_files(pull.root, {"pyproject.toml": text.replace(old, new)})
    assert ("l3" in pull.due()) == due


def test_a_file_that_one_suite_names_does_not_make_its_folder_that_suites_alone(pull):
    pull.l0["args"] = ["--cases=tests/data/a.json"]
    pull.begin({"tests/data/a.json": ""})
    pull.edit("tests/data/b.json")
    assert "l3" in pull.due()


@pytest.mark.parametrize("route", ["lock", "uv.lock", "external"])
@pytest.mark.parametrize(("changed", "due"), [("vendor/fa/a.cu", True), ("vendor/other/a.cu", False)])
def test_the_sources_of_a_kernel_package_in_the_repository_count(pull, route, changed, due):
    environment = pull.matrix["environments"]["fa4"]
    files = {"vendor/fa/pyproject.toml": "[project]\nname = 'flash-attn-4'\n"}
    if route == "lock":
        files["envs/fa4.txt"] = "-e ./vendor/fa\n"
    elif route == "external":
        environment["external"] = [{"name": "flash-attn-4", "version": "4.0.0b43", "sdist": "vendor/fa"}]
    else:
        environment["uv_lock"] = "uv.lock"
        package = "[[package]]\nname = '{}'\nsource = {{editable = '{}'}}\n".format
        files["uv.lock"] = package("flash-attn-4", "vendor/fa") + package("my-attn", ".")
    pull.begin(files)
    pull.edit(changed)
    pull.project.commit()
    assert ("nox -s l3" in pull.project.run("plan", "--base", pull.base).succeeded()) == due


def test_a_search_for_faults_owns_no_test(pull):
    pull.matrix["suites"]["l3"] = {"level": "L3", "environment": "fa4", "architectures": ["h100"], "fuzz": 9}
    pull.begin()
    pull.edit("tests/conftest.py")
    assert pull.due() == {"l0"}


def test_a_kernels_reader_counts(pull):
    pull.matrix["kernels"] = {"mine": {"forward": ["pkg:fwd"], "reader": "pkg.readers:mine"}}
    pull.begin()
    pull.edit("src/pkg/readers.py")
    assert "l3" in pull.due()


@pytest.mark.parametrize(
    "command",
    [
        "mv src/kernels/fast.cu docs/fast.md",
        "mv docs/guide.md src/kernels/guide.cu",
        "mv tests/gpu/test_gpu.py tests/cpu/test_gpu.py",
        "rm src/kernels/fast.cu",
        "rm tests/gpu/test_gpu.py",
        "rm tests/cpu/sizes.py",
    ],
)
def test_a_file_that_is_renamed_or_deleted_counts(pull, command):
    git(pull.root, "config", "diff.renames", "copies")
    git(pull.root, *command.split())
    assert "l3" in pull.due()


def test_a_new_mode_counts(pull):
    (pull.root / "src/kernels/fast.cu").chmod(0o755)
    assert "l3" in pull.due()


@pytest.mark.parametrize(
    "name",
    [
        "a b.cu",
        "é.cu",
        'a"b\\c',
        "a.md\nb",
        "a.md\n",
        "\n::error::a",
        "-a",
        "*",
        "[red]",
        os.fsdecode(b"\xff"),
    ],
    ids=ascii,
)
def test_an_odd_name_counts_and_stays_text(pull, name):
    pull.edit(f"src/kernels/{name}")
    assert "l3" in pull.due()
    assert "\n::error" not in pull.gate("--summary", pull.root.parent / "summary.md").text


@pytest.mark.parametrize(
    ("links", "changed"),
    [
        ({"src/kernels/shared.cu": "../../docs/shared.md"}, "docs/shared.md"),
        ({"src/kernels/more": "../../extra"}, "extra/a.cu"),
        ({"src/kernels/first": "../second", "src/second": "../docs/guide.md"}, "docs/guide.md"),
        ({"tests/gpu/test_shared.py": "../../examples/demo.py", "loop": "loop"}, "examples/demo.py"),
    ],
)
def test_a_file_counts_under_the_names_of_its_links(pull, links, changed):
    for link, target in links.items():
        (pull.root / link).symlink_to(target)
    pull.begin({changed: ""})
    pull.edit(changed)
    assert "l3" in pull.due()


@pytest.mark.parametrize(
    ("glob", "due"), [("vendor/fa/**/*.cu", True), ("**/*.cu", True), ("vendor/b/*", False)]
)
def test_a_submodule_that_moves_may_have_changed_any_of_its_files(pull, glob, due):
    pull.l3["paths"] = [glob]
    write_files(pull.root, {"vendor/fa/csrc/a.cu": ""})
    commit_all(pull.root / "vendor/fa")
    pull.begin({".gitmodules": "[submodule 'fa']\npath = vendor/fa\nignore = all\n".replace("'", '"')})
    git(pull.root, "config", "diff.ignoreSubmodules", "all")
    moved = commit_all(pull.root / "vendor/fa")
    git(pull.root, "update-index", "--cacheinfo", f"160000,{moved},vendor/fa")
    assert ("l3" in pull.due()) == due


@pytest.mark.parametrize(
    ("place", "change", "due"),
    [
        ("suites.l3", {"min_passed": 4}, True),
        ("suites.l3", {"paths": ["src/none"]}, True),
        ("environments.fa4", {"variables": {"A": "1"}}, True),
        ("architectures.h100", {"container": "another:image"}, True),
        ("ci", {"secrets": {"TOKEN": ["l3"]}}, True),
        ("ci", {"python": "3.13"}, True),
        ("", {"pass_variables": ["NVTE_*"]}, True),
        ("", {"levels": {"L3": {"when": ["label"]}}}, True),
        ("suites.l3", {"shards": 1}, False),
        ("suites.l0", {"min_passed": 4}, False),
        ("environments.plain", {"variables": {"A": "1"}}, False),
    ],
)
def test_a_change_to_the_matrix_makes_due_the_suites_that_it_describes(pull, place, change, due):
    record = pull.matrix
    for key in filter(None, place.split(".")):
        record = record[key]
    record |= change
    assert ("l3" in pull.due()) == due


@pytest.mark.parametrize(
    ("pins", "due"),
    [
        ({"torch": "2.12.0"}, True),
        ({"flash-attn-4": "4.0.0b11"}, True),
        ({"nvidia-cutlass-dsl": "4.9.0"}, True),
        ({"triton": "3.6.0"}, True),
        ({"rich": "14.0"}, False),
    ],
)
def test_only_kernel_packages_and_torch_count_in_a_lock(pull, pins, due):
    pull.project.lock("fa4", PINS["fa4"] | pins)
    assert ("l3" in pull.due()) == due


def test_one_variants_lock_is_enough(pull):
    pull.project.divide()
    pull.begin()
    pull.project.lock("fa4.torch-2.10.0", {"torch": "2.10.0", "flash-attn-4": "4.0.0b44"})
    pull.gate().failed("envs/fa4.torch-2.10.0.txt: flash-attn-4 changes", "4 missing")


def test_a_lock_that_the_base_lacked_or_garbled_counts(pull):
    for damage in (lambda path: path.unlink(), lambda path: path.write_text("<<<<<<< HEAD\n")):
        damage(pull.root / "envs/fa4.txt")
        pull.begin()
        pull.project.lock("fa4", PINS["fa4"])
        assert "l3" in pull.due()


@pytest.mark.parametrize("change", ["lock", "record", "tests/gpu/test_gpu.py", "tests/conftest.py"])
def test_ignoring_everything_hides_none_of_a_suites_own_changes(pull, change):
    pull.matrix["ci"]["ignore_paths"] = ["**"]
    pull.begin()
    if change == "lock":
        pull.project.lock("fa4", PINS["fa4"] | {"flash-attn-4": "4.0.0b44"})
    elif change == "record":
        pull.l3["timeout"] = 1
    else:
        pull.edit(change)
    assert "l3" in pull.due()


@pytest.mark.parametrize(
    ("when", "changed", "labels", "due"),
    [
        (["pull_request"], "src/model.py", [], False),
        (["pull_request"], "src/model.py", ["run-l3"], True),
        (["label"], "README.md", ["run-l3"], True),
        (["nightly"], "src/kernels/fast.cu", [], True),
        (["nightly"], "tests/gpu/test_gpu.py", ["run-l3"], False),
    ],
)
def test_paths_beside_each_tier(pull, when, changed, labels, due):
    pull.l3["when"] = when
    pull.begin()
    pull.edit(changed)
    assert ("l3 on h100: missing" in pull.gate(*(f"--label={label}" for label in labels)).text) == due


@pytest.mark.parametrize("tier", ["merge_queue", "nightly", "manual"])
def test_the_other_tiers_skip_nothing(pull, tier):
    pull.edit("README.md")
    pull.gate("--event", tier).failed("1 passed, 1 missing")


def test_a_pull_request_that_changes_nothing_is_not_taken_for_one_of_docs(pull):
    assert pull.due() == {"l0"}


def test_every_commit_of_the_branch_counts_and_none_of_the_bases(pull):
    git(pull.root, "branch", "topic")
    pull.edit("src/kernels/fast.cu")
    pull.project.commit()
    git(pull.root, "switch", "--quiet", "topic")
    pull.base = "main"
    pull.edit("src/model.py")
    pull.project.commit()
    pull.edit("README.md")
    assert pull.due() == {"l0"}


def test_a_shallow_clone_is_red_without_its_base_and_compares_with_the_tip_when_it_has_that(pull, capsys):
    git(pull.root, "switch", "--quiet", "--create", "topic")
    for name in ("src/kernels/fast.cu", "README.md"):
        pull.edit(name)
        pull.project.commit()
    pull.project.result("l0", "cpu")
    clone = pull.root.parent / "clone"
    subprocess.run(["git", "clone", "--quiet", "--depth=1", pull.root.as_uri(), clone], check=True)
    options = ("--base", pull.base, "--matrix", clone / "matrix.yaml")
    attn_qa(capsys, "gate", pull.project.results, *options).failed(pull.base)
    attn_qa(capsys, "plan", *options).failed(pull.base)
    git(clone, "fetch", "--quiet", "--depth=1", "origin", "main")
    attn_qa(capsys, "gate", pull.project.results, *options).failed("no merge base", "l3 on h100: missing")


def test_a_diff_that_git_cannot_make_is_red(pull):
    pull.edit("src/model.py")
    pull.gate().succeeded()
    tree = git(pull.root, "rev-parse", f"{pull.base}:src")
    (pull.root / ".git/objects" / tree[:2] / tree[2:]).unlink()
    pull.project.gate("--base", pull.base).failed("`git diff")


def test_with_no_base_a_suite_with_paths_is_due(pull):
    pull.project.result("l0", "cpu")
    pull.project.gate().failed("no base is given", "l3 on h100: missing")
    pull.project.run("plan", "--base", "").failed("is empty")


def test_results_of_another_commit_are_not_judged_by_this_checkouts_diff(pull):
    pull.edit("src/kernels/fast.cu")
    pull.gate()
    git(pull.root, "switch", "--quiet", "--detach", pull.base)
    options = ("--base", pull.base, "--commit", pull.project.head)
    pull.project.gate(*options).failed("is not checked out", "l3 on h100: missing")


def test_undoing_a_change_in_the_working_tree_does_not_hide_it(pull):
    pull.edit("src/kernels/fast.cu")
    pull.gate()
    git(pull.root, "restore", f"--source={pull.base}", "src")
    pull.project.gate("--base", pull.base).failed("l3 on h100: missing")


@pytest.mark.parametrize(
    ("changed", "suites"),
    [("../common/a.h", "l0 l3"), ("../conftest.py", "l0 l3"), ("../src/kernels/a.cu", "l0"), ("docs/a", "")],
)
def test_a_matrix_in_a_subfolder_sees_the_whole_repository(pull, capsys, changed, suites):
    pull.l3["paths"].append("../common")
    pull.begin()
    (pull.root / "part").mkdir()
    git(pull.root, "mv", "matrix.yaml", "envs", "tests", "src", "part")
    git(pull.root, "config", "diff.relative", "true")
    base = commit_all(pull.root)
    pull.edit(f"part/{changed}")
    commit_all(pull.root)
    plan = attn_qa(capsys, "plan", "--json", "--base", base, "--matrix", pull.root / "part/matrix.yaml")
    assert {job["suite"] for job in json.loads(plan.text)["jobs"]} == set(suites.split())


def test_a_glob_that_matches_no_file_fails_the_check(pull):
    (pull.root / "empty_submodule").mkdir()
    pull.l3["paths"] += ["empty_submodule/csrc/*.cu", "**/*.cu", "src/", "!none"]
    pull.project.save()
    pull.project.run("check").succeeded()
    git(pull.root, "mv", "src/kernels", "src/cuda")
    pull.project.run("check").failed("suites.l3.paths: src/kernels/** matches no file")


def test_a_stack_that_is_known_not_to_work_is_named(pull):
    pull.project.lock("fa4", PINS["fa4"] | {"flash-attn-4": "4.0.0b11", "nvidia-cutlass-dsl": "4.9.0"})
    warning = "warning: fa4: flash-attn-4 4.0.0b11 needs nvidia-cutlass-dsl<4.6, and nvidia-cutlass-dsl 4.9.0"
    pull.gate().failed(warning)
    write_files(pull.root, {"envs/fa4.in": "flash-attn-4\n"})
    pull.project.run("lock", "--check", "fa4").succeeded(warning)
    pull.project.lock("fa4", PINS["fa4"] | {"nvidia-cutlass-dsl": "4.9.0"})
    assert "warning" not in pull.project.run("lock", "--check", "fa4").succeeded()
