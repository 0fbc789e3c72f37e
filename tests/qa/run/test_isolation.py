import json
import subprocess

import pytest

from attn_qa.matrix import load
from attn_qa.results import UnreadableResult, read_result
from attn_qa.run.commit import Checkout


def test_only_allowed_variables_reach_the_tests(project):
    leaks = ["ATTN_BACKENDS", "NVTE_FLASH_ATTN", "FLASH_ATTENTION_ARCH", "CUTE_DSL_ARCH", "RANK", "TOKEN"]
    kept = ["NCCL_DEBUG", "CUDA_HOME", "https_proxy", "HF_HOME"]
    project.tests("""
        import json, site
        def test_it():
            assert not site.ENABLE_USER_SITE
            json.dump(dict(os.environ), open("seen", "w"))
    """)
    project.matrix["pass_variables"] = ["HF_*", "NV*"]
    project.suite()
    project.nox(
        **dict.fromkeys(leaks + kept, "1"), PYTEST_ADDOPTS="--collect-only", PYTHONPATH="/none"
    ).passed()
    seen = json.loads((project.root / "seen").read_text())
    assert seen.keys() & {*leaks, *kept, "PYTHONPATH", "PYTEST_ADDOPTS"} == set(kept)


@pytest.mark.parametrize("helper", ["tests/utils.py", "tests/utils/__init__.py", "tests/utils/shapes.py"])
def test_the_repositorys_utils_wins_over_an_installed_one(project, helper):
    project.write(helper, "OWNER = 'repository'")
    module = "utils.shapes" if "shapes" in helper else "utils"
    project.tests(f"from {module} import OWNER\ndef test_it(): assert OWNER == 'repository'")
    project.suite(args=["--import-mode=importlib"])
    project.nox().passed()


@pytest.mark.parametrize("ci", ["true", None])
def test_a_python_that_cannot_be_found_is_never_skipped(project, ci):
    project.tests("def test_it(): pass")
    project.matrix["environments"]["other"]["python"] = "3.29"
    project.suite(environment="other")
    assert project.wait(project.start("attn_qa", "lock", "other")).code == 0
    project.nox(CI=ci).ended("broken", "Python 3.29 cannot be found")
    project.suite()
    forced = project.nox("--force-python", "3.99", CI=ci)
    assert forced.code != 0
    assert "cannot use Python 3.99" in forced.output


def test_an_environment_without_pytest_is_broken(project):
    project.write("envs/bare.in", "intruder")
    project.matrix["environments"]["bare"] = {"generation": "none"}
    project.suite(environment="bare")
    assert project.wait(project.start("attn_qa", "lock", "bare")).code == 0
    project.nox().ended("broken", "has no pytest. Add it to envs/bare.in")


def test_nox_names_a_bad_matrix_without_a_traceback(project):
    project.suite(environment="absent")
    run = project.nox()
    assert run.code != 0
    assert "suites.suite.environment: no environment is named absent" in run.output
    assert "Traceback" not in run.output


def test_the_commit_and_a_dirty_tree_are_recorded(project, monkeypatch):
    def git(*arguments):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *arguments]
        return subprocess.check_output(command, cwd=project.root, text=True).strip()

    def state():
        checkout = Checkout(load(project.root / "matrix.yaml"))
        return checkout.commit, [concession.kind for concession in checkout.concessions()]

    project.tests("def test_it(): pass")
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "First")
    head = git("rev-parse", "HEAD")
    project.write(".nox/venv/module.py", "")
    project.write("tests/__pycache__/test_it.pyc", "")
    assert state() == (head, [])
    untracked = project.write("tests/deep/conftest.py", "")
    assert state() == (head, ["dirty_tree"])
    untracked.unlink()
    with monkeypatch.context() as patch:
        patch.setenv("ATTN_QA_COMMIT", "another")
        assert state() == ("another", ["dirty_tree"])
    project.tests("def test_changed(): pass")
    assert state() == (head, ["dirty_tree"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 2}', "result version 2"),
        ('{"version": 1}', "suite: Field required"),
        ("{", "not a result"),
    ],
)
def test_an_unreadable_result_is_refused_by_name(tmp_path, text, cause):
    (tmp_path / "result.json").write_text(text)
    with pytest.raises(UnreadableResult, match=cause):
        read_result(tmp_path / "result.json")
