"""Run one step of a GPU suite under pytest, in this process, as a GPU that is not there."""

import contextlib
import gc
import io
import os
import tempfile
from pathlib import Path

import hypothesis
import pytest
import torch

from rehearsal import fake_cuda, libraries
from rehearsal.outcome import Outcome

_EXAMPLES = 8  # for each property test


def play(gpu, generation, cut_down, root, variables, arguments):
    gc.freeze()  # Or each collection would walk, and so copy, all that was imported before the fork.
    os.chdir(root)
    os.environ.update(variables, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    torch.set_num_threads(1)
    recorder = _Recorder()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as output:
        os.environ["XDG_CACHE_HOME"] = folder  # This machine's own tuning must not steer selection.
        fake_cuda.install(gpu)
        libraries.install(gpu, generation, cut_down, Path(folder))
        from rehearsal import one_rank  # These read the suite's variables at import.
        from support import reference

        one_rank.install()
        reference.assert_matches = lambda *_, **__: None
        _limit_examples()
        quiet = ["-p", "no:cacheprovider", "-p", "no:logging", "--capture=no", "--tb=short"]
        status = pytest.main([*arguments, "-p", "xdist.plugin", "-n", "0", *quiet], [recorder])
    if status and not recorder.outcome.failed:
        recorder.outcome.failed["pytest"] = f"exit status {status}\n{output.getvalue()[-2000:]}"
    recorder.outcome.fa4_kernels = libraries.FA4_KERNELS
    return recorder.outcome


def _limit_examples():
    asked = hypothesis.settings.max_examples.fget
    type.__setattr__(hypothesis.settings, "max_examples", property(lambda self: min(asked(self), _EXAMPLES)))


class _Recorder:
    def __init__(self):
        self.outcome = Outcome()

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self, pyfuncitem):
        libraries.CALLS.clear()
        with contextlib.suppress(fake_cuda.NeedsGpu):
            yield
        called = {kernel for kernel, _ in libraries.CALLS}
        if missing := {name for mark in pyfuncitem.iter_markers("calls") for name in mark.args} - called:
            pytest.fail(f"it must call {', '.join(sorted(missing))}, and did not", pytrace=False)
        return True

    def pytest_runtest_logreport(self, report):
        if report.passed and report.when == "call":
            self.outcome.passed[report.nodeid] = frozenset(libraries.CALLS)
        self.pytest_collectreport(report)

    def pytest_collectreport(self, report):
        if report.failed:
            self.outcome.failed[report.nodeid] = report.longreprtext
        elif hasattr(report, "wasxfail"):
            self.outcome.skipped[report.nodeid] = f"xfail: {report.wasxfail}"
        elif report.skipped:
            self.outcome.skipped[report.nodeid] = report.longrepr[2].removeprefix("Skipped: ")

    def pytest_deselected(self, items):
        for item in items:
            option = item.config.option
            by = f" by -m {option.markexpr}" if option.markexpr else f" by -k {option.keyword}"
            self.outcome.skipped[item.nodeid] = "deselected" + by * bool(option.markexpr or option.keyword)
