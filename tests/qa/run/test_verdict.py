from xml.etree import ElementTree

import pytest
from ci_project import commit_all

PASSING = "def test_fine(): pass\n"


def junit_failures(project):
    cases = ElementTree.parse(project.results / "suite.cpu.xml").iter("testcase")
    return {case.get("name"): case.find("failure") is not None for case in cases}


def test_a_passing_suite_leaves_a_result_and_a_junit_file(project):
    project.tests(PASSING)
    result = project.nox(ATTN_QA_COMMIT="abc123").passed()
    assert (result.commit, result.counts.passed, result.concessions) == ("abc123", 1, ())
    assert result.command.endswith(" nox -s suite")
    assert result.environments[0].versions["pytest"] == pytest.__version__
    assert junit_failures(project) == {"test_fine": False, "verdict": False}


FAULTS = {
    "all skipped": ("def test_a(): pytest.skip('no kernel')", "'no kernel'"),
    "all xfailed": ("@pytest.mark.xfail(reason='bug')\ndef test_a(): assert 0", "'xfail: bug'"),
    "nothing collected": ("", "no test was collected"),
    "collection error": ("import absent_module", "collection failed for tests/test_it.py"),
    "os._exit": (PASSING + "def test_a(): os._exit(0)", "exited with status 0 in tests/test_it.py::test_a"),
    "os._exit in collection": ("os._exit(0)", "exited with status 0, before it had finished"),
    "pytest.exit": (
        PASSING + "def test_a(): pytest.exit('enough', returncode=0)",
        "pytest.exit ended the run",
    ),
    "segfault": (PASSING + "def test_a():\n import ctypes; ctypes.string_at(0)", "Segmentation fault"),
}


