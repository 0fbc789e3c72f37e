"""What a project names is what gets installed, or init says why not."""

import hashlib
import subprocess
import sys

import pytest
import tiny_wheels
from ci_project import commit_all, write_files
from init_project import FA4_TEST, PLAIN_TEST, asked, checked, pyproject
from uv import find_uv_bin

from attn_qa import envs

FA2_TEST = {"tests/test_a.py": "import flash_attn\n" + PLAIN_TEST}
FA3_TEST = {"tests/test_a.py": "import flash_attn_interface\n" + PLAIN_TEST}
WHEEL = "flash_attn-2.7.4.post1+cu12torch2.8cxx11abiTRUE-cp312-cp312-linux_x86_64.whl"
URL = f"https://example.invalid/{WHEEL}"
ROPE = {"rope/pyproject.toml": "[project]\nname = 'our-rope'\nversion = '0.1'\n"}


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    for name, version in {"torch": "2.11.0", "our-rope": "9.0", "einops": "0.8", "pytest": "9.0"}.items():
        tiny_wheels.build_wheel(folder, name, version)
    return folder


@pytest.fixture
def offline(wheels, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("ATTN_QA_WHEELHOUSE", str(wheels))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "uv"))


def uv_lock(root, wheels):
    command = [
        find_uv_bin(),
        "lock",
        "--offline",
        "--no-index",
        f"--find-links={wheels}",
        f"--python={sys.executable}",
    ]
    subprocess.run(command, cwd=root, check=True, capture_output=True)


def locked(environment):
    return {pin.name: pin for pin in envs.current_lock(checked(), environment).pins}


@pytest.mark.parametrize(
    "files",
    [
        pyproject("our-rope", rest="[tool.uv.sources]\nour-rope = {path = 'rope'}"),
        pyproject(
            "our-rope", rest="[tool.uv]\nworkspace.members = ['r*']\nsources.our-rope.workspace = true"
        ),
        {"pyproject.toml": "[tool.poetry.dependencies]\nour_rope = {path = 'rope', develop = true}"},
        {"requirements.txt": "--pre\n-e rope/\n"},
    ],
    ids=["uv", "workspace", "poetry", "requirements"],
)
def test_a_local_package_wins_over_a_strangers_namesake(init, offline, tmp_path, files):
    init(files | ROPE | {"tests/test_a.py": PLAIN_TEST}, lock=True).succeeded()
    assert locked("cpu")["our-rope"].folder(tmp_path).resolve() == tmp_path / "rope"


@pytest.mark.parametrize(
    "files",
    [
        {"requirements.txt": f"flash-attn @ {URL}"},
        {"requirements.txt": f"{URL} --hash=sha256:00"},
        pyproject("flash_attn", rest=f"[tool.uv.sources]\nflash-attn = {{url = '{URL}'}}"),
        {"setup.py": f"needs = ['flash-attn @ {URL}']\nsetup(packages=[], install_requires=needs)"},
    ],
    ids=["named", "bare", "uv", "setup.py"],
)
def test_a_prebuilt_wheel_is_kept_with_its_python_and_torch(init, tmp_path, files):
    init(files | FA2_TEST).succeeded()
    environment = checked().environments["fa2"]
    assert [external.wheel for external in environment.external] == [URL]
    assert (environment.python or f"3.{sys.version_info.minor}") == "3.12"
    assert asked(tmp_path, "fa2") == ["torch==2.8.*", "einops", "pytest"]


def test_the_lock_holds_the_wheels_hash(init, offline, tmp_path):
    wheel = tiny_wheels.build_wheel(tmp_path / "wheels", "flash-attn", "2.7.4.post1")
    init({"requirements.txt": f"wheels/{wheel.name}"} | FA2_TEST, lock=True).succeeded()
    assert hashlib.sha256(wheel.read_bytes()).hexdigest() in (tmp_path / "envs" / "fa2.txt").read_text()


@pytest.mark.parametrize(
    ("files", "external"),
    [
        (pyproject("flash-attn>=2.5"), {"version": "2.8.3.post2"}),
        ({"requirements/base.txt": "flash-attn==2.4.2"}, {"version": "2.4.2"}),
        ({"setup.cfg": "[options]\ninstall_requires =\n  flash-attn==2.5.8"}, {"version": "2.5.8"}),
        (
            pyproject("flash-attn @ git+https://example.invalid/fa@v2.6.1"),
            {"version": "2.6.1", "sdist": "git+https://example.invalid/fa@v2.6.1"},
        ),
    ],
)
def test_fa2_is_the_one_that_the_project_names(init, files, external):
    init(files | FA2_TEST).succeeded()
    (found,) = checked().environments["fa2"].external
    assert found.model_dump(exclude_defaults=True) == {"name": "flash-attn", **external}


