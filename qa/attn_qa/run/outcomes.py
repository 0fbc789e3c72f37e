"""How tests ended, in each session of pytest, from the events that its plugin wrote."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from attn_qa.model.result import Failure, Split


@dataclass
class Outcomes:
    collected: set[str] = field(default_factory=set)
    started: set[str] = field(default_factory=set)
    ended: set[str] = field(default_factory=set)
    succeeded: set[str] = field(default_factory=set)
    failures: dict[str, Failure] = field(default_factory=dict)
    skipped: set[str] = field(default_factory=set)
    xfailed: set[str] = field(default_factory=set)
    deselected: set[str] = field(default_factory=set)
    # By reason. A test that passed is here too if one of its subtests was skipped.
    left_out: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    deselection_reasons: set[str] = field(default_factory=set)
    test_of: dict[str, str] = field(default_factory=dict)  # By attempt.
    failed_attempts: dict[str, bool] = field(default_factory=dict)  # With whether that was expected.
    required: dict[str, list[str]] = field(
        default_factory=dict
    )  # The kernels in each test's `calls` markers.
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    shard: tuple[str, int] | None = None  # The whole collection's hash and size.
    splits: set[Split] = field(default_factory=set)
    settings_files: set[str] = field(default_factory=set)
    module_files: set[str] = field(default_factory=set)
    junit_path: str | None = None
    exit_reason: str | None = None
    test_files: set[str] = field(default_factory=set)
    testing: bool = False  # Whether it got as far as looking for tests.
    root: str = ""  # The folder that its tests' ids start from.
    arguments: tuple[str, ...] = ()
    named: tuple[str, ...] = ()  # The arguments that name tests.
    paths: tuple[str, ...] = ()  # Where it looked for tests.
    status: int | None = None  # pytest's exit status. None if it did not finish.
    rerun: set[str] = field(default_factory=set)
    _subtests: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    @property
    def _not_passed(self) -> set[str]:
        return {*self.failures, *self.skipped, *self.xfailed}

    @property
    def passed(self) -> set[str]:
        return (self.succeeded & self.ended) - self._not_passed

    @property
    def flaky(self) -> set[str]:
        """A test that failed and was then skipped is flaky too."""
        unexpected = (attempt for attempt, expected in self.failed_attempts.items() if not expected)
        failed_once = self.rerun | {
            self.test_of[attempt] for attempt in unexpected if attempt in self.test_of
        }
        return failed_once & (self.passed | self.skipped) - self.failures.keys()

    @property
    def without_outcome(self) -> set[str]:
        return self.collected - self.passed - self._not_passed

    @property
    def running(self) -> list[str]:
        """The tests under way when pytest ended."""
        return sorted(self.started - self.ended - set(self.failures))

    def add(self, kind: str, event: dict[str, Any]) -> None:
        match kind:
            case "collected":
                self.collected.update(event["tests"])
                self.test_files.update(event["files"])
            case "deselected":
                self.deselected.update(event["tests"])
                self.left_out[event["reason"]].update(event["tests"])
                self.deselection_reasons.add(event["reason"])
            case "started":
                self.started.add(event["test"])
            case "attempt":
                self.test_of[event["attempt"]] = event["test"]
            case "attempt failed":
                self.failed_attempts[event["attempt"]] = event["expected"]
            case "requires":
                self.required[event["test"]] = event["kernels"]
            case "report":
                self._add_report(event)
            case "shard":
                self.shard = event["collection"], event["collected"]
            case "split":
                self.splits.add(Split.model_validate(event))
            case "files":
                self.settings_files.update(event["settings"])
                self.module_files.update(event["modules"])
            case "junit":
                self.junit_path = event["path"]
            case "exit":
                self.exit_reason = event["reason"]
            case "testing":
                self.testing = True
                self.root, self.named = event["root"], tuple(event["named"])
                self.arguments, self.paths = tuple(event["arguments"]), tuple(event["paths"])
            case "finished":
                self.status = event["status"]

    def _add_report(self, report: dict[str, Any]) -> None:
        test, phase, outcome = report["test"], report["phase"], report["outcome"]
        if "reason" in report:
            self.left_out[report["reason"]].add(test)
        if phase == "subtest":
            self._subtests[test][outcome] += 1
            if outcome != "failed":
                return
        elif phase != "collect":
            self.seconds[test] += report["seconds"]
        if phase == "teardown":
            self.ended.add(test)
        if phase == "call" and outcome in ("passed", "skipped") and (subtests := self._subtests.get(test)):
            # It is its subtests that say whether anything was tested.
            if subtests["passed"] and (outcome == "passed" or subtests["skipped"]):
                outcome = "passed"
            elif not subtests["failed"]:
                outcome = "skipped" if subtests["skipped"] else "xfailed"
        match outcome:
            case "passed":
                self.succeeded.update([test] if phase == "call" else [])
            case "failed":
                self.failures.setdefault(test, Failure.model_validate(report))
            case "skipped":
                self.skipped.add(test)
            case "xfailed":
                self.xfailed.add(test)
            case _:  # A plugin's own word, such as "rerun".
                self.rerun.add(test)


class Sessions:
    """Each time that pytest ran in one step. A command may run it any number of times."""

    def __init__(self) -> None:
        self._by_name: dict[str, Outcomes] = defaultdict(Outcomes)
        self._by_attempt: dict[str, Outcomes] = {}

    def __iter__(self) -> Iterator[Outcomes]:
        return iter(self._by_name.values())

    def add(self, kind: str, event: dict[str, Any]) -> None:
        if name := event.get("session"):
            self._by_name[name].add(kind, event)
            if kind == "attempt":
                self._by_attempt[event["attempt"]] = self._by_name[name]

    def of(self, attempt: str | None) -> Outcomes | None:
        return self._by_attempt.get(attempt or "")

    def together(self) -> Outcomes:
        """A test counts once, however often it ran. A failure or a crash in any session stands."""
        whole = Outcomes(testing=any(each.testing for each in self))
        for each in self:
            for name, value in vars(each).items():
                if isinstance(value, set):
                    getattr(whole, name).update(value)
            for reason, tests in each.left_out.items():
                whole.left_out[reason] |= tests
            for test, seconds in each.seconds.items():
                whole.seconds[test] += seconds
            whole.failures |= each.failures
            whole.rerun |= each.flaky
            whole.root = whole.root or each.root
            whole.shard = whole.shard or each.shard
        passed = {test for each in self for test in each.passed}
        whole.skipped -= passed
        whole.xfailed -= passed
        # A script may divide the tests among several sessions.
        ran = {name for test in whole.ended for name in (test, test.partition("::")[0])}
        whole.deselected -= ran
        for reason in whole.deselection_reasons:
            if tests := whole.left_out.pop(reason) - ran:
                whole.left_out[reason] = tests
        whole.ended -= {test for each in self for test in each.running}
        return whole