@pytest.mark.parametrize(("source", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_fault_in_the_tests_fails_the_suite(project, source, cause):
    project.tests(source)
    project.nox().ended("failed", cause)
    assert junit_failures(project)["verdict"]


CONFTESTS = {
    "tests dropped silently": ("def pytest_collection_modifyitems(items): del items[1:]", "'deselected'"),
    "file ignored": ("collect_ignore = ['test_it.py']", "'ignored at collection': tests/test_it.py"),
    "exit status forced": ("def pytest_sessionfinish(session): session.exitstatus = 0", "1 failed"),
    "loop skipped": ("def pytest_runtestloop(): return True", "3 collected but without an outcome"),
}


@pytest.mark.parametrize(("source", "cause"), CONFTESTS.values(), ids=CONFTESTS)
def test_a_conftest_cannot_hide_a_failing_test(project, source, cause):
    project.write("tests/test_first.py", PASSING)
    project.tests(PASSING + "def test_broken(): assert 0")
    project.write("tests/conftest.py", source)
    project.nox().ended("failed", cause)


def test_an_allowed_deselection_does_not_cover_another(project):
    project.tests(PASSING + "@pytest.mark.slow\ndef test_slow(): pass\ndef test_broken(): assert 0")
    project.write("pytest.ini", "[pytest]\naddopts = --deselect tests/test_it.py::test_broken")
    project.suite(args=["-m", "not slow"], allowed_skips=["-m not slow"])
    result = project.nox().ended("failed", "'deselected': tests/test_it.py::test_broken")
    assert result.skip_reasons == {"deselected by -m not slow": 1, "deselected": 1}


def test_pytests_memory_of_an_earlier_run_cannot_hide_a_failing_test(project):
    project.tests(PASSING + "def test_broken(): assert 0")
    project.write(".pytest_cache/v/cache/lastfailed", '{"tests/test_it.py::test_fine": true}')
    project.write("pytest.ini", "[pytest]\naddopts = --last-failed")
    project.nox().ended("failed", "'deselected by --last-failed'")


def test_an_ignored_file_is_noticed_when_the_matrix_is_named_through_another_folder(project):
    project.write("ci/noxfile.py", "import attn_qa\nattn_qa.register('../matrix.yaml')")
    project.write("tests/test_first.py", PASSING)
    project.tests("def test_broken(): assert 0")
    project.write("tests/conftest.py", "collect_ignore = ['test_it.py']")
    project.nox("-f", "ci/noxfile.py").ended("failed", "'ignored at collection': tests/test_it.py")


def test_a_suite_may_own_the_whole_folder_with_its_venvs(project):
    project.tests(PASSING)
    for name in (".nox/venvs/main/test_theirs.py", "env/pyvenv.cfg", "env/lib/test_theirs.py"):
        project.write(name, "")
    project.suite(tests=["."])
    project.nox().passed()


def test_mocks_and_odd_text_do_not_disturb_the_report(project):
    project.tests(r"""
        def test_mocks(monkeypatch):
            for name in ("builtins.open", "json.dumps"):
                monkeypatch.setattr(name, None)
        def test_skips(): pytest.skip("caf\udce9 é")
        def test_fails(): raise OSError("caf\udce9 é")
    """)
    result = project.nox("--", "--deselect=caf\udce9").ended("failed", "1 failed")
    assert (result.counts.passed, result.skip_reasons) == (1, {"caf? é": 1})
    assert [failure.message for failure in result.failures] == ["OSError: caf? é"]


def test_an_option_that_pytest_refuses_is_named_in_the_result(project):
    project.tests(PASSING)
    project.suite(args=["--nonesuch"])
    project.nox().ended("failed", "unrecognized arguments: --nonesuch")


def test_every_test_deselected(project):
    project.tests(PASSING)
    project.suite(args=["-k", "nothing"])
    project.nox().ended("failed", "'deselected by -k nothing'", "0 passed")


@pytest.mark.parametrize("workers", [0, 2])
def test_allowed_skips_are_counted_and_min_passed_still_holds(project, workers):
    project.write("tests/test_module.py", "import pytest\npytest.skip('optional', allow_module_level=True)")
    project.tests("""
        def test_fine(): pass
        def test_fp8(): pytest.skip("fp8 is not in this build")
        def test_slow(): pass
    """)
    allowed = ["not in this build", "optional", "-k not slow"]
    project.suite(allowed_skips=allowed, args=["-k", "not slow", "-n", workers], min_passed=2)
    result = project.nox().ended("failed")
    assert result.reasons == ("1 passed, but min_passed is 2",)
    assert result.skip_reasons == {
        "fp8 is not in this build": 1,
        "optional": 1,
        "deselected by -k not slow": 1,
    }


@pytest.mark.parametrize("workers", [0, 2])
def test_failures_carry_their_file_and_line(project, workers):
    project.tests("""
        import json
        @pytest.fixture
        def resource():
            yield
            raise OSError("leak")
        def test_deep():
            json.loads("{")
        def test_teardown(resource): pass
    """)
    project.write("tests/test_syntax.py", "x = 1\ndef (")
    project.suite(args=["-n", workers, "--continue-on-collection-errors"])
    result = project.nox().ended("failed", "2 failed", "collection failed")
    assert {failure.test: (failure.file, failure.line) for failure in result.failures} == {
        "tests/test_it.py::test_deep": ("tests/test_it.py", 8),
        "tests/test_it.py::test_teardown": ("tests/test_it.py", 6),
        "tests/test_syntax.py": ("tests/test_syntax.py", 2),
    }
    assert result.counts.passed == 0


def test_a_worker_that_dies_fails_the_suite(project):
    project.tests(PASSING + "def test_a(): os._exit(0)")
    project.suite(args=["-n", 1])
    project.nox().ended("failed", "1 failed: tests/test_it.py::test_a")


def test_steps_and_environments_each_get_their_own_run(project):
    project.tests("""
        def test_note():
            with open("seen", "a") as file:
                print(os.environ["ATTN_QA_ENVIRONMENT"], os.environ["MODE"], file=file)
    """)
    steps = [{}, {"variables": {"MODE": 2}, "environment": "other"}]
    project.suite(environment=["plain", "other"], variables={"MODE": 1}, steps=steps, min_passed=3)
    result = project.nox().passed()
    assert (project.root / "seen").read_text().splitlines() == ["plain 1", "other 1", "other 2"]
    assert [environment.name for environment in result.environments] == ["plain", "other"]


@pytest.mark.parametrize("arguments", [["-k", "fine"], ["tests/test_it.py::test_fine"]])
def test_arguments_narrow_the_run_as_a_concession(project, arguments):
    project.tests(PASSING + "def test_broken(): assert 0")
    project.suite(min_passed=2)
    result = project.nox("--", *arguments).passed()
    assert [(each.kind, each.detail) for each in result.concessions] == [("extra_args", " ".join(arguments))]


def test_arguments_that_leave_no_test_out_do_not_lower_the_bar(project):
    project.tests(PASSING)
    project.suite(min_passed=2)
    project.nox("--", "-v").ended("failed", "1 passed, but min_passed is 2")


def test_a_path_outside_the_suite_is_named(project):
    project.tests(PASSING)
    project.nox("--", "envs").ended("failed", "not among the tests of suite (tests): envs")
    run = project.nox("--", "envs", "tests")
    run.passed()
    assert "Left out, as not among the tests of suite (tests): envs" in run.output


def test_arguments_that_select_nothing_fail(project):
    project.tests(PASSING)
    project.nox("--", "-k", "nothing").ended("failed", "0 passed")


def test_markers_gate_on_generation_architecture_and_gpu_count(project):
    project.tests("""
        @pytest.mark.generation("none", "fa2")
        @pytest.mark.architecture("h100")
        @pytest.mark.gpus(2)
        def test_runs(): pass
        @pytest.mark.generation("fa3")
        def test_generation(): assert 0
        @pytest.mark.architecture(">=10.0")
        def test_architecture(): assert 0
        @pytest.mark.gpus(4)
        def test_gpus(): assert 0
        @pytest.mark.generation("fa5")
        def test_misspelt(): pass
    """)
    project.gpus("9.0", "9.0")
    project.suite(architectures=["h100"], allowed_skips=["needs generation"], args=["--strict-markers"])
    result = project.nox().ended("failed", "'needs GPUs: 4'", "'needs architecture >=10.0'")
    assert (result.counts.passed, result.counts.skipped) == (1, 3)
    assert ["expected some of: none, fa2" in failure.message for failure in result.failures] == [True]


def test_the_gate_fails_on_a_stale_lock_though_its_suite_is_not_due(project):
    project.tests("def test_it(): pass")
    project.suite("on_request", environment="fa4", architectures=["h100"])
    project.write("envs/fa4.in", "pytest\nflash-attn-4>=5\nquack-kernels")
    commit_all(project.root)
    project.nox().passed()
    gate = project.gate()
    assert (gate.code, "envs/fa4.in" in gate.output, "attn-qa lock" in gate.output) == (1, True, True)
