"""`attn-qa compare` and the canary, on real venvs with a scripted replay. `../witness` has the real one."""

import json
import os
import venv
from xml.etree import ElementTree

import pytest
import tiny_wheels
import yaml
from tiny_project import TinyProject

from attn_qa.compare import pythons, targets, worker
from attn_qa.matrix import load
from attn_qa.run.hardware import Device, Machine

# From torch 3 on, a call takes 20% longer.
SERVER = """
import json, os, socket, sys, time, torch
seconds = 0.0012 if int(torch.__version__) >= 3 else 0.001
channel = socket.socket(fileno=int(sys.argv[1]))
for line in channel.makefile("rb"):
    request, given = json.loads(line)
    answer = {"seconds": seconds} if request in ("load", "time") else {}
    if request == "prepare":
        answer = {"kernel": "flash", "estimate": seconds, "errors": {"out": 0.002}, "peak_bytes": 2**21}
        if given["call"]["softcap"]:
            exec(os.environ.get("ON_SOFTCAP", ""))
    channel.sendall(json.dumps(answer).encode() + b"\\n")
"""
CALL = {"device": "cpu", "dtype": "bfloat16", "layout": "dense", "heads": 2, "kv_heads": 2, "dim": 8}
CALL |= {"value_dim": 8, "batch": 1, "queries": [8], "keys": [8], "kernel": "flash", "forward": 10}


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = TinyProject(tmp_path, monkeypatch)
    monkeypatch.setattr(worker, "SERVER", SERVER)
    project.write(
        "calls.json", json.dumps({"version": 1, "calls": [CALL, CALL | {"softcap": 5, "forward": 30}]})
    )
    project.wheel("torch", "1")
    return project


def test_variants_stand_side_by_side_and_a_slower_one_fails(project):
    project.wheel("torch", "2")
    project.wheel("torch", "3")
    project.configure(vary={"torch": ["1", "2", "3"]})
    project.lock("torch")
    project.succeeds("compare", "calls.json", "--output", "out/all")
    page = (project.root / "out/all.md").read_text()
    assert "40 calls, 2 distinct, all replayed" in page
    assert "| main.torch-3 | flash | 100% | 2.0e-03 | 48 ms | 1.20 ± 0.00 | 2 MiB | 1.2 ms" in page
    assert {"main.torch-2", "1.20"} <= set(
        ElementTree.parse(project.root / "out/all.svg").getroot().itertext()
    )
    output = project.fails("compare", "calls.json", "--against", "main.torch-1")
    assert "main.torch-2 against main.torch-1: passed" in output
    assert "main.torch-3 against main.torch-1: regressed: time 1.200" in output
    verdicts = json.loads((project.root / "attn-compare.json").read_text())["verdicts"]
    assert [each["status"] for each in verdicts] == ["passed", "regressed"]
    project.succeeds("compare", "calls.json", "--against=main.torch-1", "-e=main.torch-3", "--time-margin=25")


@pytest.mark.parametrize(
    ("behaviour", "status", "note"),
    [
        (
            "answer = {'not_served': 'no <softcap>'}",
            0,
            "cannot serve 30 calls: no <softcap> (such as dense 1 x 8",
        ),
        (
            "sys.exit('CUDA error: it broke')",
            1,
            "fails on 30 calls: its process ended (exit status 1): CUDA error",
        ),
        ("time.sleep(60)", 1, "fails on 30 calls: no answer in 2 s"),
    ],
)
def test_a_call_that_is_refused_or_ends_the_process_costs_only_itself(project, behaviour, status, note):
    project.configure(variables={"ON_SOFTCAP": behaviour})
    project.lock("torch")
    found, output = project.command("compare", "calls.json", "--timeout", 2 if "sleep" in behaviour else 60)
    assert (found, note in output, "25.0%" in output) == (status, True, True), output


