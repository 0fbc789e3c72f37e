import re
import sys

import pytest

from attn_qa import envs

PYTHON = f"3.{sys.version_info.minor}"


@pytest.fixture
def varied(project):
    for version in ("1.0", "2.0", "3.0"):
        project.wheel("torch", version, requires=["inner", "fast; extra == 'fast'"], extras=["fast"])
        project.wheel("inner", version)
    project.wheel("fast")
    project.write("envs/common.in", "Torch[fast]==3.0\n-c limits.txt")
    project.write("envs/limits.txt", "inner>=3")
    project.configure(vary={"torch": ["1.0", "2.0"]})
    project.lock("-r common.in")
    return project


def pins(project, variant):
    return envs.pinned_versions(project.matrix.for_variant(variant), "main")


def test_each_variant_has_its_own_lock_and_venv_from_one_in_file(varied):
    names = sorted(path.name for path in (varied.root / "envs").glob("main.*"))
    assert names == ["main.in", "main.torch-1.0.txt", "main.torch-2.0.txt"]
    old, new = (varied.prepare(variant=f"torch-{version}") for version in ("1.0", "2.0"))
    assert old.versions == {"torch": "1.0", "inner": "3.0", "fast": "1.0"}
    assert new.versions == old.versions | {"torch": "2.0"}
    assert old.lock_hash == envs.lock_hash(varied.matrix.for_variant("torch-1.0"), "main") != new.lock_hash
    assert varied.prepare(variant="torch-1.0").reused
    assert "no variant is chosen; expected one of: torch-1.0, torch-2.0" in varied.broken()


def test_an_indirect_dependency_varies_and_combinations_can_be_left_out(varied):
    vary = {"torch": ["1.0", "2.0"], "inner": ["1.0", "2.0"]}
    varied.configure(vary=vary, vary_except=[{"torch": "2.0", "inner": "1.0"}])
    assert varied.succeeds("lock").count("wrote") == 3
    assert pins(varied, "torch-1.0_inner-2.0") == {"torch": "1.0", "inner": "2.0", "fast": "1.0"}


def test_every_variants_lock_is_checked_and_a_new_variant_leaves_the_others_alone(varied):
    varied.configure(vary={"torch": ["1.0", "2.0", "3.0"]})
    assert "main.torch-3.0.txt is missing" in varied.fails("lock", "--check")
    assert varied.succeeds("lock").count("kept") == 2
    locks = varied.root / "envs"
    (locks / "main.torch-2.0.txt").write_text((locks / "main.torch-1.0.txt").read_text())
    assert "==2.0 is asked for, and 1.0 is locked" in varied.fails("lock", "--check")


def test_python_varies(project):
    project.wheel("legacy")
    project.configure(vary={"python": [PYTHON, "3.29"]})
    project.lock("legacy; python_version < '3.29'")
    assert project.prepare(variant=f"python-{PYTHON}").versions == {"legacy": "1.0"}
    assert pins(project, "python-3.29") == {}
    with pytest.raises(envs.BrokenEnvironment, match=r"Python 3\.29 cannot be found"):
        project.prepare(variant="python-3.29")


def test_an_external_package_varies(project):
    external = [{"name": "flash-attn", "version": "2.8.3"}]
    project.configure(generation="fa2", external=external, vary={"flash-attn": ["2.7.4", "2.8.3"]})
    project.lock()
    for version in ("2.7.4", "2.8.3"):
        wheel = project.wheel("flash-attn", version)
        project.succeeds("wheelhouse", "--adopt", wheel, "--origin", "ours", "--complete")
        assert project.prepare(variant=f"flash-attn-{version}").versions == {"flash-attn": version}


def test_an_axis_that_would_change_nothing_is_an_error(varied):
    varied.configure(vary={"troch": ["1.0", "2.0"]})
    assert "did you mean torch" in varied.fails("lock")
    assert not list((varied.root / "envs").glob("*troch*"))
    varied.configure(vary={"torch": ["1.0", "2.0"]})
    varied.write("envs/main.in", f"torch @ {varied.wheel('torch', '4.0').as_uri()}")
    assert "varies torch, which envs/main.in takes from file:" in varied.fails("lock")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"vary": {"python": ["3"]}}, "expected a Python version"),
        ({"vary": {"torch": ["2.0", "2.0.0"]}}, "two spellings"),
        ({"exclude": ["torch"]}, "no variant would hold it"),
        ({"uv_lock": "uv.lock"}, "uv.lock decides its version"),
        ({"external": [{"name": "torch", "version": "1.0", "sdist": "t.tar.gz"}]}, "is one version"),
        ({"vary_except": [{"troch": "1.0"}]}, "did you mean torch"),
        ({"vary_except": [{"torch": "1.1"}]}, "expected one of: 1.0, 2.0"),
        ({"vary_except": [{}]}, "leaves out every variant"),
    ],
)
def test_check_refuses_axes_that_cannot_work(project, fields, cause):
    project.configure(**{"vary": {"torch": ["1.0", "2.0"]}} | fields)
    assert cause in project.fails("check")


def test_the_table_and_the_wheelhouse_hold_every_variant(varied):
    varied.write("README.md", "# Mine")
    varied.succeeds("table")
    table = (varied.root / "README.md").read_text()
    assert re.findall(r"`main\.torch-(.+?)` .* torch (.+) \|", table) == [("1.0", "1.0"), ("2.0", "2.0")]
    carried = varied.folder / "carried"
    varied.set(ATTN_QA_VARIANT="torch-2.0")
    varied.succeeds("wheelhouse", carried)
    assert len(list(carried.glob("torch-*"))) == 1
    varied.set(ATTN_QA_VARIANT=None)
    varied.succeeds("wheelhouse", carried)
    varied.set(ATTN_QA_WHEELHOUSE=carried, UV_CACHE_DIR=varied.folder / "empty")
    assert varied.prepare(variant="torch-1.0").versions["torch"] == "1.0"
