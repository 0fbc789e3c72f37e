import os
import re

import pytest
import tiny_wheels
from tiny_project import TinyProject


@pytest.fixture(scope="session")
def packed_pytest(tmp_path_factory):
    return tiny_wheels.pytest_wheelhouse(tmp_path_factory.mktemp("pytest"))


@pytest.fixture
def project(tmp_path, monkeypatch, packed_pytest):
    project = TinyProject(tmp_path, monkeypatch)
    for wheel in packed_pytest.iterdir():
        os.link(wheel, project.wheels / wheel.name)
    return project


def passes_when(project, condition):
    test = f"from importlib.metadata import version as v\ndef test_it():\n    assert {condition}, 'it broke'"
    project.write("tests/test_it.py", test)


def publish(project, name, *versions, **options):
    for version in versions:
        project.wheel(name, version, **options)


def test_new_pins_are_printed_and_nothing_else_changes(project):
    for name in ("pinned", "ranged", "held", "kept"):
        publish(project, name, "1")
    project.configure(hold=["held"])
    project.lock("pytest", "pinned==1", "ranged<3", "held==1", "kept")
    lock = project.lock_file.read_bytes()
    project.prepare()
    for name in ("pinned", "ranged", "held", "kept"):
        publish(project, name, "2", "3", "4rc1")
    passes_when(project, "(v('pinned'), v('ranged'), v('held'), v('kept')) == ('3', '2', '1', '1')")
    output = project.succeeds("canary", "suite", "--hold", "kept")
    assert output.endswith("The new pins for main:\npinned==3  # was 1\nranged==2  # was 1\n")
    assert project.lock_file.read_bytes() == lock
    assert project.prepare().reused
    assert not (project.root / ".nox/results").exists()


def test_the_first_bad_version_is_found_though_a_later_one_works(project):
    publish(project, "inner", "1")
    publish(project, "outer", "1", requires=["inner"])
    publish(project, "other", "1")
    project.lock("pytest", "outer==1", "other==1")
    publish(project, "inner", "1.post1", "2", "3", "4", "5", "6")
    publish(project, "outer", "2", requires=["inner>=6"])
    publish(project, "other", "2")
    passes_when(project, "v('inner') not in ('2', '6')")
    output = project.fails("canary", "suite")
    assert "breaks it:\n  inner 1 -> 6\nFirst bad version: inner 2 (last good: 1.post1)\n" in output
    assert "it broke" in output


def test_two_upgrades_that_break_only_together_are_both_named(project):
    for name in ("left", "right", "other"):
        publish(project, name, "1")
    project.lock("pytest", "left", "right", "other")
    for name in ("left", "right", "other"):
        publish(project, name, "2")
    passes_when(project, "'1' in (v('left'), v('right'))")
    assert "breaks it:\n  left 1 -> 2\n  right 1 -> 2\nFirst" in project.fails("canary", "suite")


def test_a_group_moves_together_and_its_guilty_member_is_named(project):
    """As with FA4 b11: the DSL breaks it, the DSL's libraries follow it, and quack must match the DSL."""

    def release(number):
        publish(project, "dsl", f"{number}", requires=[f"a-libs=={number}"])
        publish(project, "a-libs", f"{number}")
        publish(project, "quack", f"{number}", requires=[f"dsl>={number}"])

    release(1)
    project.configure(groups=[["quack", "dsl"]])
    project.lock("pytest", "dsl==1", "quack==1")
    for number in (2, 3, 4):
        release(number)
    passes_when(project, "v('dsl') < '3'")
    output = project.fails("canary", "suite")
    assert "breaks it:\n  quack 1 -> 4 with dsl 1 -> 4\n" in output
    assert "First bad version: dsl 3 (last good: 2)\n  moved with it: a-libs 3, quack 3\n" in output


def test_no_upgrade_is_blamed_for_a_suite_that_fails_anyway(project):
    project.set(GITHUB_ACTIONS="true")
    publish(project, "alpha", "1")
    project.lock("pytest", "alpha")
    publish(project, "alpha", "2")
    project.write("tests/test_it.py", r"def test_it(): raise OSError('\n::error::a \x9b2J')")
    output = project.fails("canary", "suite")
    as_text = re.fullmatch(r"::stop-commands::(\w+)\n(.*)\n::\1::\n", output, re.S)[2]
    assert "fails on the lock of main too" in as_text
    assert r"::error::a \x9b2J" in as_text


def test_bad_names_are_refused(project):
    project.lock("pytest")
    assert "did you mean suite" in project.fails("canary", "suit")
    assert "Cannot hold nonesuch" in project.fails("canary", "suite", "--hold", "nonesuch")
    assert "does not use other" in project.fails("canary", "suite", "-e", "other")


def test_a_variant_keeps_its_varied_versions_while_the_rest_move(project):
    publish(project, "torch", "1", "2", "3")
    publish(project, "alpha", "1")
    project.configure(vary={"torch": ["1", "2"]})
    project.lock("pytest", "torch", "alpha")
    publish(project, "alpha", "2")
    passes_when(project, "(v('torch'), v('alpha')) == ('2', '2')")
    project.set(ATTN_QA_VARIANT="torch-2")
    assert project.succeeds("canary", "suite").endswith("pins for main.torch-2:\nalpha==2  # was 1\n")
    project.set(ATTN_QA_VARIANT="torch-3")
    assert "expected one of: torch-1, torch-2" in project.fails("canary", "suite")