@pytest.mark.parametrize("requirement", ["torch==2.8.0", "torch>=2.4,<2.9", f"flash-attn @ {URL}"])
def test_pytorchs_wheel_of_fa3_is_not_given_to_a_torch_that_cannot_load_it(init, requirement):
    init({"requirements.txt": requirement} | FA3_TEST, "--generation=fa3").failed(
        "needs torch 2.9", "--package URL"
    )
    init({"requirements.txt": "torch==2.9.1\nflash-attn-3"}).succeeded()
    assert checked().environments["fa3"].external[0].index.endswith("/cu128")


@pytest.mark.parametrize(
    "requirement", ["flash-attn<2.7", "flash-attn @ git+https://example.invalid/fa@abc1234"]
)
def test_a_version_that_would_be_a_guess_is_asked_about(init, requirement):
    init(pyproject(requirement) | FA2_TEST).failed("Name its wheel, or one version, with --package")
    init({}, "--package", "flash-attn==2.6.3").succeeded()
    (external,) = checked().environments["fa2"].external
    assert (external.version, external.sdist) == ("2.6.3", requirement.partition(" @ ")[2] or None)


def test_a_hub_kernel_gets_a_suite_once_its_commit_is_known(
    init, offline, wheels, tmp_path_factory, monkeypatch
):
    flag = "--hub-kernel=someone/flash-attention-3"
    init(FA3_TEST, flag).failed("--hub-kernel someone/flash-attention-3@COMMIT")
    hub = tmp_path_factory.mktemp("hub")
    write_files(hub, {"someone/flash-attention-3/README.md": ""})
    commit = commit_all(hub / "someone" / "flash-attention-3")
    monkeypatch.setenv("HF_ENDPOINT", hub.as_uri())
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    tiny_wheels.build_wheel(wheels, "kernels")
    init({}, flag, lock=True).succeeded()
    assert checked().environments["fa3"].hub_kernel.revision == commit
    assert "kernels" in locked("fa3")


def test_poetrys_ranges_and_locked_versions_are_kept(init, tmp_path):
    table = "[tool.poetry.dependencies]\ntorch = '^2.8'\nnumpy = '~1.26.1'\nrich = '^0.3'\nrope = {git = 'https://x.invalid/r'}"
    commit = "a" * 40
    lock = "".join(
        f"[[package]]\nname = '{name}'\nversion = '{version}'\n"
        for name, version in [("torch", "2.9.1"), ("sympy", "1.13"), ("rope", "1")]
    )
    init(
        {"pyproject.toml": table, "poetry.lock": f"{lock}source.resolved_reference = '{commit}'"}
    ).succeeded()
    assert asked(tmp_path, "cpu")[:4] == [
        "torch==2.9.1",
        "numpy<1.27,>=1.26.1",
        "rich<0.4,>=0.3",
        f"rope @ git+https://x.invalid/r@{commit}",
    ]
    assert asked(tmp_path, "constraints") == ["sympy==1.13"]


@pytest.mark.parametrize(
    "rest", ["", "[dependency-groups]\ndev = ['pytest']\n[tool.uv]\ndefault-groups = []"]
)
@pytest.mark.parametrize("options", [[], ["--uv-lock"]])
def test_a_uv_lock_whose_export_lacks_pytest_is_used_with_it(init, offline, wheels, tmp_path, rest, options):
    write_files(tmp_path, pyproject("torch", rest=rest))
    uv_lock(tmp_path, wheels)
    init({"tests/test_a.py": PLAIN_TEST}, *options, lock=True).succeeded()
    assert checked().environments["cpu"].uv_lock == "uv.lock"
    assert locked("cpu").keys() == {"torch", "pytest"}


def test_missing_submodules_are_named_and_come_first(init):
    files = pyproject("our-rope", rest="[tool.uv.sources]\nour-rope = {path = 'deps/rope'}")
    files |= {".gitmodules": "[submodule 'rope']\n\tpath = deps/rope\n", "uv.lock": "version = 1"}
    init(files | FA4_TEST, "--uv-lock", lock=True).succeeded(
        "The submodules deps/rope are missing", "and run git submodule update --init --recursive attn-qa lock"
    )
    assert checked().ci.submodules


def test_rival_builds_of_torch_are_chosen_by_a_flag(init):
    extras = "".join(f"{name} = ['torch']\n" for name in ("cpu", "cu126", "cu128"))
    conflicts = "[tool.uv]\nconflicts = [[{extra = 'cpu'}, {extra = 'cu126'}, {extra = 'cu128'}]]"
    files = pyproject(rest=f"[project.optional-dependencies]\n{extras}{conflicts}") | {
        "uv.lock": "version = 1"
    }
    init(
        files | FA2_TEST | {"pytest.ini": "[pytest]\nmarkers = gpu"}, "--generation=fa2", "--extra=cpu=cpu"
    ).failed("--extra fa2=NAME chooses among cpu, cu126, cu128")
    init({}, "--generation=fa2", "--extra=cpu=cpu", "--extra=fa2=cu128").succeeded()
    assert [each.extras for each in checked().environments.values()] == [("cpu",), ("cu128",)]
