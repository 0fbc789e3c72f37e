"""Which calls of one entry point get more than the scan."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from ..reading.arguments import SCALARS, Arguments, identity
from .blocks import MEMORY
from .sample import Depth
from .suspicions import Experience
from .verdict import REPEAT, Verdict

if TYPE_CHECKING:
    from .checker import ScanListener
    from .scan.plan import Plan
    from .session import Session

# Where lengths never repeat, each call is a new configuration. So those that differ only in lengths share one
# free check for each power of two in size, and these more:
FIRST_CHECKS = 8
_IDENTITIES_FOR_EACH_ROWS = 3  # The identities cover every row, and cost less.
_LAYERS = 64  # A series' first calls are mostly those of a model's layers, each with values of its own.
_MOST_REMEMBERED = 4096
OVER_BUDGET = Verdict("unverified", "too many different configurations")


class Work(NamedTuple):
    depth: Depth | None  # of the rows. Backward always gets the identities.
    is_free: bool = False  # The budget does not pay for it, and the inputs are guarded against the kernel.
    memory: int = MEMORY


@dataclass
class Series:
    """Calls that differ only in their lengths, and by less than a factor of two in size."""

    alike: object
    calls: int = 0
    checks: int = 0
    next_check: int = 2
    waits_until: int = 0  # Up to this call, the search for NaN waits for the GPU.
    experience: Experience = field(default_factory=Experience)


class Configuration:
    """Calls with the same shapes, strides, dtypes and options."""

    __slots__ = ("calls", "checks", "is_settled", "kind", "listener", "next_try", "plan", "series", "verdict")

    def __init__(self, kind: str, series: Series) -> None:
        self.kind, self.series = kind, series
        self.calls = self.checks = 0
        self.next_try = 0
        self.is_settled = False
        self.plan: Plan | None = None
        self.listener: ScanListener | None = None
        self.verdict = OVER_BUDGET  # of the calls whose rows are not checked

    def checked(self, verdict: Verdict = REPEAT) -> None:
        self.checks += 1
        self.verdict, self.next_try, self.is_settled = verdict, 0, False

    def settle(self, verdict: Verdict) -> Verdict:
        """No call of it can be read."""
        self.verdict, self.is_settled = verdict, True
        return verdict

    def postpone(self, verdict: Verdict) -> Verdict:
        """Its first check is tried ever more rarely, as when a loss scale overflows in the first steps."""
        if not self.checks:
            self.verdict, self.next_try = verdict, 2 * self.calls
        return verdict


class Schedule:
    def __init__(self, session: Session, *, is_backward: bool) -> None:
        self._session, self._is_backward = session, is_backward
        self._test = 0
        self._configurations: dict[object, Configuration] = {}
        self._series: dict[object, Series] = {}
        self._first_checks: Counter[object] = Counter()
        self._drawn = 0
        self.judged_kinds: set[str] = set()

    def find(self, values: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[object, Configuration | None]:
        """The call's key, and its configuration if it has been added."""
        parts: list[object] = [*keywords]
        for x in values:  # The usual arguments are not worth a call of `identity`.
            if type(x) is Tensor:
                parts += x.shape, x.stride(), x.dtype, x.is_cuda
            else:
                parts.append(x if type(x) in SCALARS else identity(x))
        if (test := self._session.current_test()) != self._test:  # Each test brings values of its own.
            self._test, self._configurations = test, {}
        key = tuple(parts)
        return key, self._configurations.get(key)

    def add(self, key: object, kind: str, call: Arguments) -> Configuration:
        q, k = call["q"], call["k"]
        alike = (q.shape[-1], q.is_cuda, *[(name, without_lengths(x)) for name, x in call.given().items()])
        size = alike, max(q.numel(), k.numel()).bit_length()
        if len(self._configurations) >= _MOST_REMEMBERED:
            self._configurations = {}
        series = Series(alike) if self._test else self._series.setdefault(size, Series(alike))
        configuration = self._configurations[key] = Configuration(kind, series)
        return configuration

    def due(self, configuration: Configuration) -> Work | None:
        series, budget = configuration.series, self._session.budget
        configuration.calls += 1
        series.calls += 1
        is_admitted = budget.admits_a_call()
        if (
            configuration.checks
            and _LAYERS < series.calls < series.next_check
            and not (is_admitted or self._test)
        ):
            return None  # Most calls end here.
        depth = Depth.LATER if configuration.checks else Depth.FIRST
        if self._test:
            return Work(depth, is_free=True)
        if configuration.calls < configuration.next_try:
            return None
        if not configuration.checks and self._is_free(configuration):
            return Work(depth, is_free=True)
        if budget.is_opening and (not configuration.checks or series.calls <= _LAYERS):
            return Work(depth)
        if series.calls >= series.next_check and budget.may_overdraw(series.calls):
            series.next_check = self._session.about_twice(series.calls)
            return Work(depth)
        if not is_admitted:
            return None
        self._drawn += 1
        takes_rows = not self._is_backward or self._drawn % (1 + _IDENTITIES_FOR_EACH_ROWS) == 0
        return Work(depth if takes_rows else None)

    def _is_free(self, configuration: Configuration) -> bool:
        series = configuration.series
        series.checks += 1
        if series.checks == 1:
            return True
        self._first_checks[series.alike] += 1
        # The run cannot pass until each kind has had a check, so no allowance holds that one back.
        return self._first_checks[series.alike] <= FIRST_CHECKS or configuration.kind not in self.judged_kinds


def without_lengths(x: Any) -> object:
    if isinstance(x, Tensor):
        return x.dtype, x.dim()
    if isinstance(x, str):
        return x
    if type(x) is tuple:
        return tuple(map(without_lengths, x))
    return (x > 0) - (x < 0) if isinstance(x, int | float) else type(x)
