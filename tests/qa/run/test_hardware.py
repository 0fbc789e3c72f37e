import pytest

from attn_qa.matrix import Architecture, Suite
from attn_qa.run import hardware

RECORD_GPUS = "def test_it(): open('visible', 'w').write(os.environ.get('CUDA_VISIBLE_DEVICES', 'all'))"


def test_the_wrong_gpu_stops_before_any_install(project):
    project.gpus("9.0")
    project.suite(architectures=["b200"])
    project.suite("hopper", architectures=["h100"])
    project.nox(ATTN_QA_HOME=str(project.root / "home")).ended(
        "not run", "found: Card 9.0", "needs: a GPU: B200 or newer (b200)", "would run here: hopper"
    )
    assert not (project.root / "home").exists()


def test_install_only_needs_no_gpu_and_leaves_no_result(project):
    project.tests(RECORD_GPUS)
    project.suite(architectures=["h100"])
    run = project.nox("--install-only", ATTN_QA_HOME=str(project.root / "home"), CUDA_VISIBLE_DEVICES="")
    assert (run.code, run.result) == (0, None), run.output
    assert (project.root / "home/venvs/plain/bin/pytest").exists()
    assert not (project.root / "visible").exists()


def test_no_driver(project):
    project.suite(architectures=["h100"])
    project.nox(PATH=str(project.root)).ended("not run", "no NVIDIA driver")
    project.nvidia_smi("echo 'Driver/library version mismatch'; exit 18")
    project.nox().ended("not run", "Driver/library version mismatch")


def test_an_earlier_pass_is_replaced_when_the_gpus_are_hidden(project):
    project.tests(RECORD_GPUS)
    project.gpus("9.0")
    project.use_the_gpu()
    project.suite(architectures=["b200", "h100"])
    result = project.nox().passed()
    assert (result.architecture, result.driver, result.gpus[0].name) == ("h100", "580.1", "Card 9.0")
    assert (project.root / "visible").read_text() == "all"
    project.nox(CUDA_VISIBLE_DEVICES="").ended("not run", "CUDA_VISIBLE_DEVICES is empty")
    assert not list(project.results.glob("suite.h100.*"))


def test_a_job_insists_on_its_own_architecture(project):
    project.gpus("9.0")
    project.suite(architectures=["h100", "b200"])
    assert project.nox(ATTN_QA_ARCHITECTURE="b200").ended("not run").architecture == "b200"
    assert "expected one of: h100, b200" in project.nox(ATTN_QA_ARCHITECTURE="a100").output


def test_of_two_unlike_gpus_the_tests_see_only_the_one_named(project):
    project.tests(RECORD_GPUS)
    project.gpus("8.0", "9.0")
    project.use_the_gpu()
    project.suite(architectures=["h100"])
    project.nox(CUDA_VISIBLE_DEVICES="0").ended("not run", "Card 8.0", "CUDA_VISIBLE_DEVICES=0")
    assert [gpu.capability for gpu in project.nox().passed().gpus] == ["9.0"]
    assert (project.root / "visible").read_text() == "GPU-1abc"


def test_too_few_gpus(project):
    project.gpus("9.0")
    project.suite(architectures=["h100"], gpus=2)
    project.nox().ended("not run", "needs: 2 GPUs")


