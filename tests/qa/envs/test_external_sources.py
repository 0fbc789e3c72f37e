"""An external package from a named wheel, a branch or an archive, beside another generation or the hub's."""

import shutil

import pytest
import tiny_wheels
from tiny_project import commit_all, evaluate
from tiny_wheels import build_wheel, write_package

from attn_qa.envs.build.external import copy_into
from attn_qa.envs.wheelhouse import manifest

FA2 = {"name": "flash-attn", "version": "2.8.3"}
FA3 = {"name": "flash-attn-3", "version": "3.0.0"}
HUB = {"repository": "kernels-community/flash-attn3", "revision": "0" * 40}


def fa2_with(value):
    return {"flash_attn/__init__.py": f"VALUE = {value}"}


def value(project):
    return evaluate(project.prepare(), "load('flash_attn').VALUE")


@pytest.fixture
def tools(project, index):
    """Those of an sdist's build, which these sdists do not use."""
    for name in ("setuptools", "wheel", "ninja", "packaging", "psutil"):
        project.wheel(name)


def test_a_wheels_url_is_a_concession_until_the_lock_has_seen_it_and_then_binds(project, index, capsys):
    wheel = build_wheel(project.folder, "flash-attn", "2.8.3", fa2_with(1))
    wheel = wheel.rename(project.wheels / wheel.name.replace("2.8.3", "2.8.3+cu12torch2.8cxx11abiTRUE"))
    url = f"{index.removesuffix('simple').replace('//', '//me:secret@')}{wheel.name.replace('+', '%2B')}"
    project.configure(generation="fa2", external=[FA2 | {"wheel": url}])
    project.write("envs/main.in", "")
    project.succeeds("lock", "--no-external-index")
    for reused in (False, True):
        venv = project.prepare()
        assert (venv.reused, list(venv.concessions)) == (reused, ["unhashed_wheel"])
        assert "with no hash or commit in the lock" in capsys.readouterr().err
    assert "holds no hash" in project.succeeds("lock", "--check")
    project.succeeds("lock")
    assert f"sha256:{venv.manifests[0].sha256}" in project.lock_file.read_text()
    assert "secret" not in project.lock_file.read_text() + venv.manifests[0].origin

    project.succeeds("wheelhouse", project.folder / "carried")
    build_wheel(project.folder, "flash-attn", "2.8.3", fa2_with(2)).rename(wheel)
    assert "which the lock does not hold" in project.broken()
    project.set(ATTN_QA_WHEELHOUSE=project.folder / "carried")
    assert (value(project), project.prepare().concessions) == (1, {})
    project.succeeds("wheelhouse", "--adopt", wheel, "--origin", "ours", "--complete")
    assert "which the lock does not hold" in project.broken()


def test_a_wheel_in_the_checkout_is_hashed_and_its_replacement_needs_a_new_lock(project):
    wheel = build_wheel(project.root / "own", "flash-attn", "2.8.3", fa2_with(1))
    project.configure(generation="fa2", external=[FA2 | {"wheel": f"own/{wheel.name}"}])
    project.lock()
    assert value(project) == 1
    build_wheel(project.root / "own", "flash-attn", "2.8.3", fa2_with(2))
    assert "is another file than the locked one" in project.broken()
    project.succeeds("lock")
    assert value(project) == 2
    project.configure(external=[FA2 | {"wheel": wheel.name}])
    assert "is new" in project.fails("lock", "--check")
    assert "is no file" in project.fails("lock")


def test_the_lock_holds_a_branchs_commit_on_a_cold_home_and_in_a_wheelhouse(project, tools):
    upstream = write_package(project.folder / "upstream", "flash-attn", fa2_with(1), version="2.8.3")
    commit = commit_all(upstream)
    project.configure(generation="fa2", external=[FA2 | {"sdist": f"git+{upstream.as_uri()}@main"}])
    project.lock()
    assert commit in project.lock_file.read_text()
    project.write("../upstream/flash_attn/__init__.py", "VALUE = 2")
    commit_all(upstream)
    assert "kept" in project.succeeds("lock", "main")
    project.succeeds("wheelhouse", project.folder / "carried")
    assert (value(project), project.prepare().concessions) == (1, {})

    project.succeeds("lock", "--upgrade-package", "flash-attn")
    assert value(project) == 2
    project.set(ATTN_QA_WHEELHOUSE=project.folder / "carried")
    assert f"was built from git+{upstream.as_uri()}@{commit}, and must be" in project.broken()
    project.configure(external=[FA2 | {"sdist": f"git+{upstream.as_uri()}@other"}])
    assert "@main` is gone" in project.broken()


def test_an_archive_that_changes_behind_its_url_is_refused(project, index, tools):
    sdist = tiny_wheels.build_sdist(project.wheels, *FA2.values(), {"setup.py": ""})
    project.configure(generation="fa2", external=[FA2 | {"sdist": index.replace("simple", sdist.name)}])
    project.lock()
    tiny_wheels.build_sdist(project.wheels, *FA2.values(), {"setup.py": "OTHER = True"})
    assert "DO NOT MATCH THE HASHES" in project.broken()


def test_an_sdist_folder_follows_the_checkout(project, tools):
    write_package(project.root / "vendor", "flash-attn", fa2_with(1), version="2.8.3")
    project.configure(generation="fa2", external=[FA2 | {"sdist": "./vendor"}])
    project.lock()
    assert value(project) == 1
    assert project.prepare().reused
    project.write("vendor/flash_attn/__init__.py", "VALUE = 2")
    assert (value(project), project.prepare().concessions) == (2, {})


