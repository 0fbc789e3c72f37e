"""A suite on a GPU architecture must show that it used that GPU."""

import subprocess
import sys

import pytest
from ci_project import commit_all

from attn_qa import process
from attn_qa.run.lookout import Lookout
from attn_qa.witness.events import ALARM_FILE

UNUSED = "the GPU was not used"


@pytest.fixture
def project(project):
    project.gpus("9.0")
    project.suite(architectures=["h100"])
    return project


@pytest.mark.parametrize(
    "steps",
    ["pass", "driver.start(9)", "driver.start(8); driver.make_context()"],
    ids=["unreachable", "only asked about", "another GPU"],
)
def test_tests_that_fall_back_to_the_cpu_are_red(project, steps):
    project.tests(f"def test_it(): driver = {project.driver}; {steps}")
    assert project.nox().ended("failed", UNUSED).counts.passed == 1


def test_a_context_in_any_of_its_processes_is_evidence_and_the_gate_asks_for_it(project):
    child = f"driver = {project.driver}; driver.start(9); driver.make_context()"
    project.tests(f"import subprocess\ndef test_it(): subprocess.run(['python', '-c', {child!r}])")
    project.suite(architectures=["h100"], when=["pull_request"])
    commit_all(project.root)
    project.nox().passed()
    assert project.gate().code == 0
    result = project.results / "suite.h100.json"
    result.write_text(result.read_text().replace('"used_gpu": true', '"used_gpu": false'))
    assert UNUSED in project.gate().output


def test_a_function_of_the_projects_own_that_took_no_tensor_is_no_evidence(project):
    project.write("mine.py", "def attend(): pass")
    project.tests("import mine\ndef test_it(): mine.attend()")
    project.matrix["kernels"] = {"mine": {"forward": ["mine:attend"]}}
    project.suite(architectures=["h100"], witness=["mine"])
    assert len(project.nox().ended("failed", UNUSED).reasons) == 1


@pytest.mark.parametrize(
    ("fields", "reaches"),
    [
        ({"environment": ["plain", "other"]}, "os.environ['ATTN_QA_ENVIRONMENT'] == 'plain'"),
        ({"shards": 2}, "case"),
    ],
    ids=["environment", "shard"],
)
def test_one_part_of_a_suite_cannot_vouch_for_another(project, fields, reaches):
    project.tests(f"""
        @pytest.mark.parametrize("case", range(2))
        def test_it(case):
            if {reaches}: driver = {project.driver}; driver.start(9); driver.make_context()
    """)
    project.suite(architectures=["h100"], **fields)
    run = project.nox()
    assert (run.code, run.output.count(UNUSED)) == (1, 1)


@pytest.mark.parametrize(("name", "seen"), [("dev/nvidia-uvm", True), ("dev/nvidiactl", False)])
def test_a_context_of_a_program_with_no_witness_is_seen_from_outside(tmp_path, name, seen):
    (tmp_path / "dev").mkdir()
    (tmp_path / name).write_text("x")
    script = f"import mmap, time; f = open({name!r}, 'r+'); m = mmap.mmap(f.fileno(), 0); time.sleep(0.7)"
    lookout = Lookout(tmp_path)
    with lookout.looking(for_cuda=True):
        process.run([sys.executable, "-I", "-c", script], title="program", cwd=tmp_path)
    assert lookout.saw_cuda_context == seen


def test_a_watched_process_that_is_ending_is_not_taken_for_an_unwatched_one(tmp_path):
    files = [tmp_path / "libtorch_python.so", tmp_path / ALARM_FILE]
    for file in files:
        file.write_text("x")
    code = "import mmap, sys, time\nfiles = [open(name, 'r+') for name in sys.argv[1:]]\n"
    code += "torch, alarm = (mmap.mmap(x.fileno(), 0) for x in files)\ntime.sleep(.5); alarm.close()\n"
    code += "time.sleep(.3)"
    lookout = Lookout(tmp_path)
    with lookout.looking(for_cuda=True):
        subprocess.run([sys.executable, "-c", code, *files], check=True)
    assert lookout.unwatched == set()
