import pytest

RANKS = """
import subprocess, sys
def test_ranks():
    for rank, code in enumerate({scripts!r}):
        variables = os.environ | {{"RANK": str(rank), "WORLD_SIZE": "2"}}
        killed = f"import os, flash_attn_2_cuda as fa; {{code}}; os.kill(os.getpid(), 9)"
        assert subprocess.run([sys.executable, "-c", killed], env=variables).returncode == -9
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_calls_are_counted_by_test_and_direction(project, workers):
    project.tests("""
        import cudnn, flash_attn_2_cuda as fa
        def test_flash():
            fa.fwd(); fa.varlen_fwd(); fa.bwd()
        def test_cudnn():
            forward, backward, product = cudnn.pygraph(), cudnn.pygraph(), cudnn.pygraph()
            forward.sdpa(); backward.sdpa_backward(); product.matmul()
            forward.execute({}); backward.execute_plan_at_index({}); product.execute({})
    """)
    project.suite(
        environment="fa2", witness=["cudnn"], directions=["forward", "backward"], args=["-n", workers]
    )
    assert project.nox().passed().calls_by_test == {
        "tests/test_it.py::test_flash": {"fa2 forward": 2, "fa2 backward": 1},
        "tests/test_it.py::test_cudnn": {"cudnn forward": 1, "cudnn backward": 1},
    }


def test_a_suite_that_falls_back_to_another_kernel_fails(project):
    project.tests("""
        import cudnn, flash_attn_3_cuda
        def test_attention():
            try:
                flash_attn_3_cuda.fwd(fail=True)
            except RuntimeError:
                graph = cudnn.pygraph(); graph.sdpa(); graph.execute({})
    """)
    project.suite(environment="fa3")
    assert project.nox().ended("failed", "FA3 was not witnessed", "only CUDNN ran").counts.passed == 1


def test_an_fa2_that_cannot_load_fails_its_job_though_the_tests_get_by(project):
    project.tests("""
        def test_attention():
            with pytest.raises(ImportError, match="undefined symbol"):
                import flash_attn_2_cuda
    """)
    project.suite(environment="fa2_for_another_torch")
    assert project.nox().ended("failed", "no FA2 test ran").counts.passed == 1


def test_fa3_tests_that_skip_do_not_leave_a_green_job(project):
    project.tests("""
        def test_other(): pass
        def test_fa3(): pytest.importorskip("flash_attn_3._C", reason="FA3 is missing")
    """)
    project.suite(environment="fa3", allowed_skips=["FA3 is missing"])
    project.nox().ended("failed", "no FA3 test ran")


def test_a_job_whose_environment_lacks_fa3_runs_no_test(project):
    project.tests("def test_other(): pass")
    project.write("envs/lacking.txt", (project.root / "envs/other.txt").read_text())
    project.write("envs/lacking.in", "pytest")
    project.matrix["environments"]["lacking"] = {"generation": "fa3"}
    project.suite(environment="lacking")
    assert project.nox().ended("broken", "no FA3 test ran").counts.collected == 0


def test_each_direction_and_kernel_is_required(project):
    project.tests("import flash_attn_3_cuda\ndef test_it(): flash_attn_3_cuda.fwd()")
    project.suite(environment="fa3", directions=["forward", "backward"], witness=["cudnn"])
    project.nox().ended("failed", "FA3 was not witnessed backward", "no CUDNN test ran")


def test_a_stand_in_does_not_count_even_with_metadata(project):
    project.write("flash_attn_2_cuda.py", "def fwd(): pass")
    project.write("flash_attn-2.8.3.dist-info/METADATA", "Name: flash-attn\nVersion: 2.8.3\n")
    project.write("flash_attn-2.8.3.dist-info/RECORD", "flash_attn_2_cuda.py,,\n")
    project.tests("import flash_attn_2_cuda\ndef test_it(): flash_attn_2_cuda.fwd()")
    project.suite(environment="fa2")
    project.nox().ended("failed", "no FA2 test ran", "not the installed distribution's")


def test_another_librarys_copy_does_not_stand_for_the_suites_own_generation(project):
    project.tests("import vllm.vllm_flash_attn.cute.interface as copy\ndef test_it(): copy.flash_attn_func()")
    project.suite(environment="fa4")
    project.nox().ended("failed", "no FA4 test ran", "it was the copy in vllm")


def test_fa4_keeps_its_attributes_and_gets_a_cache_keyed_on_quack(project):
    project.tests("""
        import inspect
        from flash_attn.cute import interface
        def test_it():
            assert interface.flash_attn_func() == {"key": "kernel"}
            assert list(inspect.signature(interface._flash_attn_fwd).parameters) == ["q", "causal"]
            assert "0.6.5" in os.environ["FLASH_ATTENTION_CUTE_DSL_CACHE_DIR"]
    """)
    project.suite(environment="fa4")
    assert project.nox().passed().calls("fa4", "forward") == 1


def test_a_suite_that_launches_nothing_says_so_and_is_held_to_it(project):
    project.tests("def test_it(): assert 'FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED' not in os.environ")
    project.suite(environment="fa4", launches_nothing=True)
    assert project.nox().passed().launches_nothing
    project.tests("from flash_attn.cute import interface\ndef test_it(): interface.flash_attn_func()")
    project.nox().ended("failed", "launches_nothing, but fa4 ran")


@pytest.mark.parametrize(("gpus", "concessions"), [(1, ["shared_gpu"]), (2, [])])
def test_ranks_are_witnessed_though_killed_and_sharing_is_a_concession(project, gpus, concessions):
    project.tests(RANKS.format(scripts=["fa.fwd()", "fa.fwd(); fa.fwd()"]))
    project.gpus(*["9.0"] * gpus)
    project.suite(environment="fa2", architectures=["h100"], context_parallel=True, gpus=2)
    result = project.nox().passed()
    assert [(calls.rank, calls.world_size, calls.calls) for calls in result.kernel_calls] == [
        (0, 2, 1),
        (1, 2, 2),
    ]
    assert [concession.kind for concession in result.concessions] == concessions


def test_one_rank_without_calls_fails(project):
    project.tests(RANKS.format(scripts=["fa.fwd()", "pass"]))
    project.suite(environment="fa2", context_parallel=True)
    project.nox().ended("failed", "FA2 was not witnessed forward in rank 1 of 2")


def test_context_parallelism_needs_ranks(project):
    project.tests("import flash_attn_2_cuda\ndef test_it(): flash_attn_2_cuda.fwd()")
    project.suite(environment="fa2", context_parallel=True)
    project.nox().ended("failed", "never ran in two or more ranks")
