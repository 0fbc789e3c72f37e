"""Markers that skip a test outside a generation, an architecture or a number of GPUs."""

from collections.abc import Callable
from typing import Any

import pytest

from .events import SETTINGS

_GENERATIONS = ("none", "fa2", "fa3", "fa4")


def _generation(*names: Any) -> str | None:
    if not names or not all(name in _GENERATIONS for name in names):
        raise ValueError(f"expected some of: {', '.join(_GENERATIONS)}")
    return None if SETTINGS["generation"] in names else f"needs generation {' or '.join(names)}"


def _architecture(*wanted: Any) -> str | None:
    from packaging.specifiers import InvalidSpecifier, SpecifierSet  # pytest itself requires packaging.

    known: dict[str, str | None] = SETTINGS["architectures"]
    accepted = ValueError(f'expected a range such as ">=9.0", or some of: {", ".join(known)}')
    if not wanted or not all(isinstance(each, str) for each in wanted):
        raise accepted
    try:
        ranges = [SpecifierSet(known.get(each, each) or "") for each in wanted]
    except InvalidSpecifier:
        raise accepted from None
    capability = SETTINGS["capability"]
    if any(not each or (capability and each.contains(capability)) for each in ranges):
        return None
    return f"needs architecture {' or '.join(wanted)}"


def _gpus(*counts: Any) -> str | None:
    if len(counts) != 1 or type(counts[0]) is not int:
        raise ValueError("expected one whole number")
    return None if SETTINGS["gpus"] >= counts[0] else f"needs GPUs: {counts[0]}"


_MARKERS: dict[str, tuple[Callable[..., str | None], str]] = {
    "generation": (_generation, "(*names): run only in suites of these FlashAttention generations"),
    "architecture": (_architecture, "(*ranges): run only on these compute capabilities or architectures"),
    "gpus": (_gpus, "(count): run only with at least this many GPUs"),
}


def pytest_configure(config: pytest.Config) -> None:
    for name, (_, description) in _MARKERS.items():
        config.addinivalue_line("markers", name + description)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    for name, (unmet, _) in _MARKERS.items():
        for marker in item.iter_markers(name):
            try:
                reason = unmet(*marker.args, *marker.kwargs.values())
            except ValueError as error:
                pytest.fail(f"the {name} marker has {marker.args}; {error}", pytrace=False)
            if reason:
                item.add_marker(pytest.mark.skip(reason=reason))
