"""What a worker says of one case, and what a search says in the end."""

from typing import Any, Literal

from pydantic import BaseModel, computed_field

from attn_qa import files

Status = Literal["right", "fault", "refused", "not judged", "no room", "error"]
REPORT = files.Kind("a report of `attn-qa fuzz`", files.json_with("seed", "searches"), None)


class Row(BaseModel):
    """The worst row of a wrong answer."""

    answer: str
    sequence: int
    position: int
    head: int
    error: float | None  # None if it is not finite.
    bound: float


class Fault(BaseModel):
    symptom: str  # One of a few, which docs/guides/fuzz.md lists.
    detail: str
    excess: float | None = None  # The error over its bound.
    row: Row | None = None
    check: str | None = None  # The source of a broken promise.


class Outcome(BaseModel):
    status: Status
    reason: str = ""
    fault: Fault | None = None
    seconds: dict[str, float] = {}  # By phase.
    ran: list[str] = []  # The kernels that were witnessed.
    holds_memory: bool = False  # So much that its process had better end.


class Finding(BaseModel):
    """The faults that have one cause, with the smallest case among them."""

    fault: Fault
    traits: list[str]  # What it needs.
    case: dict[str, Any]
    earlier: list[dict[str, Any]] = []  # Cases that the same process must run first.
    differences: list[str] = []  # Between those and the case.
    first_case: dict[str, Any]  # As it was drawn.
    found_after: float  # Seconds.
    count: int = 1
    repeats: bool = True  # Unless a new process was tried, and did not repeat it.
    cut_short: bool = False  # The time ran out before its cause was narrowed down.
    ran: list[str] = []
    known: str | None = None
    allowed: bool = False
    script: str | None = None

    @property
    def title(self) -> str:
        after = f", after a call that differs in {' and '.join(self.differences)}" if self.earlier else ""
        once = "" if self.repeats else ", which a new process did not repeat"
        needs = f" with {', '.join(self.traits)}" if self.traits and self.repeats else ""
        late = ", too late to narrow down" if self.cut_short else ""
        return f"{self.fault.symptom}{needs}{after}{once}{late}"


class Error(BaseModel):
    """A fault of attn-qa's own."""

    traceback: str
    case: dict[str, Any] | None = None
    count: int = 1


class Search(BaseModel):
    """Of one kernel."""

    kernel: str
    device: str = ""
    versions: dict[str, str] = {}
    unusable: str | None = None
    cases: dict[Status, int] = {}  # Those that were drawn, and not those that shrinking tried.
    backward: int = 0  # Among the right ones.
    reasons: dict[Status, dict[str, int]] = {}
    large: dict[str, dict[Status, int]] = {}  # The cases past a limit, by limit.
    ran: dict[str, int] = {}  # By kernel, the right cases in which it was witnessed.
    seconds: dict[str, float] = {}  # By phase, over all workers.
    findings: list[Finding] = []
    absent: list[str] = []  # Known faults whose case was right.
    untried: dict[str, str] = {}  # Those whose case had no verdict, with the reason.
    errors: list[Error] = []

    @property
    def judged(self) -> int:
        return self.cases.get("right", 0) + self.cases.get("fault", 0)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def problems(self) -> list[str]:
        if self.unusable:
            return [f"{self.kernel} cannot be searched: {self.unusable}"]
        found = [
            f"{self.kernel}: {each.title}" + (f" (known as {each.known})" if each.known else "")
            for each in self.findings
            if not each.allowed
        ]
        found += [
            f"{self.kernel}: attn-qa itself failed: {each.traceback.splitlines()[-1]}" for each in self.errors
        ]
        return found + ([] if self.judged else [f"{self.kernel}: no call was judged"])


class Report(BaseModel):
    version: Literal[1] = 1
    seed: int
    searches: list[Search]
    interrupted: bool = False

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return (
            bool(self.searches) and not self.interrupted and not any(each.problems for each in self.searches)
        )