def test_bad_input_is_named(project):
    project.lock("torch")
    assert "did you mean main" in project.fails("compare", "calls.json", "--against", "mian")
    assert "--against needs another" in project.fails("compare", "calls.json", "--against", "main")
    assert "overwrite the recording" in project.fails("compare", "calls.json", "--output", "calls")
    project.set(CUDA_VISIBLE_DEVICES="")
    for content, cause in (
        ({"version": 2}, "its format is version 2"),
        ({"version": 1, "calls": []}, "holds no call"),
        ({"version": 1, "calls": [CALL | {"heads": 3}]}, "calls.0: Value error, kv_heads must divide heads"),
        ({"version": 1, "calls": [CALL | {"device": "cuda"}]}, "--device cpu"),
    ):
        project.write("calls.json", json.dumps(content))
        assert cause in project.fails("compare", "calls.json")


def test_environments_are_left_out_where_their_suites_cannot_run(project):
    document = yaml.safe_load((project.root / "matrix.yaml").read_text())
    document["architectures"] |= {"hopper": {"capability": "==9.0"}, "blackwell": {"capability": "==10.0"}}
    suite = document["suites"]["suite"]
    changes = {"hopper": {"gpus": 8}, "blackwell": {}, "idle": {"launches_nothing": True}, "unused": None}
    for name, change in changes.items():
        document["environments"][name] = {"generation": "fa4"}
        if change is not None:
            architecture = name if name in document["architectures"] else "cpu"
            document["suites"][name] = suite | {
                "environment": name,
                "architectures": [architecture],
                **change,
            }
    matrix = load(project.write("matrix.yaml", yaml.safe_dump(document)))
    gpu = Device("0", "GPU-0", "H100", "9.0")
    assert {name: targets.obstacle(matrix, name, targets.Host(Machine((gpu,)), gpu)) for name in changes} == {
        "hopper": None,
        "blackwell": "no suite runs it on H100",
        "idle": "no suite launches a kernel there",
        "unused": None,
    }


def test_the_canary_names_the_release_that_slows_a_workload(project, tmp_path):
    for wheel in tiny_wheels.pytest_wheelhouse(tmp_path / "pytest").iterdir():
        os.link(wheel, project.wheels / wheel.name)
    project.lock("pytest", "torch")
    for version in "234":
        project.wheel("torch", version)
    output = project.fails("canary", "suite", "--workload", "calls.json")
    assert (
        "First bad version: torch 3 (last good: 2)\n  on the workload, against the lock: regressed: time 1.2"
        in output
    )


def existing_python(folder, **versions):
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    for name, version in versions.items():
        (site / f"{name}.py").write_text(f"__version__ = {version!r}")
        (about := site / f"{name}-{version}.dist-info").mkdir()
        (about / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return folder / "bin" / "python"


def test_existing_pythons_need_no_matrix(project, tmp_path):
    (project.root / "matrix.yaml").unlink()
    old = existing_python(tmp_path / "old one" / ".venv", torch="2")
    new = existing_python(tmp_path / "new", torch="3").parents[1]
    both = ("compare", "calls.json", "--python", old, "--python", new)
    project.succeeds(*both)
    assert "| new | flash | 100% | 2.0e-03 | 48 ms | 1.20" in (project.root / "attn-compare.md").read_text()
    for against in (old, "old_one"):
        assert "new against old_one: regressed" in project.fails(*both, "--against", against)
    assert "is not found" in project.fails(*both, "--python", tmp_path / "absent")
    assert "has no torch" in project.fails(*both, "--python", existing_python(tmp_path / "bare"))
    assert (project.root / "attn-compare.md").exists()


def test_an_existing_python_stands_beside_an_environment_of_the_same_name(project, tmp_path):
    project.lock("torch")
    python = existing_python(tmp_path / "elsewhere" / "main", torch="3")
    output = project.fails("compare", "calls.json", "-e", "main", "--python", python, "--against", "main")
    assert "main-2 against main: regressed" in output


def test_each_generation_of_an_existing_python_is_a_side(project, tmp_path):
    python = str(existing_python(tmp_path / "image", torch="2", flash_attn="2.8.3", flash_attn_3="3.0.0"))
    gpu = Device("0", "GPU-0", "H100", "9.0")
    found = pythons.targets(project.matrix, [python], targets.Host(Machine((gpu,)), gpu), ())[python]
    assert [(each.label, each.generation) for each in found] == [("image.fa2", "fa2"), ("image.fa3", "fa3")]
