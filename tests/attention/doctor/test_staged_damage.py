"""Crashes, hangs and machine faults, staged with tiny packages in an empty venv."""

import base64
import fcntl
import hashlib
import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest

TORCH = """
from types import SimpleNamespace
def _init():
    raise RuntimeError({error!r})
__version__, version, cuda = "2.11.0", SimpleNamespace(cuda={cuda!r}), SimpleNamespace(init=_init)
"""
SEGFAULT = "import ctypes\nctypes.string_at(0)\n"


class Stage:
    def __init__(self, path):
        venv.create(path, symlinks=True)
        self.path, self.site = path, next(path.glob("lib/*/site-packages"))
        self.torch()

    def install(self, name, version, files):
        info = f"{name.replace('-', '_')}-{version}.dist-info"
        files = {**files, f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"}
        record = [f"{info}/RECORD,,"]
        for file, text in files.items():
            (self.site / file).parent.mkdir(parents=True, exist_ok=True)
            (self.site / file).write_text(text)
            digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
            record.append(f"{file},sha256={digest},{len(text.encode())}")
        (self.site / info / "RECORD").write_text("\n".join(record))

    def torch(self, cuda="13.0", error="No CUDA GPUs are available"):
        self.install("torch", "2.11.0", {"torch.py": TORCH.format(cuda=cuda, error=error)})

    def fa3(self, source="", module="flash_attn_interface.py"):
        self.install("flash_attn_3", "3.0.0", {module: source})

    def nvidia_smi(self, script):
        (self.path / "bin" / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (self.path / "bin" / "nvidia-smi").chmod(0o755)


@pytest.fixture
def stage(tmp_path, monkeypatch):
    stage = Stage(tmp_path / "a venv's name")
    # Without the machine's own programs, so that a real driver cannot change the findings.
    tools = stage.path / "bin"
    (tools / "uv").symlink_to(Path(sys.executable).with_name("uv"))
    for name in ("touch", "sleep"):
        (tools / name).symlink_to(f"/bin/{name}")
    monkeypatch.setenv("PATH", str(tools))
    return stage


def attn_doctor(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "attn", "doctor", *arguments], capture_output=True, text=True
    )


@pytest.mark.parametrize("module", ["flash_attn_interface.py", "flash_attn_3/flash_attn_interface.py"])
def test_a_healthy_environment_without_attn_or_a_gpu(doctor, stage, module):
    stage.fa3("print('chatter on stdout')", module)
    found = doctor(stage.path, "--require", "fa3,torch")
    assert (found.status, found.report["version"], found.report["ok"], found.kinds) == (0, 1, True, [])
    assert found.generation("fa3") == {
        "state": "usable",
        "version": "3.0.0",
        "cause": None,
        "launched": False,
    }


def test_require_judges_what_it_names_and_nothing_else(doctor, stage):
    stage.fa3()
    stage.install("flash-attn", "2.8.3", {"flash_attn/__init__.py": "raise OSError('no')"})
    assert doctor(stage.path).status == 1
    assert doctor(stage.path, "--require", "FA3").status == 0
    found = doctor(stage.path, "--require", "fa4", "--require", "gpu", "--require", "fa2")
    assert found.status == 1
    assert found.report["unmet"] == {"fa4": "absent", "gpu": "absent", "fa2": "broken: OSError: no"}


@pytest.mark.parametrize(
    ("source", "kind", "cause"),
    [
        (SEGFAULT, "import-crash", "killed by signal 11"),
        ("import os; print('giving up', flush=True); os._exit(0)", "import-crash", "no answer: giving up"),
        ("raise SystemExit(0)", "import-error", "SystemExit"),
        ("raise ImportError('_C.so: undefined symbol: _ZN3c10')", "wrong-build", "undefined symbol: _ZN3c10"),
        ("import flash_attn_3_cuda", "no-extension", "flash_attn_3_cuda"),
        ("import einops", "import-error", "einops"),
        (r"raise OSError('\x1b[31mred \udcff')", "import-error", r"OSError: \x1b[31mred \udcff"),
    ],
)
def test_a_failed_import_is_named_and_the_others_are_still_examined(doctor, stage, source, kind, cause):
    stage.fa3(source)
    stage.install("flash-attn-4", "4.0.0b43", {"flash_attn/cute/interface.py": ""})
    found = doctor(stage.path)
    assert (found.status, found.kinds) == (1, [kind])
    assert cause in found.generation("fa3")["cause"]
    assert "flash-attn-3==3.0.0" in found.finding(kind)["repair"][-1]
    assert found.generation("fa4")["state"] == "usable"


def test_a_hang_is_located_and_leaves_no_process(doctor, stage, tmp_path):
    lock = tmp_path / "held by the child"
    stage.fa3(
        f"import fcntl, os, time\nfile = open({str(lock)!r}, 'w')\nfcntl.flock(file, fcntl.LOCK_EX)\n"
        "os.fork()\ntime.sleep(600)\n"
    )
    found = doctor(stage.path, "--timeout", "5")
    assert (found.status, found.kinds) == (1, ["import-hang"])
    assert found.generation("fa3")["cause"].endswith("flash_attn_interface.py:5")
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_torch_that_crashes(doctor, stage):
    stage.install("torch", "2.11.0", {"torch.py": SEGFAULT})
    stage.fa3()
    found = doctor(stage.path)
    assert (found.status, found.kinds, found.report["torch"]["state"]) == (1, ["torch"], "broken")
    assert found.generation("fa3")["cause"] == "torch is broken"


def test_a_kernel_that_imports_and_fails_on_the_gpu(doctor, stage):
    gpu = "SimpleNamespace(name='H100', major=9, minor=0)"
    cuda = f"SimpleNamespace(init=int, device_count=lambda: 1, get_device_properties=lambda _: {gpu})"
    randn = "def randn(*shape):\n    import os; os.abort()"
    stage.install(
        "torch", "2.11.0", {"torch.py": f"{TORCH.format(cuda='13.0', error='')}cuda = {cuda}\n{randn}"}
    )
    stage.fa3("flash_attn_func = None")
    found = doctor(stage.path, "--require", "fa3")
    assert (found.status, found.kinds) == (1, ["launch-failed"])
    assert found.report["gpus"] == [{"name": "H100", "capability": [9, 0]}]
    assert "fails its first call on H100: killed by signal 6" in found.finding("launch-failed")["message"]


@pytest.mark.parametrize(
    ("script", "torch", "visible", "kind", "words"),
    [
        (
            "echo 535.54",
            {"error": "The NVIDIA driver is too old"},
            "0",
            "driver",
            "CUDA 13.0, and cannot use 535.54",
        ),
        ("echo 580.10", {"cuda": None}, "0", "torch-without-cuda", "built without CUDA"),
        ("echo 580.10", {}, "", "hidden-gpu", "CUDA_VISIBLE_DEVICES=''"),
        ("echo Driver/library version mismatch; exit 18", {}, "0", "driver", "version mismatch"),
    ],
)
def test_why_torch_sees_no_gpu(doctor, stage, monkeypatch, script, torch, visible, kind, words):
    stage.nvidia_smi(script)
    stage.torch(**torch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = doctor(stage.path)
    assert found.kinds == [kind]
    assert words in found.finding(kind)["message"]


def test_a_stray_utils_is_a_warning_until_it_hides_the_projects_own(doctor, stage):
    stage.install("careless", "1.0", {"utils/__init__.py": ""})
    harmless = doctor(stage.path)
    assert (harmless.status, harmless.kinds) == (0, ["shadowed-utils"])

    Path("utils").mkdir()
    Path("utils/helper.py").write_text("")
    uses_the_helper = [stage.path / "bin" / "python", "-c", "import utils.helper"]
    assert subprocess.run(uses_the_helper).returncode == 1
    found = doctor(stage.path)
    assert found.status == 1
    assert "careless 1.0 installs a top-level `utils`" in found.finding("shadowed-utils")["message"]
    found.repair("shadowed-utils")
    assert subprocess.run(uses_the_helper).returncode == 0

    harmless.repair("shadowed-utils")
    assert doctor(stage.path).kinds == []


def test_shared_files_matter_only_when_they_differ(doctor, stage):
    stage.install("one", "1", {"space/__init__.py": "", "clash.py": "ONE = 1"})
    stage.install("two", "2", {"space/__init__.py": "", "clash.py": "TWO = 2"})
    found = doctor(stage.path)
    assert (found.status, found.finding("shared-files")["files"]) == (0, [str(stage.site / "clash.py")])


def test_the_repair_of_a_clash_keeps_the_required_generation(doctor, stage):
    stage.install("flash-attn-4", "4.0.0b43", {"flash_attn/cute/interface.py": "FOUR = 4"})
    stage.install(
        "flash-attn", "2.8.3", {"flash_attn/cute/interface.py": "", "flash_attn/flash_attn_interface.py": ""}
    )
    found = doctor(stage.path, "--require", "fa2")
    assert found.finding("shared-files")["repair"][-1].endswith(" flash-attn==2.8.3")
    assert found.generation("fa4")["state"] == "broken"  # though what stands in its place imports


@pytest.mark.parametrize(("kept", "void"), [("fa4", "no-extension"), ("fa2", "incompatible-versions")])
def test_no_repair_brings_back_what_the_repair_of_a_clash_removes(doctor, stage, kept, void):
    stage.install("nvidia-cutlass-dsl", "4.9.0", {})
    stage.install("flash-attn-4", "4.0.0b11", {"flash_attn/cute/interface.py": "FOUR = 4"})
    hollow = {"flash_attn/cute/interface.py": "", "flash_attn/__init__.py": "import flash_attn_2_cuda"}
    stage.install("flash-attn", "2.8.3", hollow)
    found = doctor(stage.path, "--require", kept)
    assert found.kinds == ["shared-files", "incompatible-versions", "no-extension"]
    assert [finding["kind"] for finding in found.report["findings"] if not finding["repair"]] == [void]
    assert "The repair of the shared files removes" in found.finding(void)["message"]


def test_a_half_written_record_of_origin_does_not_end_the_examination(doctor, stage):
    stage.fa3()
    (stage.site / "flash_attn_3-3.0.0.dist-info" / "direct_url.json").write_text('{"url": "fi')
    assert doctor(stage.path, "--require", "fa3").status == 0


def test_an_edited_file_and_a_half_upgraded_dsl(doctor, stage):
    stage.fa3("ONE = 1")
    (stage.site / "flash_attn_interface.py").write_text("ONE = 2")
    stage.install("nvidia-cutlass-dsl", "4.9.0", {})
    stage.install("nvidia-cutlass-dsl-libs-cu13", "4.6.0", {})
    found = doctor(stage.path)
    assert found.kinds == ["changed-files", "mixed-dsl"]
    uninstall, install = found.finding("mixed-dsl")["repair"]
    assert uninstall.endswith(" nvidia-cutlass-dsl-libs-cu13")
    assert install.endswith(" 'nvidia-cutlass-dsl[cu13]==4.9.0'")


def dsl_in_parts(stage):
    """As before 4.6: the part for CUDA 13 has the base's paths with other contents, here of the same size."""
    stage.install("flash-attn-4", "4.0.0b18", {"flash_attn/cute/interface.py": ""})
    stage.install("nvidia-cutlass-dsl", "4.5.2", {})
    stage.install("apache-tvm-ffi", "0.1.16", {"tvm_ffi/core.so": "core"})
    for part in ("base", "cu13"):
        files = {"dsl/ops.py": part, "dsl/ir.so": part, "dsl/alike.so": "both"}
        stage.install(f"nvidia-cutlass-dsl-libs-{part}", "4.5.2", files)


def test_the_dsls_part_for_cuda_13_may_overwrite_its_base(doctor, stage):
    dsl_in_parts(stage)
    found = doctor(stage.path, "--require", "fa4")
    assert (found.status, found.kinds) == (0, [])


@pytest.mark.parametrize(
    ("file", "kind", "reinstalled"),
    [
        ("dsl/ops.py", "shared-files", "nvidia-cutlass-dsl-libs-cu13==4.5.2"),
        ("dsl/ir.so", "shared-files", "nvidia-cutlass-dsl-libs-cu13==4.5.2"),
        ("dsl/alike.so", "changed-files", "nvidia-cutlass-dsl-libs-cu13==4.5.2"),
        ("tvm_ffi/core.so", "changed-files", "apache-tvm-ffi==0.1.16"),
    ],
)
def test_a_replaced_file_of_its_stack_breaks_fa4_although_it_imports(doctor, stage, file, kind, reinstalled):
    dsl_in_parts(stage)
    (stage.site / file).write_text("base")
    found = doctor(stage.path, "--require", "fa4")
    assert (found.status, found.generation("fa4")["state"], set(found.kinds)) == (1, "broken", {kind})
    last = found.report["findings"][-1]
    assert (last["severity"], last["files"]) == ("error", [str(stage.site / file)])
    assert last["repair"][-1].endswith(f" {reinstalled}")


def test_a_stranger_that_overwrites_the_dsl_breaks_fa4(doctor, stage):
    dsl_in_parts(stage)
    stage.install("stranger", "1", {"tvm_ffi/core.so": "mine"})
    found = doctor(stage.path)
    assert (found.status, found.kinds) == (1, ["shared-files"])
    assert "those of apache-tvm-ffi 0.1.16" in found.generation("fa4")["cause"]


def test_no_secret_reaches_the_report(doctor, stage, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    stage.fa3("import os\nraise OSError(f'refused {os.environ[\"HF_TOKEN\"]}')")
    with (stage.site / "flash_attn_interface.py").open("a") as file:  # so that it is to be reinstalled
        file.write("\n")
    origin = {"url": "https://me:hunter2@wheels.invalid/fa3.whl?token=abc123"}
    (stage.site / "flash_attn_3-3.0.0.dist-info" / "direct_url.json").write_text(json.dumps(origin))
    for form in ((), ("--json",)):
        done = attn_doctor("--python", stage.path, "--require", "fa3", *form)
        assert "OSError: refused ****" in done.stderr
        assert "https://****@wheels.invalid/fa3.whl?token=****" in done.stdout
        assert not any(secret in done.stdout + done.stderr for secret in ("hf_abc", "hunter2", "abc123"))


def test_the_text_shows_causes_as_they_are_and_commands_on_one_line(doctor, stage):
    stage.install("pip", "25.0", {})
    stage.fa3("raise OSError('[bold]:smile:[/red]')")
    done = attn_doctor("--python", stage.path)
    assert done.returncode == 1
    assert "does not import: OSError: [bold]:smile:[/red]" in done.stdout
    (command,) = doctor(stage.path).finding("import-error")["repair"]
    assert " -m pip install " in command
    assert f"  {command}" in done.stdout.splitlines()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--python", "/no/such/python"], "neither an interpreter nor a venv"),
        (["--python", "/bin/true"], "could not list its packages"),
        (["--require", "fa5"], "expected one of fa2, fa3, fa4"),
        (["--timeout", "nan"], "expected a number above 0"),
    ],
)
def test_bad_arguments(arguments, words):
    done = attn_doctor(*arguments)
    assert done.returncode == 2
    assert words in done.stderr
    assert "Traceback" not in done.stderr


def test_the_doctors_own_process_never_imports_torch(stage):
    script = (
        "import runpy, sys\ntry:\n    runpy.run_module('attn', run_name='__main__')\n"
        "finally:\n    assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, "doctor", "--python", stage.path], check=True)
