"""Ways in which a failing test can go unseen: reruns, narrower collection, subtests, an unclean checkout."""

import os
from xml.etree import ElementTree

import pytest
from ci_project import commit_all, git

from attn_qa.matrix import load
from attn_qa.model.skips import is_allowed
from attn_qa.run.commit import Checkout

ONCE = """
def first_time(name):
    return not os.path.exists(name) and not open(name, "w").close()
"""


def test_a_rerun_that_hides_a_wrong_answer_or_a_crash_is_flaky(project):
    project.tests(
        ONCE + "def test_steady(): pass\n"
        "def test_wrong_once(): assert not first_time('wrong')\n"
        "def test_crashes_once(): first_time('crash') and os.kill(os.getpid(), 11)\n"
    )
    project.write("pytest.ini", "[pytest]\naddopts = --reruns 3 -n 1")
    project.suite(environment="plugins")
    result = project.nox().ended("failed", "2 flaky", "test_crashes_once", "test_wrong_once")
    assert (result.counts.passed, result.counts.flaky, len(result.reasons)) == (3, 2, 1)


def test_a_failure_that_a_conftest_rewrites_is_flaky_and_can_be_permitted(project):
    project.tests("def test_wrong(): assert 0")
    project.write(
        "tests/conftest.py",
        "import pytest\n@pytest.hookimpl(hookwrapper=True)\n"
        "def pytest_runtest_makereport(): (yield).get_result().outcome = 'passed'",
    )
    project.nox().ended("failed", "1 flaky")
    project.suite(concessions=["flaky"])
    assert [each.kind for each in project.nox().passed().concessions] == ["flaky"]


def test_narrower_names_cannot_leave_an_owned_test_out(project):
    project.write("tests/numerics_test.py", "def test_wrong(): assert 0")
    project.write("tests/load_test.py", "SIZES = [1]")
    project.tests("""
        def test_fine(): pass
        def test_wrong(): assert 0
        @pytest.fixture
        def test_data(): pass
        class TestWrong:
            def test_fine(self): assert 0
    """)
    project.write(
        "pytest.ini", "[pytest]\npython_files = test_*.py\npython_functions = test_f\npython_classes = Check"
    )
    result = project.nox().ended("failed", "numerics_test.py", "::test_wrong", "::TestWrong")
    settings = ("python_files", "python_functions", "python_classes")
    assert result.skip_reasons == {f"ignored at collection by {setting}": 1 for setting in settings}


@pytest.mark.parametrize(
    ("entries", "expression", "allowed"),
    [
        (["deselected by -m not slow"], "-m not slow", True),
        (["deselected by -m not slow"], "-m not slow and not gpu", False),
        (["-m not slow"], "-m not slow_or_gpu", False),
        (["not slow"], "-m not gpu and not slow", False),
        (["slow"], "-m not (slow or gpu)", False),
        (["-k not slow"], "-k not slow and not fp8", False),
        (["-m gpu"], "-m gpu and smoke", False),
        (["slow"], "-m not slow", True),
        (["-m not slow"], "-m not slow or gpu", True),
        (["not slow", "not gpu"], "-m not slow and not gpu", True),
        (["deselected"], "-m not slow and not gpu", True),
        (["deselected by -m"], "-m not slow and not gpu", True),
    ],
)
def test_an_allowed_expression_does_not_cover_a_stricter_one(entries, expression, allowed):
    assert is_allowed(f"deselected by {expression}", entries) == allowed


def test_a_stricter_selection_in_the_settings_fails_the_suite(project):
    project.tests("def test_fine(): pass\n@pytest.mark.gpu\ndef test_wrong(): assert 0")
    project.write("pytest.ini", "[pytest]\naddopts = -m 'not slow and not gpu'")
    project.suite(allowed_skips=["deselected by -m not slow"])
    project.nox().ended("failed", "'deselected by -m not slow and not gpu'", "test_wrong")


def test_each_skipped_subtest_is_judged(project):
    project.tests("""
        import unittest
        def cases(subtests, *reasons):
            for reason in reasons:
                with subtests.test():
                    reason and pytest.skip(reason)
        def test_forbidden_first(subtests): cases(subtests, "no kernel", "optional")
        def test_mostly_passing(subtests): cases(subtests, "", "optional", "", "")
        def test_all_skipped(subtests): cases(subtests, "optional")
        class Cases(unittest.TestCase):
            def test_mostly_passing(self):
                for skip in (False, True, False):
                    with self.subTest(skip):
                        skip and self.skipTest("optional")
    """)
    project.suite(allowed_skips=["optional"], min_passed=2)
    result = project.nox().ended("failed")
    assert result.reasons == (
        "1 left out for a reason not in allowed_skips, 'no kernel': tests/test_it.py::test_forbidden_first",
    )
    assert (result.counts.passed, result.counts.skipped) == (2, 2)


@pytest.mark.parametrize("in_settings", [False, True])
def test_the_projects_own_junit_file_and_ours_are_both_whole(project, in_settings):
    project.tests("def test_it(): pass")
    project.write("pytest.ini", "[pytest]\n" + "addopts = --junit-xml=mine.xml" * in_settings)
    project.suite(args=[] if in_settings else ["--junitxml=mine.xml"])
    project.nox().passed()
    files = (project.root / "mine.xml", project.results / "suite.cpu.xml")
    names = [[case.get("name") for case in ElementTree.parse(file).iter("testcase")] for file in files]
    assert names == [["test_it"], ["test_it", "verdict"]]


