"""pytest inside a command is held to the rules of pytest outside it."""

from xml.etree import ElementTree

import pytest

FINE = "def test_fine(): pass\n"


def script(project, text, **fields):
    project.write("test.sh", f"{text}\necho done")
    project.suite(command=["sh", "test.sh"], **fields)
    return project.nox()


@pytest.mark.parametrize(
    ("tests", "commands", "cause"),
    [
        ("def test_it(): os.kill(os.getpid(), 11)", "pytest", "in tests/test_it.py::test_it, before it had"),
        ("def test_it(): os._exit(0)", "pytest", "before it had finished"),
        ("def test_it(): pytest.exit('enough', 0)", "pytest", "pytest.exit ended the run"),
        ("def test_it(): pytest.skip('no kernel')", "pytest", "not in allowed_skips, 'no kernel'"),
        ("def test_it(): assert 0", "pytest -k fine", "'deselected by -k fine'"),
        ("def test_it(): assert 0", "pytest --collect-only", "2 collected but without an outcome"),
        ("", "pytest; pytest tests/test_gone.py", "file or directory not found"),
        ("", "pytest; pytest --no-such-option", "before it had finished"),
        (
            "def test_it(): os.environ['N'] == '1' and os._exit(9)",
            "N=1 pytest; N=2 pytest",
            "pytest ended in",
        ),
    ],
    ids=[
        "segfault",
        "_exit",
        "pytest.exit",
        "skip",
        "-k",
        "no run",
        "no file",
        "bad option",
        "crash, then pass",
    ],
)
def test_a_script_cannot_hide_how_pytest_ended(project, tests, commands, cause):
    project.tests(FINE + tests)
    script(project, commands).ended("failed", cause)


def test_its_tests_count_once_each_for_the_floors_and_reach_the_junit_file(project):
    project.tests("""
        import flash_attn_2_cuda as fa
        @pytest.mark.parametrize("case", range(3))
        def test_it(case):
            if str(case) == os.environ["SKIP"]: pytest.skip("elsewhere")
            case and fa.fwd()
        @pytest.mark.generation("fa3")
        def test_marked(): assert 0
    """)
    commands = "pytest --version; SKIP=0 pytest -n 2; SKIP=1 pytest"
    allowed = ["elsewhere", "needs generation"]
    result = script(project, commands, environment="fa2", allowed_skips=allowed).passed()
    assert (result.counts.passed, result.counts.skipped, result.calling) == (3, 1, {"fa2": 2})
    assert len([*ElementTree.parse(project.results / "suite.cpu.xml").iter("testcase")]) == 4 + 4 + 1


@pytest.mark.parametrize(
    ("commands", "left_out"),
    [
        ("pytest tests/test_it.py # tests/test_other.py", 1),
        ("pytest tests/test_it.py::test_fine tests/test_other.py", 1),
        ("pytset tests", 2),
        ("pytest tests/test_it.py; python tests/test_other.py", 0),
        ("python -m unittest discover tests", 0),
        ("pytest -k fine; pytest -k 'not fine'", 0),
    ],
    ids=["a file", "a test id", "no pytest", "a script", "unittest", "two halves"],
)
def test_a_command_must_run_all_that_its_suite_owns(project, commands, left_out):
    project.tests(FINE + "def test_second(): pass")
    project.write("tests/test_other.py", "def test_other(): pass")
    project.write("tests/test_script.py", "print('it defines no test')")
    run = script(project, commands)
    result = run.ended("failed", "the command did not run it whole") if left_out else run.passed()
    assert result.counts.deselected == left_out
