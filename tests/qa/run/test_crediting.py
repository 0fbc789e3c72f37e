"""Which calls count, and for which test."""

import shlex

import pytest

FA2 = "import flash_attn_2_cuda as fa\n"


def test_a_probe_is_no_tests_call(project):
    project.write("library.py", FA2 + "fa.fwd(); fa.bwd()")
    project.write("lazy_library.py", FA2 + "fa.fwd()")
    project.write("tests/conftest.py", FA2 + "def pytest_sessionstart(): fa.fwd()")
    project.tests("""
        import library
        @pytest.fixture(scope="session")
        def backend(): library.fa.fwd()
        @pytest.fixture(scope="module", autouse=True)
        def warm_up():
            library.fa.fwd()
            yield
            library.fa.fwd()
        @pytest.mark.parametrize("case", range(3))
        def test_falls_back(backend, case):
            import lazy_library
            with pytest.raises(RuntimeError):
                library.fa.fwd(fail=True)
    """)
    project.suite(environment="fa2")
    run = project.nox()
    result = run.ended(
        "failed", "no FA2 test ran", "being imported", "outside any test", "all tests share", "teardown"
    )
    assert (result.counts.passed, result.calling, result.kernel_calls) == (3, {}, ())
    assert "0 of 3 passing tests called fa2" in run.output


def test_calls_in_tests_that_did_not_pass_do_not_count(project):
    project.tests("""
        import flash_attn_2_cuda as fa
        def test_other(): pass
        @pytest.mark.xfail(reason="known")
        def test_wrong(): assert fa.fwd()
        def test_skips_late(): fa.fwd(); pytest.skip("known")
        def test_subtests(subtests):
            with subtests.test(): fa.fwd(); pytest.xfail("known")
            with subtests.test(): pass
    """)
    project.suite(environment="fa2", allowed_skips=["known"])
    result = project.nox().ended("failed", "no FA2 test ran", "in a test that did not pass")
    assert (len(result.reasons), result.counts.passed) == (1, 2)


def test_the_floor_on_calling_tests_names_those_that_fall_back(project):
    project.tests("""
        import flash_attn_2_cuda as fa
        @pytest.fixture
        def output(case): return case or fa.fwd()
        @pytest.mark.parametrize("case", range(200))
        def test_it(output): pass
    """)
    project.gpus("9.0", "9.0")
    project.suite(environment="fa2", architectures=["h100"], min_calling=150)
    run = project.nox()
    result = run.ended("failed", "1 of 200 passing tests called FA2, but min_calling is 150", "test_it[100]")
    assert set(result.not_calling) == {f"tests/test_it.py::test_it[{case}]" for case in range(1, 200)}
    assert result.gpu_minutes == round(2 * result.timings["total"] / 60, 2)
    assert f"0 flaky, {result.gpu_minutes} GPU minutes" in run.output


def test_the_calls_marker_fails_a_test_that_did_not_call(project):
    project.tests("""
        import flash_attn_2_cuda as fa
        @pytest.mark.calls("fa2")
        def test_calls(): fa.fwd()
        @pytest.mark.calls("fa2")
        def test_falls_back(): pass
        @pytest.mark.calls("fa2:backward")
        def test_forward_only(): fa.fwd()
        def test_marked_late(request): request.applymarker(pytest.mark.calls("fa2", "cudnn")); fa.fwd()
        @pytest.mark.calls("fa22")
        def test_misspelt(): fa.fwd()
    """)
    project.suite(environment="fa2", args=["--strict-markers"])
    run = project.nox()
    messages = {each.test.split("::")[1]: each.message for each in run.ended("failed", "4 failed").failures}
    assert "did you mean fa2?" in messages.pop("test_misspelt")
    assert messages == {
        "test_falls_back": "it is marked calls('fa2'), and called no kernel",
        "test_forward_only": "it is marked calls('fa2:backward'), and called fa2",
        "test_marked_late": "it is marked calls('cudnn'), and called fa2",
    }
    assert run.result.calling == {"fa2": 1}
    assert "test_falls_back: it is marked" in run.output


@pytest.mark.parametrize(("method", "workers"), [("fork", 0), ("spawn", 2)])
def test_a_worker_that_tests_share_credits_each_with_its_own_calls(project, method, workers):
    project.write("work.py", FA2 + "def call(times): [fa.fwd() for _ in range(times)]")
    project.tests(f"""
        import multiprocessing, work
        @pytest.fixture(scope="session")
        def pool():
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                yield pool
        @pytest.mark.parametrize("times", [1, 2, 3, 0])
        def test_it(pool, times): pool.apply(work.call, [times])
    """)
    project.suite(environment="fa2", args=["-n", workers])
    assert project.nox().passed().calls_by_test == {
        f"tests/test_it.py::test_it[{times}]": {"fa2 forward": times} for times in (1, 2, 3)
    }


