import os
import shutil
import subprocess
import sys

import pytest
import tiny_wheels
from tiny_project import evaluate

from attn_qa.envs.audit import integrity
from attn_qa.envs.audit.integrity import LARGE_FILE

FA4 = {"flash_attn/cute/__init__.py": "", "flash_attn/cute/interface.py": "GENERATION = 4"}
FA2 = {**FA4, "flash_attn/__init__.py": "", "flash_attn/cute/interface.py": "GENERATION = 2"}
INTERFACE = "flash_attn/cute/interface.py"


@pytest.fixture
def venv(project):
    project.wheel("flash-attn-4", "4.0.0b43", FA4, requires=["alpha"])
    project.wheel("alpha", files={"alpha/__init__.py": "VALUE = 1", "alpha/big.so": "0" * (LARGE_FILE + 1)})
    project.configure(generation="fa4")
    project.lock("flash-attn-4")
    return project.prepare()


def is_sound(venv):
    found = evaluate(venv, "[load('flash_attn.cute.interface').GENERATION, load('alpha').VALUE]")
    return found == [4, 1] and venv.versions == {"alpha": "1.0", "flash-attn-4": "4.0.0b43"}


def test_an_untouched_venv_is_reused_without_its_wheels(project, venv):
    assert not venv.reused
    assert is_sound(venv)  # Leaves bytecode behind.
    (venv.site_packages / "attn_qa_plugin").mkdir()
    (venv.site_packages / "attn_qa_plugin.pth").touch()
    for wheel in project.wheels.iterdir():
        wheel.unlink()
    assert project.prepare().reused


def test_only_a_package_that_was_touched_is_hashed_again(project, venv, monkeypatch):
    hashed, file_hash = [], integrity.file_hash
    monkeypatch.setattr(integrity, "file_hash", lambda path: hashed.append(path) or file_hash(path))
    assert project.prepare().reused
    assert hashed == []
    os.utime(venv.site_packages / "alpha/__init__.py", (1, 1))
    assert project.prepare().reused
    assert project.prepare().reused
    assert hashed.count(str(venv.site_packages / "alpha/big.so")) == 1
    assert not any("flash_attn" in path for path in hashed)


def test_venvs_share_their_files_and_a_second_does_not_disturb_the_first(project, venv):
    project.set(ATTN_QA_HOME=project.folder / "elsewhere")
    other = project.prepare()
    assert other.path.is_relative_to(project.folder / "elsewhere")
    assert (other.site_packages / "alpha/big.so").samefile(venv.site_packages / "alpha/big.so")
    project.set(ATTN_QA_HOME=None)
    assert project.prepare().reused


def add(project, venv):
    project.uv("pip", "install", "-p", venv.python, project.wheel("extra"))


def remove(project, venv):
    subprocess.run([sys.executable, "-m", "uv", "pip", "uninstall", "-p", venv.python, "alpha"], check=True)


def upgrade(project, venv):
    project.uv("pip", "install", "-p", venv.python, project.wheel("alpha", "2.0"))


def swap(project, venv):
    twin = tiny_wheels.build_wheel(project.folder, "alpha", files={"alpha/__init__.py": "VALUE = 2"})
    project.uv("pip", "install", "--reinstall", "-p", venv.python, twin)


def edit(project, venv):
    (venv.site_packages / "alpha/__init__.py").write_text("VALUE = 2")


def edit_a_large_file(project, venv):
    with (venv.site_packages / "alpha/big.so").open("r+") as file:
        file.write("1")


def edit_a_kernel_and_hide_it(project, venv):
    before = (venv.site_packages / INTERFACE).stat()
    (venv.site_packages / INTERFACE).write_text("GENERATION = 9")
    os.utime(venv.site_packages / INTERFACE, ns=(before.st_atime_ns, before.st_mtime_ns))


def delete_a_file(project, venv):
    (venv.site_packages / INTERFACE).unlink()


def delete_a_record(project, venv):
    (venv.site_packages / "alpha-1.0.dist-info/RECORD").unlink()


def garble_a_record(project, venv):
    (venv.site_packages / "alpha-1.0.dist-info/RECORD").write_bytes(b"\xff" * 200_000)


def rename_the_metadata(project, venv):
    (venv.site_packages / "alpha-1.0.dist-info").rename(venv.site_packages / "alpha-old.dist-info")


def drop_in_code(project, venv):
    (venv.site_packages / "flash_attn/__init__.py").touch()
    (venv.site_packages / "local.pth").touch()


def open_to_the_system(project, venv):
    file = venv.path / "pyvenv.cfg"
    file.write_text(file.read_text().replace("site-packages = false", "site-packages = true"))


def lose_python(project, venv):
    venv.python.unlink()