@pytest.mark.parametrize(
    ("selection", "visible"),
    [
        ("1,0", ["10.0", "8.0"]),
        ("GPU-1a", ["10.0"]),
        ("GPU-", []),
        ("0,7,1", ["8.0"]),
        ("0,0", []),
        ("-1", []),
        ("MIG-77", ["10.0"]),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(project, monkeypatch, selection, visible):
    project.nvidia_smi("""
        if [ "$1" = -L ]; then printf 'GPU 0: A\\nGPU 1: B\\n  MIG 1g Device 0: (UUID: MIG-77)\\n'
        else printf '0, GPU-0abc, A, 8.0, 580.1\\n1, GPU-1abc, B, 10.0, 580.1\\n'; fi
    """)
    monkeypatch.setenv("PATH", project.variables["PATH"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection)
    assert [device.capability for device in hardware.detect().visible] == visible


def test_here_runs_what_it_can_and_lists_the_rest(project):
    project.tests("def test_it(): assert os.environ['ATTN_QA_SUITE'] == 'suite'")
    project.gpus("9.0")
    project.suite("blackwell", architectures=["b200"])
    run = project.nox(target="here")
    run.passed()
    assert "blackwell  not run: needs a GPU: B200 or newer" in run.output
    project.suite("hopper", architectures=["h100"])
    run = project.nox(target="here")
    assert (run.code, run.result.status) == (1, "passed")
    assert "did not pass: hopper" in run.output


@pytest.mark.parametrize(("capability", "name"), [("10.0", "b200"), ("9.0", "h100"), ("8.6", "any_gpu")])
def test_a_run_counts_for_the_narrowest_architecture_that_fits(capability, name):
    ranges = {"cpu": None, "any_gpu": ">=8.0", "b200": ">=10.0", "h100": "==9.0"}
    architectures = [Architecture(name=key, capability=value) for key, value in ranges.items()]
    suite = Suite(level="L0", environment="fa2", architectures=list(ranges))
    machine = hardware.Machine((hardware.Device("0", "GPU-0", "Card", capability),))
    assert hardware.place(suite, architectures, machine).architecture.name == name


def test_a_driver_too_old_for_the_lock_stops_before_any_install(project):
    project.tests("def test_it(): pass")
    project.write("envs/cuda13.in", "pytest\nnvidia-cuda-runtime")
    project.matrix["environments"]["cuda13"] = {"generation": "none"}
    project.suite(environment="cuda13", architectures=["h100"])
    assert project.wait(project.start("attn_qa", "lock", "cuda13")).code == 0
    project.nvidia_smi("echo '0, GPU-0abc, Card, 9.0, 550.54.15'")
    project.nox(ATTN_QA_HOME=str(project.root / "home")).ended("not run", "driver 580 or newer for CUDA 13")
    assert not (project.root / "home").exists()
    project.use_the_gpu()
    compat = project.write("compat/libcuda.so.580.65.06", "").parent
    project.nox(LD_LIBRARY_PATH=str(compat)).passed()


EXCLUSIVE = """case "$1" in
*compute_mode) echo 'GPU-0, Exclusive_Process'; echo 'GPU-1, Default';;
*) echo '0, GPU-0, Card, 9.0, 580.1';;
esac"""


def test_workers_on_an_exclusive_gpu_stop_before_any_install(project):
    project.nvidia_smi(EXCLUSIVE)
    project.suite(architectures=["h100"], args=["-n", 8])
    run = project.nox(ATTN_QA_HOME=str(project.root / "home"), CUDA_MPS_PIPE_DIRECTORY=str(project.root))
    run.ended("not run", "8 processes would share", "EXCLUSIVE_PROCESS")
    assert not (project.root / "home").exists()


@pytest.mark.parametrize(
    ("fields", "extra", "gpu", "mps", "refused"),
    [
        ({"args": ["-n8"]}, [], "GPU-0", False, True),
        ({"command": ["pytest", "--numprocesses=2"]}, [], "GPU-0", False, True),
        ({"context_parallel": True, "gpus": 4}, [], "GPU-0", False, True),
        ({}, ["-n", "2"], "GPU-0", False, True),
        ({}, [], "GPU-0", False, False),
        ({"args": ["-n", "8"]}, ["-n", "0"], "GPU-0", False, False),
        ({"args": ["-n", "8"]}, [], "GPU-0", True, False),
        ({"args": ["-n", "8"]}, [], "GPU-1", False, False),
    ],
)
def test_only_processes_that_must_share_an_exclusive_gpu_are_refused(
    project, monkeypatch, fields, extra, gpu, mps, refused
):
    project.nvidia_smi(EXCLUSIVE)
    monkeypatch.setenv("PATH", project.variables["PATH"])
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(project.root))
    project.write("control" if mps else "other", "")
    suite = Suite(level="L0", environment="fa2", architectures=["h100"], **fields)
    placement = hardware.Placement(Architecture(), devices=(hardware.Device("0", gpu, "Card", "9.0"),))
    assert bool(hardware.cannot_share(suite, placement, extra)) == refused


@pytest.mark.parametrize(
    ("capability", "words"),
    [
        (">=10.0,<=10.3,!=10.1", "B200, GB200 or B300 (it)"),
        ("==9.0", "H100 or H200 (it)"),
        (">=8.0", "A100 or newer (it)"),
        (">=10.0,!=11.0", "B200, GB200, B300, RTX 50, RTX PRO or GB10 (it)"),
        ("==8.7", "capability ==8.7 (it)"),
    ],
)
def test_what_a_suite_needs_is_said_in_words(capability, words):
    suite = Suite(level="L0", environment="fa2", architectures=["it"])
    assert hardware.needs(suite, [Architecture(name="it", capability=capability)]) == f"a GPU: {words}"
