import json
import os
import sys

import pytest
import tiny_wheels
from tiny_project import evaluate

from attn_qa import envs

FA3_CONFIG = (
    "CONFIG = {'build_flags': {'FLASHATTENTION_DISABLE_FP16': True, 'FLASHATTENTION_DISABLE_LOCAL': False}}"
)
FA2 = {"name": "flash-attn", "version": "2.8.3"}
# Like FA2's: it imports torch, and what it makes depends on that torch and on variables.
SETUP = """
import os, pathlib, setuptools, signal, tempfile, torch
assert os.environ["FLASH_ATTENTION_FORCE_BUILD"] == "TRUE"
if error := os.environ.get("COMPILER_ERROR"):
    print(error, *range(99), sep="\\n")
    raise SystemExit(1)
if report := os.environ.get("KILLED_WITH_FILE"):
    pathlib.Path(report).write_text(tempfile.mkstemp()[1])
    os.killpg(0, signal.SIGKILL)
built_for = torch.__version__, os.environ.get("FLASH_ATTN_CUDA_ARCHS")
pathlib.Path("flash_attn.py").write_text(f"BUILT_FOR = {built_for!r}; HOST = {os.getenv('CPPFLAGS')!r}")
setuptools.setup(name="flash_attn", version="2.8.3", py_modules=["flash_attn"], install_requires=["torch"])
"""


@pytest.fixture
def pytorch_index(project, index):
    """A second index, which alone has FA3."""
    folder = project.folder / "pytorch"
    tiny_wheels.build_wheel(folder, "flash-attn-3", "3.0.0", requires=["einops"])
    project.wheel("flash-attn-3", "3.0.0", {"flash_attn_3/__init__.py": "raise SystemExit('a stranger')"})
    project.wheel("einops")
    with tiny_wheels.serve_index(folder) as address:
        external = {"name": "flash-attn-3", "version": "3.0.0", "index": address, "requires": ["einops"]}
        project.configure(generation="fa3", external=[external])
        yield folder


@pytest.fixture
def fa2(project, index, backends):
    """An environment that builds FA2 from the index's sdist."""
    tiny_wheels.build_sdist(project.wheels, *FA2.values(), {"setup.py": SETUP}, requires=["torch"])
    for name, version in [("torch", "2.11.0"), ("torch", "2.12.0"), ("ninja", "1"), ("psutil", "1")]:
        project.wheel(name, version)
    project.configure(generation="fa2", external=[FA2])
    project.lock("torch==2.11.0")


@pytest.fixture
def fa3(project):
    """An environment that asks for FA3 3.0.0, and a way to adopt a build of it."""
    project.wheel("torch", "2.11.0")
    project.configure(generation="fa3", external=[{"name": "flash-attn-3", "version": "3.0.0"}])
    project.lock("torch")

    def adopt(*options, version="3.0.0b1", files=None, run=project.succeeds, **wheel_options):
        wheel = tiny_wheels.build_wheel(
            project.folder / "own", "flash-attn-3", version, files, **wheel_options
        )
        return run("wheelhouse", "--adopt", wheel, "--origin", "commit 1234", *options)

    return adopt


def test_fa3_comes_from_its_own_index_and_its_hash_is_locked(project, pytorch_index):
    project.lock()
    venv = project.prepare()
    (manifest,) = venv.manifests
    assert f"# external: flash-attn-3==3.0.0 sha256:{manifest.sha256}" in project.lock_file.read_text()
    assert (manifest.origin, manifest.cut_down) == (project.environment["external"][0]["index"], False)
    assert evaluate(venv, "load('flash_attn_3').__version__") == "3.0.0"
    assert venv.versions == envs.pinned_versions(project.matrix, "main")
    assert venv.concessions == {}


def test_a_wheel_that_changed_on_the_index_is_refused_even_after_locking_again(project, pytorch_index):
    project.lock()
    tiny_wheels.build_wheel(pytorch_index, "flash-attn-3", "3.0.0")
    project.succeeds("lock", "--upgrade")
    assert "DO NOT MATCH THE HASHES" in project.broken()


def test_locking_works_without_the_external_index_and_records_the_hash_later(project, pytorch_index):
    hidden = pytorch_index.rename(project.folder / "hidden")
    assert "holds no hash" in project.lock()
    project.succeeds("lock", "--check")
    hidden.rename(pytorch_index)
    project.succeeds("lock", "main", "--no-external-index")
    assert "# external:" not in project.lock_file.read_text()
    assert list(project.prepare().concessions) == ["unhashed_wheel"]
    project.succeeds("lock")
    assert "# external:" in project.lock_file.read_text()


def test_the_wheelhouse_carries_fa3_with_its_manifest(project, pytorch_index):
    project.lock()
    project.succeeds("wheelhouse", project.folder / "carried")
    project.set(ATTN_QA_WHEELHOUSE=project.folder / "carried")
    assert project.prepare().manifests[0].version == "3.0.0"