def test_the_witness_keeps_counting_under_mocks_and_its_files_do_not_grow(project):
    project.tests("""
        import sys, flash_attn_2_cuda as fa
        from unittest import mock
        def test_mocks():
            stubs = {name: mock.MagicMock() for name in ("torch", "torch.distributed", "torch._guards")}
            with mock.patch.dict(sys.modules, stubs), mock.patch.dict(os.environ, clear=True):
                fa.fwd(False)
        def test_many():
            def size(): return sum(each.stat().st_size for each in os.scandir(os.environ["ATTN_QA_RUN"]))
            fa.fwd()
            before = size()
            for _ in range(20_000): fa.fwd()
            assert size() == before
    """)
    project.suite(environment="fa2", min_calling=2)
    assert project.nox().passed().calls("fa2", "forward") == 20_002


def test_a_family_of_the_projects_own_is_one_record(project):
    project.write("mine/__init__.py", "from mine._C import fwd, Function")
    project.write(
        "mine/_C.py", "def fwd(): pass\nclass Function:\n @staticmethod\n def backward(x): return x"
    )
    project.tests("import mine\ndef test_it(): mine.fwd(); assert mine.Function().backward(3) == 3")
    project.matrix["kernels"] = {
        "mine": {"forward": ["mine._C:fwd"], "backward": ["mine._C:Function.backward"]}
    }
    project.suite(witness=["mine"], directions=["forward", "backward"])
    assert project.nox().passed().calls_by_test == {
        "tests/test_it.py::test_it": {"mine forward": 1, "mine backward": 1}
    }
    project.matrix["kernels"]["mine"] = {"forward": ["mine._C:fwdd"]}
    project.suite(witness=["mine"])
    run = project.nox()
    run.ended("failed", "no MINE test ran")
    assert "mine._C:fwdd could not be watched" in run.output


def test_a_generation_alongside_may_run_only_if_the_suite_names_it(project):
    project.write("envs/both.in", "pytest\nflash-attn\nflash-attn-3")
    project.matrix["environments"]["both"] = {"generation": "fa3", "alongside": ["fa2"]}
    project.suite(environment="both")
    assert project.wait(project.start("attn_qa", "lock", "both")).code == 0
    project.tests(FA2 + "import flash_attn_3_cuda\ndef test_it(): fa.fwd(); flash_attn_3_cuda.fwd()")
    project.nox().ended("failed", "FA2 ran in a suite of generation fa3")
    project.suite(environment="both", witness=["fa2"])
    assert project.nox().passed().calling == {"fa2": 1, "fa3": 1}


RANKS = """
import os, subprocess, sys
for rank, code in enumerate(sys.argv[1:]):
    variables = os.environ | {"RANK": str(rank), "WORLD_SIZE": "2"}
    script = f"import flash_attn_2_cuda as fa; {code}"
    subprocess.run([sys.executable, "-c", script], env=variables, check=True)
"""


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ("fa.fwd()", None),
        ("pass", "not witnessed forward in rank 1 of 2"),
        ("exit(3)", "the command exited with status 1"),
    ],
)
def test_a_command_is_one_test_witnessed_in_every_rank(project, second, cause):
    project.write("tests/test_ranks.py", RANKS)
    command = ["python", "tests/test_ranks.py", "fa.fwd()"]
    project.suite(environment="fa2", tests=[], command=command, args=[second], context_parallel=True)
    if cause:
        project.nox().ended("failed", cause)
    else:
        assert project.nox().passed().calls_by_test == {shlex.join([*command, second]): {"fa2 forward": 2}}
        assert project.wait(project.start("attn_qa", "check")).code == 0


def test_a_script_cannot_hide_the_failure_of_the_pytest_that_it_runs(project):
    project.tests("def test_it(): assert 0")
    project.suite(steps=[{"command": ["sh", "-c", "pytest tests || true"]}])
    assert [each.test for each in project.nox().ended("failed", "1 failed").failures] == [
        "tests/test_it.py::test_it"
    ]


def test_a_generation_from_kernels_counts_only_at_its_pinned_revision(project):
    pinned, other = "a" * 40, "b" * 40
    for revision in (pinned, other):
        project.write(
            f"hub/models--org--flash-attn3/snapshots/{revision}/flash_attn_3_cuda.py", "def fwd(): pass"
        )
    project.tests("""
        import sys
        def test_it():
            sys.path.insert(0, f"hub/models--org--flash-attn3/snapshots/{os.environ['REVISION']}")
            __import__("flash_attn_3_cuda").fwd()
    """)
    project.write("envs/hub.in", "pytest\nkernels")
    source = {"repository": "org/flash-attn3", "revision": pinned}
    project.matrix["environments"]["hub"] = {"generation": "fa3", "hub_kernel": source}
    project.suite(environment="hub", variables={"REVISION": pinned})
    assert project.wait(project.start("attn_qa", "lock", "hub")).code == 0
    assert project.nox().passed().calling == {"fa3": 1}
    project.suite(environment="hub", variables={"REVISION": other})
    project.nox().ended("failed", f"and not from org/flash-attn3 at {pinned}")