def test_filling_a_wheelhouse_again_builds_what_another_gpu_lacks_and_keeps_the_rest(project, tools):
    vendor = write_package(project.root / "vendor", "flash-attn", version="2.8.3", copies={"sm.py": "../.sm"})
    with (vendor / "backend.py").open("a") as backend:
        backend.write("open('../.sm', 'w').write('BUILT = ' + os.environ['FLASH_ATTN_CUDA_ARCHS'])")
    project.configure(generation="fa2", external=[FA2 | {"sdist": "./vendor"}])
    project.lock()
    for architecture, builds in [(90, True), (100, True), (90, False)]:
        shutil.rmtree(project.root / ".nox")
        project.set(FLASH_ATTN_CUDA_ARCHS=architecture)
        assert ("from source" in project.succeeds("wheelhouse", project.folder / "carried")) == builds
    project.set(ATTN_QA_WHEELHOUSE=project.folder / "carried", FLASH_ATTN_CUDA_ARCHS=None)
    for major in (9, 10):
        assert evaluate(project.prepare((major, 0)), "load('sm').BUILT") == major * 10


@pytest.mark.parametrize(
    ("wheel", "about", "held"),
    [
        ({}, {}, True),
        ({}, {"cut_down": True, "lacks": ("alibi",), "origin": "our own"}, True),
        ({}, {"cut_down": True, "lacks": ("alibi",)}, False),
        ({}, {"torch": "==2.0"}, False),
        ({"tag": "cp38-none-any"}, {}, False),
    ],
)
def test_a_wheelhouse_lacks_a_wheel_for_another_torch_python_or_set_of_features(
    project, index, monkeypatch, wheel, about, held
):
    project.wheel("torch")
    project.configure(generation="fa2", external=[FA2])
    project.lock("torch")
    path, added = build_wheel(project.folder, *FA2.values(), **wheel), []
    about = {"origin": "built from its published sdist", "torch": "==1.0", "cut_down": False} | about
    copy_into(project.root / "wheelhouse", manifest.Wheel(path, manifest.describe(path, **about)))
    monkeypatch.setattr("attn_qa.envs.wheelhouse.gathering.Wheelhouse._download", lambda *_: None)
    monkeypatch.setattr(
        "attn_qa.envs.wheelhouse.gathering.Wheelhouse._add_external", lambda *_: added.append(True)
    )
    project.succeeds("wheelhouse")
    assert bool(added) != held


def test_another_generation_may_stand_alongside_if_it_shares_no_file(project):
    project.wheel("flash-attn-3", "3.0.0", {"flash_attn_interface.py": ""})
    project.wheel("flash-attn", "2.8.3")
    project.wheel("flash-attn", "2.9", {"flash_attn_interface.py": ""})
    project.configure(generation="fa3")
    project.lock("flash-attn-3", "flash-attn==2.8.3")
    assert "may hold one FA3 and no other generation" in project.broken()
    project.configure(alongside=["fa2"])
    assert project.prepare().versions.keys() == {"flash-attn", "flash-attn-3"}
    project.lock("flash-attn-3", "flash-attn==2.9")
    assert "both own flash_attn_interface.py" in project.broken()
    project.lock("flash-attn")
    assert "no FA3 test ran" in project.broken()


def test_a_second_generation_in_the_lock_is_found_before_anything_is_built(project):
    project.wheel("flash-attn-4", "4.0")
    project.configure(generation="fa2", external=[FA2])
    project.lock("flash-attn-4")
    assert "flash-attn 2.8.3 (FA2) and flash-attn-4 4.0 (FA4)" in project.broken()
    assert not (project.root / ".nox/venvs/main").exists()


def test_a_generation_from_the_hub_needs_its_loader_and_not_its_distribution(project):
    project.wheel("kernels")
    project.wheel("flash-attn-3", "3.0.0")
    project.configure(generation="fa3", hub_kernel=HUB)
    project.lock()
    assert "kernels is not installed" in project.broken()
    project.lock("kernels")
    assert project.prepare().versions == {"kernels": "1.0"}
    project.lock("kernels", "flash-attn-3")
    assert "its own comes from `hub_kernel`" in project.broken()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"external": [FA2, FA3]}, "flash-attn-3 is fa3, and the generation is fa2"),
        ({"alongside": ["fa4"]}, "FA2 and FA4 both own"),
        ({"generation": "fa3", "alongside": ["fa2", "fa4"]}, "FA2 and FA4 both own"),
        ({"alongside": ["fa2"]}, "only other generations"),
        ({"generation": "none", "hub_kernel": HUB}, "other than none"),
        ({"hub_kernel": HUB, "external": [FA2]}, "comes from `hub_kernel`"),
        ({"external": [FA2 | {"wheel": "flash_attn-2.7.4-py3-none-any.whl"}]}, "expected flash-attn 2.8.3"),
        ({"external": [FA2 | {"wheel": "fa2.tar.gz"}]}, "ends in NAME-VERSION-TAGS.whl"),
        ({"external": [FA2 | {"wheel": "a.whl", "sdist": "a.tar.gz"}]}, "both `sdist` and `wheel`"),
    ],
)
def test_check_refuses_generations_and_wheels_that_cannot_work(project, fields, cause):
    project.configure(**{"generation": "fa2"} | fields)
    assert cause in project.fails("check")