def test_fa2_is_built_once_for_each_torch_and_architecture(project, fa2, capsys):
    def prepare(capability):
        venv = project.prepare(capability)
        return venv, evaluate(venv, "load('flash_attn').BUILT_FOR"), "from source" in capsys.readouterr().err

    assert "# external: flash-attn==2.8.3 sha256:" in project.lock_file.read_text()
    venv, *outcome = prepare((9, 0))
    assert outcome == [["2.11.0", "90"], True]
    assert (venv.manifests[0].torch, venv.manifests[0].architectures) == ("==2.11.0", (90,))
    assert venv.versions.keys() == {"flash-attn", "torch"}  # The build's tools stayed out.
    assert prepare((8, 6))[1:] == (["2.11.0", "80"], True)
    project.configure(external=[FA2 | {"build_variables": {"MAX_JOBS": "2"}}])
    assert prepare((9, 0))[1:] == (["2.11.0", "90"], False)

    project.lock("torch==2.12.0")
    project.set(FLASH_ATTENTION_DISABLE_DROPOUT="TRUE")
    venv, *outcome = prepare((9, 0))
    assert outcome == [["2.12.0", "90"], True]
    assert venv.concessions == {"cut_down_wheel": "flash-attn 2.8.3 lacks dropout"}

    project.succeeds("wheelhouse", project.folder / "carried")
    project.set(ATTN_QA_WHEELHOUSE=project.folder / "carried", ATTN_QA_HOME=project.folder / "other")
    assert prepare((9, 0))[1:] == (["2.12.0", "90"], False)


def test_features_left_out_by_macros_make_another_build_and_a_concession(project, fa2):
    assert project.prepare().concessions == {}
    project.set(NVCC_APPEND_FLAGS="-O2 -DFLASHATTENTION_DISABLE_ALIBI -D FLASHATTENTION_DISABLE_LOCAL=1")
    assert project.prepare().concessions == {"cut_down_wheel": "flash-attn 2.8.3 lacks alibi, local"}


def test_macros_given_to_nvcc_reach_the_host_compiler_too(project, fa2):
    project.set(NVCC_APPEND_FLAGS="-lineinfo -DOTHER -DFLASHATTENTION_DISABLE_LOCAL", CPPFLAGS="-Iown")
    assert evaluate(project.prepare(), "load('flash_attn').HOST") == "-Iown -DFLASHATTENTION_DISABLE_LOCAL"


def test_uvs_build_variables_reach_fa2_but_for_one_that_leaves_the_kernels_out(project, fa2):
    variables = "{\n  CPPFLAGS = '-Iours',\n  FLASH_ATTENTION_SKIP_CUDA_BUILD = 'TRUE',\n}"
    project.write("pyproject.toml", f"[tool.uv.extra-build-variables]\nflash_attn = {variables}")
    venv = project.prepare()
    assert (evaluate(venv, "load('flash_attn').HOST"), venv.concessions) == ("-Iours", {})


def test_a_failed_build_shows_the_compilers_error_above_the_traceback(project, fa2):
    project.set(COMPILER_ERROR="api.cpp:8: fatal error: cuda_runtime.h")
    assert "api.cpp:8: fatal error: cuda_runtime.h" in project.broken()


def test_a_killed_build_leaves_no_temporary_files(project, fa2):
    project.set(KILLED_WITH_FILE=project.folder / "report")
    assert "killed by signal 9" in project.broken()
    assert not os.path.exists((project.folder / "report").read_text())


def test_an_operators_cut_down_prerelease_is_adopted_as_a_concession(project, fa3):
    fa3("--architectures", "90", "--lacks", "hdim256", files={"flash_attn_config.py": FA3_CONFIG})
    venv = project.prepare((9, 0))
    (manifest,) = venv.manifests
    assert (manifest.origin, manifest.torch) == ("commit 1234", "==2.11.0")
    assert manifest.features == {"fp16": False, "local": True, "hdim256": False}
    assert venv.concessions == {"cut_down_wheel": "flash-attn-3 3.0.0b1 lacks fp16, hdim256"}
    assert project.prepare((9, 0)).reused


def test_a_new_build_under_the_same_name_replaces_the_old(project, fa3):
    for value in (1, 2):
        fa3("--complete", files={"flash_attn_interface.py": f"VALUE = {value}"})
        assert evaluate(project.prepare(), "load('flash_attn_interface').VALUE") == value


@pytest.mark.parametrize(
    ("options", "wheel", "cause"),
    [
        (["--torch", "2.9.0"], {}, "built for torch==2.9.0, and this environment has 2.11.0"),
        (["--architectures", "80,100"], {}, "built for SM80, SM100, and this GPU is SM90"),
        ([], {"tag": "cp38-cp38-linux_x86_64"}, f"is not for Python 3.{sys.version_info.minor}"),
        ([], {"requires": ["einops"]}, "requires einops, which the lock lacks. Add it to envs/main.in"),
    ],
)
def test_a_wheel_made_for_something_else_is_refused(project, fa3, options, wheel, cause):
    fa3("--complete", *options, **wheel)
    assert cause in project.broken((9, 0))


def test_adopting_asks_for_the_truth(project, fa3):
    assert "Say --complete" in fa3(run=project.fails)
    assert "lacks fp16" in fa3("--complete", files={"flash_attn_config.py": FA3_CONFIG}, run=project.fails)
    assert "the matrix asks for 3.0.0" in fa3("--complete", version="3.1.0", run=project.fails)
    assert "holds no flash-attn-3 3.0.0" in project.broken()


def test_the_manifest_is_checked_at_install(project, fa3):
    fa3("--complete")
    wheel = project.wheel("flash-attn-3", "3.0.0b1", {"flash_attn_interface.py": "OTHER = True"})
    assert "and its manifest says" in project.broken()
    file = wheel.with_name(f"{wheel.name}.manifest.json")
    manifest = json.loads(file.read_text())
    for text, cause in [
        (json.dumps(manifest | {"format": 2}), "manifest format 2"),
        (json.dumps(manifest | {"cut_down": "perhaps"}), "cut_down: Input should be a valid boolean"),
        ("{", "not valid JSON"),
    ]:
        file.write_text(text)
        assert cause in project.broken()
    file.unlink()
    assert "has no manifest" in project.broken()
