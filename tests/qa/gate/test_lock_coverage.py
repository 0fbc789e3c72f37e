import pytest
from ci_project import PINS, commit_all, git, write_files

from attn_qa.envs.lock.locks import lock_path
from attn_qa.gate import coverage
from attn_qa.gate.base import find_base
from attn_qa.matrix import load

HASH = f"--hash=sha256:{'0' * 64}"
LOCK = f"""\
# attn-qa lock, format 1.
# external: flash-attn==2.8.3 sha256:aaa
einops==0.8.0 {HASH}
my-ops==1.2 {HASH}
nvidia-cutlass-dsl==4.9.0 {HASH}
torch==2.11.0+cu130 {HASH}
"""
UV_LOCK = """\
version = 1
[[package]]
name = "flash-attn"
version = "2.8.3"
source = { registry = "https://index.invalid/simple" }
sdist = { hash = "sha256:aaa" }
[[package]]
name = "einops"
version = "0.8.0"
"""


def lost(project, base):
    matrix = load(project.root / "matrix.yaml")
    return "\n".join(coverage.since(matrix, find_base(matrix, base, project.root / "no-workflow")).losses)


def after_edit(project, path, text, old, new):
    assert old in text
    write_files(project.root, {path: text})
    base = project.commit()
    write_files(project.root, {path: text.replace(old, new)})
    return lost(project, base)


@pytest.mark.parametrize(
    ("old", "new", "loss"),
    [
        ("2.8.3", "2.5.0", "flash-attn changes from 2.8.3 external to 2.5.0 external"),
        ("sha256:aaa", "sha256:bbb", "flash-attn changes from 2.8.3 external to other files"),
        ("4.9.0", "4.9.0rc1", "nvidia-cutlass-dsl changes from 4.9.0 to 4.9.0rc1"),
        ("2.11.0+cu130", "2.12.0+cpu", "torch changes from 2.11.0+cu130 to 2.12.0+cpu"),
        ("4.9.0", "4.9.0 ; sys_platform == 'win32'", "to 4.9.0 where sys_platform"),
        ("dsl==4.9.0", "dsl @ https://example.invalid/a.whl", "to nvidia-cutlass-dsl @ https"),
        (f"torch==2.11.0+cu130 {HASH}\n", "", "torch changes from 2.11.0+cu130 to nothing"),
        ("einops", "xformers", "xformers changes from nothing to 0.8.0"),
        ("my-ops==1.2", "my-ops==1.1", "my-ops changes from 1.2 to 1.1"),
        ("einops==0.8.0", "<<<<<<< HEAD", "a loss cannot be ruled out"),
        ("4.9.0", "4.9.0 ; python_version < '3.12'", "to 4.9.0 where python_version"),
        ("4.9.0", "4.9.0 ; platform_machine == 'x86_64'", "to 4.9.0 where platform_machine"),
        ("4.9.0", "4.9.1 ; sys_platform != 'win32'", ""),
        ("einops==0.8.0", "triton==3.6.0 ; sys_platform == 'win32'", ""),
        ("2.8.3", "2.8.10", ""),
        ("2.11.0+cu130", "2.12.0+cu130", ""),
        ("einops==0.8.0", "einops==0.7.0", ""),
        ("\n", "\r\n", ""),
    ],
)
def test_only_an_upgrade_of_a_kernel_package_needs_no_label(project, old, new, loss):
    project.matrix["kernels"] = {"mine": {"forward": ["my_ops._C:fwd"]}}
    found = after_edit(project, "envs/fa4.txt", LOCK, old, new)
    assert loss in found
    assert bool(found) == bool(loss)


@pytest.mark.parametrize(
    ("old", "new", "is_loss"),
    [
        ("2.8.3", "2.5.0", True),
        ("index.invalid", "other.invalid", True),
        ("sha256:aaa", "sha256:bbb", True),
        ('"einops"', '"flash-attn"', True),
        ("version = 1", "version =", True),
        ("2.8.3", "2.8.4", False),
        ("0.8.0", "0.7.0", False),
    ],
)
def test_a_projects_own_uv_lock_counts(project, old, new, is_loss):
    project.matrix["environments"]["fa4"]["uv_lock"] = "uv.lock"
    assert after_edit(project, "uv.lock", UV_LOCK, old, new).startswith("uv.lock: ") == is_loss


def test_so_does_what_the_matrix_adds_to_a_uv_lock(project):
    project.matrix["environments"]["fa4"] |= {"uv_lock": "uv.lock", "add": ["nvidia-cutlass-dsl"]}
    write_files(project.root, {"uv.lock": UV_LOCK})
    assert "changes from 4.9.0 to 4.4.2" in after_edit(project, "envs/fa4.txt", LOCK, "4.9.0", "4.4.2")


def test_each_variants_lock_counts(project):
    project.matrix["environments"]["fa4"]["vary"] = {"python": ["3.11", "3.12"]}
    project.save()
    matrix = load(project.root / "matrix.yaml")
    first, second = (lock_path(matrix.for_variant(f"python-3.{minor}"), "fa4") for minor in (11, 12))
    write_files(project.root, {first: LOCK})
    assert "changes from 4.9.0 to 4.4.2" in after_edit(project, second, LOCK, "4.9.0", "4.4.2")


def test_a_lock_is_read_through_a_link_and_may_not_vanish(project):
    (project.root / "envs" / "fa4.txt").unlink()
    (project.root / "envs" / "fa4.txt").symlink_to("../shared.txt")
    assert "changes from 4.9.0 to 4.4.2" in after_edit(project, "shared.txt", LOCK, "4.9.0", "4.4.2")
    (project.root / "shared.txt").unlink()
    assert lost(project, "HEAD") == "envs/fa4.txt: the lock is gone, so a loss cannot be ruled out"


def test_a_lock_in_a_submodule_is_doubted_when_that_moves(project):
    project.matrix["environments"]["fa4"]["uv_lock"] = "vendored/uv.lock"
    write_files(project.root, {"vendored/uv.lock": UV_LOCK})
    commit_all(project.root / "vendored")
    base = project.commit()
    assert "160000" in git(project.root, "ls-tree", "HEAD", "vendored")
    assert lost(project, base) == ""
    commit_all(project.root / "vendored")
    project.commit()
    assert "its submodule has moved" in lost(project, base)


def test_the_gate_asks_for_the_label(project):
    base = project.head
    project.lock("fa4", PINS["fa4"] | {"flash-attn-4": "4.0.0b11"})
    project.commit()
    project.result("l0", "cpu")
    project.result("l3", "h100")
    project.gate("--base", base).failed("envs/fa4.txt: flash-attn-4 changes from 4.0.0b43 to 4.0.0b11")
    project.gate("--base", base, "--label", "coverage-approved").succeeded()
