import os
from pathlib import Path

import pytest

from attn_qa import envs, matrix
from attn_qa.envs.pyproject import read_pyproject
from attn_qa.envs.variants import each_variant

REPOSITORY = Path(__file__).parents[3]


@pytest.fixture
def locked(project):
    project.wheel("alpha", "1.0", requires=["beta", "legacy; python_version < '3.12'"])
    project.wheel("beta")
    project.wheel("legacy")
    project.lock("alpha==1.0", "beta")
    return project


def test_a_lock_is_hashed_and_universal_and_names_no_place(project, index):
    project.wheel("alpha", requires=["legacy; python_version < '3.12'"])
    project.wheel("legacy")
    project.lock(f"--index-url {index}", "alpha")
    text = project.lock_file.read_text()
    assert "alpha==1.0 \\\n    --hash=sha256:" in text
    assert "legacy==1.0 ; python_full_version < '3.12'" in text
    assert "127.0.0.1" not in text
    assert str(project.folder) not in text


def test_the_machines_uv_settings_do_not_shape_a_lock(locked):
    locked.wheel("beta", "2.0")
    for folder in ("..", "../config/uv"):
        locked.write(f"{folder}/uv.toml", 'constraint-dependencies = ["beta<2"]')
    locked.set(UV_RESOLUTION="lowest", XDG_CONFIG_HOME=locked.folder / "config")
    locked.succeeds("lock", "--upgrade")
    assert envs.pinned_versions(locked.matrix, "main") == {"alpha": "1.0", "beta": "2.0"}


def test_locking_again_moves_only_what_it_must(locked):
    for name in ("alpha", "beta", "gamma"):
        locked.wheel(name, "2.0")
    locked.lock("alpha", "beta", "gamma")
    assert envs.pinned_versions(locked.matrix, "main") == {"alpha": "1.0", "beta": "1.0", "gamma": "2.0"}
    locked.succeeds("lock", "--upgrade-package", "Beta")
    assert envs.pinned_versions(locked.matrix, "main") == {"alpha": "1.0", "beta": "2.0", "gamma": "2.0"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("alpha==2.0\nbeta", "alpha==2.0 is asked for, and 1.0 is locked"),
        ("alpha==1.0\nbeta\ngamma", "gamma is asked for and not locked"),
        ("alpha==1.0", "`beta` is gone"),
        ("alpha[fast]==1.0\nbeta", "`alpha[fast]==1.0` is new"),
        ("alpha==1.0\nbeta\n-c limits.txt", "`constraint beta<1` is new"),
    ],
)
def test_a_stale_lock_is_named_offline_and_nothing_is_built(locked, text, cause):
    locked.write("envs/main.in", text)
    locked.write("envs/limits.txt", "beta<1")
    before = locked.lock_file.read_bytes()
    for message in (locked.fails("lock", "--check"), locked.broken()):
        assert cause in message
        assert "envs/main.txt is stale" in message
    assert locked.lock_file.read_bytes() == before
    assert not (locked.root / ".nox").joinpath("venvs").exists()


@pytest.mark.parametrize("fields", [{"exclude": ["beta"]}, {"overrides": ["beta==1.0"]}, {"python": "3.11"}])
def test_the_matrix_is_among_a_locks_inputs(locked, fields):
    locked.configure(**fields)
    assert "is new" in locked.fails("lock", "--check")


def test_staleness_is_judged_by_meaning_and_not_by_date_or_bytes(locked):
    digest = envs.lock_hash(locked.matrix, "main")
    locked.write("envs/shared.in", "Beta  # the second\n")
    (locked.root / "envs/main.in").write_bytes(b"\xef\xbb\xbf# ours\r\n-r shared.in\r\n\r\nALPHA == 1.0\r\n")
    locked.lock_file.write_bytes(b"\xef\xbb\xbf" + locked.lock_file.read_bytes().replace(b"\n", b"\r\n"))
    os.utime(locked.lock_file, (0, 0))
    locked.succeeds("lock", "--check")
    assert locked.prepare().lock_hash == digest


def test_exclusions_and_overrides_reach_the_lock_and_the_audit(project):
    project.wheel("alpha", requires=["beta==2.0", "heavy"])
    project.wheel("beta", "1.0")
    project.configure(exclude=["heavy"], overrides=["beta==1.0"])
    project.lock("alpha")
    assert project.prepare().versions == {"alpha": "1.0", "beta": "1.0"}


def test_a_lock_compiled_by_hand_works(locked):
    locked.lock_file.unlink()
    locked.uv("pip", "compile", "envs/main.in", "--universal", "--generate-hashes", "-o", locked.lock_file)
    assert locked.prepare().versions["beta"] == "1.0"
    locked.write("envs/main.in", "alpha==2.0")
    assert "stale" in locked.broken()


def test_a_later_format_is_refused_by_name_and_not_overwritten(locked):
    later = locked.lock_file.read_text().replace("format 1", "format 2")
    locked.lock_file.write_text(later)
    assert "lock format 2" in locked.broken()
    assert "lock format 2" in locked.fails("lock")
    assert locked.lock_file.read_text() == later


def test_a_merge_conflict_is_refused_and_then_repaired(locked):
    clean = locked.lock_file.read_text()
    locked.lock_file.write_text(f"{clean}<<<<<<< HEAD\n")
    assert "<<<<<<< HEAD" in locked.broken()
    locked.succeeds("lock")
    assert locked.lock_file.read_text() == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"alpha=1.0", "`alpha=1.0` is no requirement"),
        (b"-r main.in", "includes itself"),
        (b"-r gone.in", "gone.in: No such file"),
        (b"--pre", "`--pre` is not supported"),
        ("alpha".encode("utf-16"), "not UTF-8"),
        (b"alpha==7", "alpha==7"),
    ],
)
def test_bad_input_is_named_and_the_old_lock_survives(locked, content, cause):
    before = locked.lock_file.read_bytes()
    (locked.root / "envs/main.in").write_bytes(content)
    assert cause in locked.fails("lock")
    assert locked.lock_file.read_bytes() == before


def test_upgrading_a_package_that_is_not_pinned_is_an_error(locked):
    assert "did you mean alpha" in locked.fails("lock", "--upgrade-package", "alhpa")


def test_a_missing_lock_and_an_unknown_environment_say_what_to_do(project):
    assert "Run `attn-qa lock`" in project.broken()
    assert "did you mean main" in project.fails("lock", "mian")


def test_this_repositorys_locks_are_current_and_cover_their_projects():
    ours = matrix.load(REPOSITORY / "matrix.yaml")
    torches = set()
    for at_variant, name in each_variant(ours):
        environment = at_variant.environments[name]
        envs.current_lock(at_variant, name)
        assert "://" not in (REPOSITORY / f"envs/{environment.label}.txt").read_text()
        pins = envs.pinned_versions(at_variant, name)
        torches.add(None if environment.vary else pins.get("torch"))
        needs = read_pyproject(REPOSITORY / environment.project_path).dependencies
        for requirement in needs if environment.project != "none" else ():
            assert requirement.specifier.contains(pins[requirement.name]), (name, requirement)
        assert environment.generation == "fa4" or "nvidia-cutlass-dsl" not in pins
    assert len(torches - {None}) == 1
