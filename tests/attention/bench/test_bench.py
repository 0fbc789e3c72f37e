import os
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest
import torch

from attn import cli
from attn.backends import BACKENDS
from attn.backends.base import Status
from attn.bench import direct, imports, measure, ratios, report, shapes, tune
from attn.bench.records import Case, Machine, Outcome, Results, Settings, Trial
from attn.bench.supervisor import CannotRun, Progress, Step, supervise
from attn.selection import rankings

pytestmark = pytest.mark.usefixtures("recwarn")  # puts back the handler of warnings, which measuring replaces
SMALL = "name=small,batch=2,length=16,heads=4,kv_heads=2,dim=16,causal=true"


def measured(text, crashes=()):
    progress = Progress(crashes=dict(crashes))
    settings = Settings([Trial(shapes.parse(text), training=True)], "cpu", 2, tunes=False, compares=True)
    measure.measure(settings, progress, lambda message: None)
    (case,) = progress.cases.values()
    return case


def test_the_command_writes_results_tables_and_a_chart_without_torch_in_its_own_process(tmp_path):
    script = (
        "import sys, attn.cli; attn.bench.imports._PROCESSES = 1; "
        "status = attn.cli.main(); assert 'torch' not in sys.modules; sys.exit(status)"
    )
    arguments = ["bench", "--device=cpu", "--rounds=2", f"--shape={SMALL}", f"--output={tmp_path / 'run'}"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = rankings.read(tmp_path / "run.json", Results)
    assert [case.shape for case in results.cases[::2]] == ["small", "tiny-dense", "tiny-packed"]
    assert set(results.cases[1].times) == {"attn", "attn:sdpa", "sdpa", "torch"}
    assert results.imports.attention < results.imports.torch
    assert "small" in "".join(ElementTree.parse(tmp_path / "run.svg").getroot().itertext())
    assert (tmp_path / "run.md").read_text() == report.markdown([results])
    assert "6/6 tiny-packed, forward and backward" in done.stderr


def test_a_killed_run_keeps_its_results_and_leaves_no_process(tmp_path):
    script = (
        "import time, attn.cli, attn.bench.measure as m; case = m._Run.case\n"
        "def hang(run, trial):\n"
        "    return time.sleep(90) if trial.training else case(run, trial)\n"
        "m._Run.case = hang; attn.cli.main()"
    )
    arguments = ["bench", "--device=cpu", "--rounds=2", f"--shape={SMALL}", "--note=kept", "--output=run"]
    command = [sys.executable, "-c", script, *arguments]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as process:
        while process.poll() is None and not (tmp_path / "run.json").exists():
            time.sleep(0.05)
        process.kill()
        process.communicate(timeout=30)  # the pipe stays open for as long as the measuring process lives
    results = rankings.read(tmp_path / "run.json", Results)
    assert ([case.name for case in results.cases], results.notes) == (["small, forward"], ["kept"])
    assert results.failures == ["stopped early: killed in small, forward and backward"]


def test_runs_are_joined_in_one_chart(tmp_path):
    files = []
    for name, microseconds in (("fa2", 4), ("fa3", 2)):
        outcomes = {"attn": Outcome(microseconds), name: Outcome(8), "cudnn": Outcome(5)}
        cases = [Case("a", True, False, 1e9, outcomes=outcomes)]
        files.append(tmp_path / f"{name}.json")
        tune.store(files[-1], Results(1, "attn bench", 9, Machine("H100", 90, {name: "1"}), cases=cases))
    assert cli.main(["bench", f"--output={tmp_path / 'all'}", "--report", *map(str, files)]) == 0
    words = [text.strip() for text in ElementTree.parse(tmp_path / "all.svg").getroot().itertext()]
    assert {"attn with fa2", "attn with fa3", "fa2 directly", "fa3 directly", "cuDNN"} <= set(words)
    assert [words.count(teraflops) for teraflops in ("250", "500", "125", "200")] == [1, 1, 2, 1]


@pytest.mark.parametrize(
    "fields", ["length=24,causal=true,window=5", "packed=9+0+20,causal=true", "length=3,keys=20,causal=true"]
)
def test_attn_agrees_with_the_check_where_pytorch_has_no_direct_call(fields):
    case = measured(f"{fields},heads=2,dim=16")
    assert set(case.times) == {"attn", "attn:sdpa"}
    assert case.outcomes["torch"].declined


def test_a_wrong_result_is_reported_and_not_timed(monkeypatch):
    right = direct.sdpa
    monkeypatch.setattr(direct, "sdpa", lambda *qkv, causal, grouped: right(*qkv, False, grouped))
    case = measured(SMALL)
    assert "out has a relative error" in case.outcomes["torch"].failed
    assert set(case.times) == {"attn", "attn:sdpa"}


def test_a_broken_install_is_a_failure_and_not_left_out(monkeypatch):
    monkeypatch.setattr(BACKENDS["sdpa"], "status", Status(False, "1", "installed but broken"))
    run = Results(1, "attn bench", 2, Machine("H100", 90, {}), cases=[measured(SMALL)])
    assert run.failures == [
        f"small, forward and backward: {name}: BackendError: installed but broken"
        for name in ("attn:sdpa", "sdpa")
    ]
    with pytest.raises(ValueError, match=r"without failures.* installed but broken"):
        tune.preferences([run])


def test_the_report_says_why_a_contender_is_absent():
    outcomes = {"attn": Outcome(1), "fa3": Outcome(declined="not in this build")}
    cases = [Case(shape, training, False, 1, outcomes=outcomes) for shape in "ab" for training in (0, 1)]
    run = Results(1, "attn bench", 2, Machine("H100", 90, {}), cases=cases)
    assert "| fa3 | not in this build | a, b |" in report.markdown([run])


def test_a_hung_step_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "measure", hang_in_one_contender)
    monkeypatch.setattr(imports, "measure", lambda: None)
    assert cli.main(["bench", "--device=cpu", "--step-timeout=2", f"--output={tmp_path / 'run'}"]) == 1
    assert rankings.read(tmp_path / "run.json", Results).failures == ["a: fa4: no answer in 2 s"]


