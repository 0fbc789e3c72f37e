"""The entry points that this run watches, from the kernel families in its settings."""

from typing import NamedTuple

from .events import SETTINGS


class Entry(NamedTuple):
    kernel: str
    direction: str
    owner: str  # A module, or a pattern for an operator's namespace.
    attribute: str
    is_operator: bool
    distributions: list[str]


def watched() -> list[Entry]:
    return [
        Entry(
            kernel,
            direction,
            name.partition(":")[0],
            name.rpartition(":")[2],
            "::" in name,
            family["distributions"],
        )
        for kernel, family in SETTINGS["kernels"].items()
        for direction in ("forward", "backward")
        for name in family[direction]
    ]
