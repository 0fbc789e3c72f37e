"""Compare two records field by field. A change is a loss unless HARMLESS says otherwise.

So a field that is added to a record later is guarded from its first day.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

from packaging.version import InvalidVersion, Version
from pydantic_core import to_jsonable_python

from attn_qa.matrix import Architecture, Ci, Environment, External, KernelFamily, Level, Matrix, Step, Suite
from attn_qa.model.record import Record
from attn_qa.model.suite import FLOORS

Rule = Callable[[Any, Any], bool]  # Whether going from the first value to the second loses nothing.


def is_upgrade(old: str, new: str) -> bool:
    """A later release of the same build: 2.11.0+cpu does not follow 2.10.0+cu130."""
    try:
        before, after = Version(old), Version(new)
    except InvalidVersion:
        return False
    return after > before and after.local == before.local


def _same_days(old: str, new: str) -> bool:
    before, after = old.split(), new.split()
    return before[2:] == after[2:] and "".join(before[:2] + after[:2]).isdigit()


def _each(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def _anything(old: Any, new: Any) -> bool:
    return True


def _reordered(old: Any, new: Any) -> bool:
    return set(old) == set(new)


def _fewer(old: Any, new: Any) -> bool:
    return set(new) <= set(old)


def _more(old: Any, new: Any) -> bool:
    return set(new) >= set(old)


def _turned_on(old: bool, new: bool) -> bool:
    return new


# losses.py compares these by their effect, as one may move to another record and mean the same.
_BY_EFFECT = _anything

HARMLESS: dict[type[Record], dict[str, Rule]] = {
    Matrix: {
        **_each(_BY_EFFECT, "architectures environments levels suites kernels ci test_folders concessions"),
        "pass_variables": _reordered,
    },
    Ci: {
        **_each(_BY_EFFECT, "checks secrets ignore_paths"),
        "nightly": _same_days,
        "submodules": _turned_on,
        "push_branches": _more,
    },
    Architecture: _each(_BY_EFFECT, "capability runner"),
    Environment: {
        **_each(_BY_EFFECT, "generation python variables external vary vary_except"),
        **_each(_reordered, "exclude borrow extras overrides members add"),
        **_each(_fewer, "hold alongside"),
        "groups": _anything,  # They only order the canary's search.
    },
    External: _each(_BY_EFFECT, "version requires"),  # What `requires` brings in is in the lock.
    # Two of a level's fields only say which matrices are valid.
    Level: {"when": _BY_EFFECT, **_each(_anything, "generations fa4_with_cp")},
    Suite: {
        **_each(_BY_EFFECT, "level environment architectures when paths gpus context_parallel"),
        **_each(_BY_EFFECT, "tests steps variables args command"),
        **_each(_BY_EFFECT, " ".join(FLOORS)),
        **_each(_BY_EFFECT, "allowed_skips allowed_unverified concessions witness directions"),
        **_each(_turned_on, "canary verify"),
        "fuzz": lambda old, new: None not in (old, new) and new > old,
        "allowed_faults": _fewer,
        **_each(_anything, "timeout shards"),  # A run that is cut short fails, and shards must add up.
    },
    Step: _each(_BY_EFFECT, "tests environment variables args"),
    KernelFamily: _each(_reordered, "forward backward distributions"),
}


def changes(place: str, old: Record, new: Record) -> Iterator[str]:
    """`place` starts each line, as in `ci.`."""
    rules = next((rules for kind, rules in HARMLESS.items() if isinstance(new, kind)), {})
    for name, field in type(new).model_fields.items():
        before, after = getattr(old, name), getattr(new, name)
        if not (field.exclude or before == after or (name in rules and rules[name](before, after))):
            yield from _differences(f"{place}{name}", before, after)


def _differences(place: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(f"{place}.{key}", old.get(key), new.get(key))
    elif old != new:
        yield f"{place} changes from {_shown(old)} to {_shown(new)}"


def _shown(value: Any) -> str:
    return "nothing" if value in (None, ()) else json.dumps(to_jsonable_python(value), ensure_ascii=False)
