"""A warm home gives what a cold one would, wherever in the repository a build reads."""

import pytest
from tiny_project import commit_all, evaluate
from tiny_wheels import write_package

from attn_qa.envs.build.checkout import Checkout

SETUP = "from tools.flags import FLAGS\nversion = open('../VERSION').read() + open('README.md').read()"
FILES = {  # Whether a change can reach a wheel's build, and an editable one's.
    "csrc/kernel.h": (True, True),
    "csrc/generate.py": (True, True),
    "cmake/cuda.cmake": (True, True),
    ".vendored/tile.cuh": (True, True),
    "build/flags.mk": (True, True),
    "tools/flags.py": (True, True),
    "VERSION": (True, True),
    "shared/table.json": (True, False),
    "python/README.md": (True, False),
    "python/mine/__init__.py": (True, False),
    "python/mine/_C.cpython-311-x86_64-linux-gnu.so": (True, True),
    "python/mine/_C.cpython-312-x86_64-linux-gnu.so": (True, False),
    "tests/test_it.py": (False, False),
    "results/suite.json": (False, False),
}


def test_a_header_outside_the_projects_folder_is_followed(project):
    write_package(project.root / "python", "mine", copies={"kernel.py": "../csrc/kernel.h"})
    project.write("csrc/kernel.h", "VALUE = 1")
    project.configure(project="wheel", project_path="python")
    project.lock()
    assert evaluate(project.prepare(), "load('kernel').VALUE") == 1
    assert "build" not in project.prepare().timings
    project.write("csrc/kernel.h", "VALUE = 22")
    assert evaluate(project.prepare(), "load('kernel').VALUE") == 22
    (project.root / "csrc/kernel.h").unlink()
    assert "kernel.h" in project.broken()


def test_only_the_local_package_that_changed_is_built_again(project):
    write_package(project.root, "mine")
    write_package(project.root / "helper", "helper")
    project.configure(project="editable")
    project.lock("./helper")
    record = project.prepare().site_packages / "mine-1.0.dist-info/INSTALLER"
    installed = record.stat().st_mtime_ns
    project.write("helper/helper/__init__.py", "OURS = 22")
    assert evaluate(project.prepare(), "load('helper').OURS") == 22
    assert record.stat().st_mtime_ns == installed


def test_each_kind_of_file_counts_for_the_builds_that_may_read_it(project):
    def digests():
        checkout = Checkout(project.root, [project.root / "results"])
        return checkout.of_wheel(project.root / "python"), checkout.of_editable(
            project.root / "python", "3.11"
        )

    project.write("python/setup.py", SETUP)
    for name in FILES:
        project.write(name, "before")
    commit_all(project.root)
    found = {}
    for name in FILES:
        before = digests()
        project.write(name, "after")
        found[name] = tuple(old != new for old, new in zip(before, digests(), strict=True))
    assert found == FILES


@pytest.mark.parametrize("target", ["repository/source", "outside"])
def test_a_linked_package_is_followed_and_a_linked_data_set_is_not(project, target):
    def digest():
        return Checkout(project.root, []).of_wheel(project.root / "python")

    project.write("python/setup.py", "")
    module, sample = project.write(f"../{target}/__init__.py", ""), project.write("../data/sample.bin", "")
    for name, folder in {"mine": module.parent, "data": sample.parent, "loop": project.root}.items():
        (project.root / "python" / name).symlink_to(folder)
    before = digest()
    sample.write_text("more")
    assert digest() == before
    module.write_text("VALUE = 2")
    assert digest() != before
