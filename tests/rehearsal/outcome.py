"""What a rehearsal saw, and what the matrix would hold against it."""

import dataclasses

from attn_qa.model.skips import is_allowed


@dataclasses.dataclass
class Outcome:
    passed: dict = dataclasses.field(default_factory=dict)  # test: each (kernel, direction) that it called
    skipped: dict = dataclasses.field(default_factory=dict)  # test: reason
    failed: dict = dataclasses.field(default_factory=dict)  # test: report
    fa4_kernels: dict = dataclasses.field(default_factory=dict)  # kernel: a call that needs it

    def add(self, step, label):
        for name in ("passed", "skipped", "failed"):
            getattr(self, name).update({test + label: value for test, value in getattr(step, name).items()})
        self.fa4_kernels = step.fa4_kernels | self.fa4_kernels

    def calling(self, kernel):
        return {test for test, calls in self.passed.items() if any(name == kernel for name, _ in calls)}

    def objections(self, matrix, suite):
        for test, report in self.failed.items():
            yield f"{test} would fail:\n{report}"
        for test, reason in self.skipped.items():
            if not is_allowed(reason, suite.allowed_skips):
                yield f"{test} would be left out for a reason not in allowed_skips: {reason}"
        if len(self.passed) < suite.min_passed:
            yield f"{len(self.passed)} would pass, but min_passed is {suite.min_passed}"
        for kernel in matrix.witnessed_kernels(suite)[:1]:
            if (calling := len(self.calling(kernel))) < suite.min_calling:
                yield f"{calling} passing tests would call {kernel}, but min_calling is {suite.min_calling}"
        calls = set().union(*self.passed.values())
        for kernel in matrix.witnessed_kernels(suite):
            for direction in suite.directions:
                if (kernel, direction) not in calls:
                    yield f"no passing test would call {kernel} {direction}"