def hang_in_one_contender(settings, progress, send):
    send(Machine("CPU", None, {}))
    if not progress.crashes:
        send(Step("a", "fa4"))
        time.sleep(90)
    send(Case("b", False, False, 1, outcomes={"attn": Outcome(1)}))


def test_a_contender_that_crashed_is_not_run_again():
    case = measured(SMALL, {Step("small, forward and backward", "torch"): "it died"})
    assert case.outcomes["torch"].failed == "it died"
    assert set(case.times) == {"attn", "attn:sdpa", "sdpa"}


def test_a_killed_process_loses_only_its_step():
    def work(progress, send):
        for name in "abc":
            if f"{name}, forward" not in progress.cases and Step(name) not in progress.crashes:
                send(Step(name))
                if name == "b":
                    os.kill(os.getpid(), signal.SIGKILL)
                send(Case(name, False, False, 1))

    progress, steps = Progress(), []
    supervise(work, progress, steps.append)
    assert [case.shape for case in progress.cases.values()] == ["a", "c"]
    assert progress.crashes == {Step("b"): "the process died: Killed"}
    assert steps == [Step(name) for name in "abc"]


def test_a_failure_outside_any_step_ends_the_run():
    with pytest.raises(CannotRun, match="ZeroDivisionError"):
        supervise(lambda progress, send: 1 / 0, Progress(), print)


def test_the_figures():
    def case(shape, on_host=False, **times):
        outcomes = {
            name: Outcome(time, peak_bytes=103 if name == "attn" else 100) for name, time in times.items()
        }
        return Case(shape, True, on_host, 1, chosen="fa3", outcomes=outcomes)

    cases = [
        case("a|b", attn=10, fa3=9, cudnn=20, sdpa=20),
        case("c", attn=10, fa3=16, sdpa=80),
        case("tiny", on_host=True, attn=58, fa3=50, sdpa=30),
    ]
    run = Results(1, "attn bench", 9, Machine("H100", 90, {}), cases=cases)
    assert [value for _, value in ratios.figures(run)] == [
        "1.111 (a|b, forward and backward)",
        "4.000",
        "1.030 (c, forward and backward)",
        "8.0 µs (fa3, against fa3 directly)",
    ]
    assert r"| a\|b, forward and backward |" in report.markdown([run])


def test_a_ratio_is_taken_within_rounds():
    outcomes = {"attn": Outcome(30, rounds=[10, 20, 30, 40, 50]), "sdpa": Outcome(40, rounds=[20, 40, 60])}
    assert ratios.speed(Case("a", True, False, 1, outcomes=outcomes), "sdpa") == 2


def test_tuning_saves_each_case_before_it_is_compared(tuning_file):
    progress, trial = Progress(), Trial(shapes.parse(SMALL), training=False, small=True)
    measure.measure(Settings([trial], "cpu", 9, tunes=True, compares=True), progress, lambda message: None)
    (profile,) = rankings.read(tuning_file, rankings.TuningFile).profiles
    assert [each.relative_times for each in profile.measurements] == [{"sdpa": 1}]
    rounds = {name: len(each.rounds) for name, each in progress.cases[trial.name].outcomes.items()}
    assert rounds["attn"] == 9
    assert rounds["torch"] in (7, 9)


def test_flops_count_the_visible_scores():
    shape = shapes.parse("length=6,keys=9,heads=1,dim=1,causal=true,window=5")
    assert shape.flops(training=False) == 4 * torch.ones(6, 9).tril(3).triu(-1).sum()


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--shape=causal", "causal-8k"),
        ("--shape=length=0", "length"),
        ("--shape=lenght=4", "lenght"),
        ("--shape=heads=3,kv_heads=2", "divide"),
        ("--shape=packed=4+4,batch=2", "packed"),
        ("--loop=decode", "decoding"),
        ("--rounds=1", "from 2 up"),
    ],
)
def test_a_bad_argument_is_named(capsys, argument, cause):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bench", argument])
    assert cause in capsys.readouterr().err.splitlines()[-1]