def test_a_coverage_floor_that_fails_the_run_is_named(project):
    project.tests("def test_it(): pass\ndef unused():\n    pass")
    project.suite(environment="plugins", args=["--cov=tests", "--cov-fail-under=100"])
    project.nox().ended("failed", "Required test coverage of 100% not reached")


@pytest.mark.parametrize("variable", ["ATTN_QA_ARCHITECTURE", "ATTN_QA_SHARD", "ATTN_QA_VARIANT"])
def test_a_mistyped_variable_leaves_no_earlier_pass(project, variable):
    for suffix in ("json", "xml"):
        project.write(f".nox/results/suite.cpu.{suffix}", "{}")
    run = project.nox(**{variable: "typo"})
    assert (run.code, list(project.results.iterdir())) == (1, [])
    assert f"{variable} is typo" in run.output


def test_what_a_run_used_or_changed_outside_the_commit_is_a_dirty_tree(project):
    project.write("kernel.py", "RIGHT = False")
    project.write(".gitignore", "pytest.ini\ngenerated.py")
    project.tests("""
        import generated, pathlib, untracked
        def test_edits_and_restores():
            for text in ("RIGHT = True", "RIGHT = False"):
                pathlib.Path("kernel.py").write_text(text)
    """)
    head = commit_all(project.root)
    for name in ("pytest.ini", "generated.py", "untracked.py", "unused.py"):
        project.write(name, "")
    result = project.nox().passed()
    (concession,) = result.concessions
    assert (result.commit, concession.kind) == (head, "dirty_tree")
    assert concession.detail.endswith(": kernel.py (edited during the run), pytest.ini, untracked.py")


def state(project, ci_commit=None):
    checkout = Checkout(load(project.root / "matrix.yaml"), ci_commit)
    checkout.tests_begin()
    return checkout.commit, " ".join(each.detail for each in checkout.concessions())


def test_a_checkout_that_git_cannot_vouch_for_is_never_clean(project, monkeypatch):
    assert state(project, "archive") == ("archive", "")
    head = commit_all(project.root)
    assert state(project, head) == (head, "")
    with monkeypatch.context() as patch:
        patch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
        patch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
        patch.setenv("GIT_CONFIG_NOSYSTEM", "1")
        assert "dubious ownership" in state(project, head)[1]
        patch.setenv("PATH", "")
        assert "git cannot tell" in state(project, head)[1]
    git(project.root, "update-index", "--assume-unchanged", "noxfile.py")
    project.write("noxfile.py", "")
    assert "noxfile.py (hidden from git)" in state(project)[1]


NEVER_COLLECTED = """
import functools, unittest
def test_fine(): pass
class TestConstructed:
    def __init__(self): pass
    def test_wrong(self): assert 0
class Shared:
    def test_wrong(self): assert 0
class TestInherits(Shared):
    def __new__(cls): pass
class TestSwitchedOff:
    __test__ = False
    def test_wrong(self): assert 0
def test_twice(): assert 0
def test_twice(): pass
if os.environ.get("HAS_KERNEL"):
    def test_only_with_it(): assert 0
def test_deleted(): assert 0
del test_deleted
class Cases(unittest.TestCase):
    def test_again(self): assert 0
    def test_again(self): pass
class Fine:
    def test_fine(self): pass
class TestConstructedInBfloat16(Fine): pass
class MisnamedTests:
    def test_wrong(self): assert 0
def test_overridden(): assert 0
if os.name:
    def test_overridden(): pass
def test_outer():
    def test_indented(): assert 0
"""
NO_TESTS = """
class TestBase:
    __test__ = False
    def test_shared(self): pass
class TestDerived(TestBase):
    __test__ = True
    @property
    def test_input(self): pass
class TestConfig:
    def __init__(self, size): pass
class Model:
    def test_step(self): pass
@pytest.fixture(scope="module")
def test_data(): pass
def test_template(): pass
test_template_float32 = test_template
del test_template
if os.name:
    def test_either(): pass
else:
    def test_either(): pass
class AbstractCase(unittest.TestCase):
    def test_shared(self): pass
class Concrete(AbstractCase): pass
del AbstractCase
def renaming(test): globals()["test_under_another_name"] = test
@renaming
def test_renamed(): pass
class TestWorker:
    def __init__(self, rank): pass
    def test_attention(self): pass
def test_with_helpers():
    def test_inner(): TestWorker(0).test_attention()
    test_inner()
if __name__ == "__main__":
    def test_by_hand(): pass
"""


def test_a_test_that_pytest_passes_over_in_silence_is_left_out(project):
    project.tests(NEVER_COLLECTED)
    project.write("tests/test_innocent.py", "import os, pytest, unittest\n" + NO_TESTS)
    project.suite(args=["-p", "no:warnings"])
    result = project.nox().ended("failed", "::TestConstructed", "::TestInherits", "::Cases::test_again")
    assert result.skip_reasons == {
        "not collected: its class has a constructor": 2,
        "not collected: __test__ is false": 1,
        "not collected: a later definition has its name": 3,
        "not collected: it is defined inside another test": 1,
        "ignored at collection by python_classes": 1,
        "not collected: its definition was passed over or deleted": 2,
    }
    project.suite(tests=["tests/test_it.py::test_fine", "tests/test_innocent.py"])
    assert project.nox().passed().counts.passed == 7


def test_escape_codes_in_a_tests_id_are_shown_as_text(project):
    project.tests(r"globals()['test_it\x1b[2J'] = lambda: 1 / 0")
    summary = project.nox().output.rpartition("suite on cpu: failed")[2]
    assert (r"test_it\x1b[2J" in summary, "\x1b[2J" in summary) == (True, False)