def lose_site_packages(project, venv):
    shutil.rmtree(venv.site_packages)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (add, "extra 1.0 is installed and not locked"),
        (remove, "alpha 1.0 is missing"),
        (upgrade, "alpha 2.0 is installed, and 1.0 is locked"),
        (swap, "alpha 1.0 was swapped for another build"),
        (edit, "alpha/__init__.py differs from its RECORD"),
        (edit_a_large_file, "alpha/big.so differs from its RECORD"),
        (edit_a_kernel_and_hide_it, f"{INTERFACE} differs from its RECORD"),
        (delete_a_file, f"{INTERFACE} is missing"),
        (delete_a_record, "alpha 1.0 has no RECORD"),
        (garble_a_record, "alpha 1.0 has no RECORD"),
        (rename_the_metadata, "alpha old is installed, and 1.0 is locked"),
        (drop_in_code, "no distribution owns flash_attn/__init__.py, local.pth"),
        (open_to_the_system, "pyvenv.cfg was changed"),
        (lose_python, "its Python"),
        (lose_site_packages, "alpha 1.0 is missing"),
    ],
)
def test_damage_is_named_and_repaired(project, venv, capsys, damage, cause):
    damage(project, venv)
    again = project.prepare()
    assert cause in capsys.readouterr().err
    assert not again.reused
    assert is_sound(again)
    assert "1" not in (again.site_packages / "alpha/big.so").read_text()
    assert project.prepare().reused


@pytest.mark.parametrize(("damage", "source"), [(edit, "index"), (edit_a_kernel_and_hide_it, "project")])
def test_damage_that_lives_on_in_uvs_cache_is_evicted(project, request, capsys, damage, source):
    request.getfixturevalue(source)
    venv = request.getfixturevalue("venv")
    damage(project, venv)
    shutil.rmtree(venv.path)
    assert is_sound(project.prepare())
    assert "uv's cache is damaged" in capsys.readouterr().err


def test_fa2_installed_over_fa4_stops_the_job_and_names_both(project, venv):
    project.uv("pip", "install", "-p", venv.python, project.wheel("flash-attn", "2.8.3", FA2))
    message = project.broken()
    assert "flash-attn 2.8.3 (FA2) and flash-attn-4 4.0.0b43 (FA4)" in message
    assert f"both own flash_attn/cute/__init__.py, {INTERFACE}" in message
    assert is_sound(project.prepare())


def test_a_lock_with_two_generations_never_becomes_a_venv(project, venv):
    project.wheel("flash-attn", "2.8.3", FA2)
    project.lock("flash-attn-4", "flash-attn")
    for _ in range(2):
        assert "flash-attn 2.8.3 and flash-attn-4 4.0.0b43 both own" in project.broken()


@pytest.mark.parametrize(
    ("generation", "cause"), [("none", "may hold no FlashAttention"), ("fa3", "no FA3 test ran")]
)
def test_the_generation_must_be_the_one_that_the_matrix_names(project, venv, generation, cause):
    project.configure(generation=generation)
    assert cause in project.broken()


def test_two_packages_may_share_a_namespace_and_nothing_else(project):
    for name in ("alpha", "beta"):
        project.wheel(name, files={"nvidia/__init__.py": "", f"nvidia/{name}.py": ""})
    project.wheel("gamma", files={"nvidia/alpha.py": "OTHER = True"})
    project.lock("alpha", "beta")
    project.prepare()
    project.lock("alpha", "gamma")
    assert "alpha 1.0 and gamma 1.0 both own nvidia/alpha.py" in project.broken()


def test_a_pin_that_moves_to_a_prerelease_never_runs_on_the_old_version(project, capsys):
    for version in ("4.5.2", "4.6.0.dev0"):
        project.wheel("nvidia-cutlass-dsl", version, requires=[f"nvidia-cutlass-dsl-libs=={version}"])
        project.wheel("nvidia-cutlass-dsl-libs", version)
    project.lock("nvidia-cutlass-dsl==4.5.2")
    project.prepare()
    project.write("envs/main.in", "nvidia-cutlass-dsl==4.6.0.dev0")
    assert "nvidia-cutlass-dsl==4.6.0.dev0 is asked for, and 4.5.2 is locked" in project.broken()
    project.succeeds("lock")
    venv = project.prepare()
    assert "nvidia-cutlass-dsl 4.5.2 is installed, and 4.6.0.dev0 is locked" in capsys.readouterr().err
    assert evaluate(venv, "load('nvidia_cutlass_dsl_libs').__version__") == "4.6.0.dev0"


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"ATTN_QA_TORCH": "imgae"}, "expected `image`"), ({"ATTN_QA_WHEELHOUSE": "gone"}, "no folder")],
)
def test_a_mistyped_setting_is_named(project, venv, variables, cause):
    project.set(**variables)
    assert cause in project.broken()
