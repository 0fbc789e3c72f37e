"""A small project that real nox, uv and pytest run, with stand-in kernels as wheels."""

import os
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import pytest
import tiny_wheels
import yaml

from attn_qa.model.result import Result
from attn_qa.results import read_result

EXTENSION = """
def fwd(fail=False):
    if fail:
        raise RuntimeError("no kernel image")
def varlen_fwd(): pass
def bwd(): pass
"""
FA4_INTERFACE = """
def _flash_attn_fwd(q=None, causal=False):
    return _flash_attn_fwd.compile_cache
_flash_attn_fwd.compile_cache = {"key": "kernel"}
def _flash_attn_bwd(): pass
def flash_attn_func():
    return _flash_attn_fwd()
"""
CUDNN = """
class pygraph:
    def sdpa(self): pass
    def sdpa_backward(self): pass
    def matmul(self): pass
    def execute(self, tensors): pass
    def execute_plan_at_index(self, tensors):
        self.execute(tensors)
"""
# The few functions of NVIDIA's driver that tell of a context, for one GPU.
DRIVER = """
static int started, major, context;
void start(int capability_major) { started = 1; major = capability_major; }
void make_context(void) { context = 1; }
int cuDeviceGetCount(int *count) { if (started) *count = 1; return started ? 0 : 3; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *active = context; return 0; }
int cuDeviceGetAttribute(int *value, int name, int device) { *value = name == 75 ? major : 0; return 0; }
"""
WHEELS = {
    "flash-attn": ("2.8.3", {"flash_attn/__init__.py": "", "flash_attn_2_cuda.py": EXTENSION}),
    "flash-attn-3": ("3.0.0", {"flash_attn_interface.py": "", "flash_attn_3_cuda.py": EXTENSION}),
    "flash-attn-4": (
        "4.0.0",
        {"flash_attn/cute/__init__.py": "", "flash_attn/cute/interface.py": FA4_INTERFACE},
    ),
    "nvidia-cudnn-frontend": ("1.28.0", {"cudnn/__init__.py": CUDNN}),
    "vllm": ("0.21.0", {"vllm/vllm_flash_attn/cute/interface.py": FA4_INTERFACE}),
    "quack-kernels": ("0.6.5", None),
    "nvidia-cuda-runtime": ("13.0.96", None),
    "kernels": ("0.19.3", None),
    "intruder": ("1.0", {"utils/__init__.py": "OWNER = 'site-packages'"}),
}
PLUGINS = ("pytest-xdist", "pytest-cov", "pytest-rerunfailures", "pytest-split")
ENVIRONMENTS = {
    "plain": ("none", "pytest-xdist intruder"),
    "plugins": ("none", " ".join(PLUGINS)),
    "other": ("none", ""),
    "fa2": ("fa2", "flash-attn nvidia-cudnn-frontend pytest-xdist"),
    "fa2_for_another_torch": ("fa2", "flash-attn==2.8.0.post2"),
    "fa3": ("fa3", "flash-attn-3 nvidia-cudnn-frontend"),
    "fa4": ("fa4", "flash-attn-4 quack-kernels vllm"),
}


@dataclass
class Run:
    code: int
    output: str
    result: Result | None

    def passed(self):
        assert (self.code, self.result and self.result.status) == (0, "passed"), self.output
        return self.result

    def ended(self, status, *causes):
        assert self.code != 0, self.output
        assert self.result, self.output
        assert self.result.status == status, self.output
        for cause in causes:
            assert cause in "\n".join(self.result.reasons), self.output
            assert cause in self.output
        assert "Traceback" not in self.output.rpartition(f": {status}")[2]
        return self.result


class Project:
    def __init__(self, root, shared):
        self.root = root
        self.driver = f"__import__('ctypes').CDLL({str(shared / 'driver.so')!r})"
        self.results = root / ".nox" / "results"
        self.variables = {
            "ATTN_QA_HOME": str(shared / "home"),
            "ATTN_QA_WHEELHOUSE": str(shared / "wheels"),
            "UV_CACHE_DIR": str(shared / "uv"),
            "TMPDIR": str(shared),  # Or the inner pytest would stop to clear earlier runs' folders.
            "PATH": f"{root / 'bin'}{os.pathsep}{os.environ['PATH']}",
        }
        self.matrix = {
            "version": 1,
            "architectures": {"cpu": {}, "h100": {"capability": "==9.0"}, "b200": {"capability": ">=10.0"}},
            "environments": {name: {"generation": kind} for name, (kind, _) in ENVIRONMENTS.items()},
            "suites": {},
        }
        self.write("noxfile.py", "import attn_qa\nattn_qa.register()\n")
        self.suite()

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def tests(self, text):
        self.write("tests/test_it.py", "import os, pytest\n" + textwrap.dedent(text).lstrip("\n"))

    def suite(self, name="suite", **fields):
        defaults = {"level": "L3", "environment": "plain", "architectures": ["cpu"], "tests": ["tests"]}
        self.matrix["suites"][name] = defaults | fields
        self.write("matrix.yaml", yaml.safe_dump(self.matrix))

    def gpus(self, *capabilities):
        """Put an nvidia-smi on PATH that lists such GPUs."""
        rows = [f"{n}, GPU-{n}abc, Card {each}, {each}, 580.1" for n, each in enumerate(capabilities)]
        self.nvidia_smi("\n".join(f"echo '{row}'" for row in rows))

    def use_the_gpu(self):
        """Have the tests make a CUDA context, on a GPU of capability 9.0."""
        self.write("tests/conftest.py", f"driver = {self.driver}\ndriver.start(9)\ndriver.make_context()")

    def nvidia_smi(self, script):
        self.write("bin/nvidia-smi", f"#!/bin/sh\n{script}\n").chmod(0o755)

    def start(self, *arguments, **variables):
        return subprocess.Popen(
            [sys.executable, "-m", *arguments],
            cwd=self.root,
            env={k: v for k, v in (os.environ | self.variables | variables).items() if v is not None},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def wait(self, process):
        output = process.communicate()[0]
        path = next(self.results.glob("suite.*.json"), None)
        return Run(process.returncode, output, path and read_result(path))

    def gate(self, *arguments):
        return self.wait(self.start("attn_qa", "gate", self.results, *arguments))

    def nox(self, *arguments, target="suite", **variables):
        return self.wait(self.start("nox", "-s", target, *arguments, **variables))


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    tiny_wheels.pytest_wheelhouse(folder / "wheels", *PLUGINS)
    for name, (version, files) in WHEELS.items():
        tiny_wheels.build_wheel(folder / "wheels", name, version, files)
    unloadable = {"flash_attn_2_cuda.py": "raise ImportError('undefined symbol: _ZN3c10')"}
    tiny_wheels.build_wheel(folder / "wheels", "flash-attn", "2.8.0.post2", unloadable)
    compiler = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", folder / "driver.so"]
    subprocess.run(compiler, input=DRIVER, text=True, check=True)
    template = Project(folder / "template", folder)
    for name, (_, packages) in ENVIRONMENTS.items():
        template.write(f"envs/{name}.in", "\n".join(["pytest", *packages.split()]))
    locked = template.wait(template.start("attn_qa", "lock"))
    assert locked.code == 0, locked.output
    return folder


@pytest.fixture
def project(shared, tmp_path):
    shutil.copytree(shared / "template" / "envs", tmp_path / "envs")
    return Project(tmp_path, shared)
