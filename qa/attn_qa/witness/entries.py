"""The entry points that this run watches, from the kernel families in its settings."""

from typing import NamedTuple

from .events import SETTINGS


class Entry(NamedTuple):
    kernel: str
    direction: str
    owner: str  # A module, or a pattern for an operator's namespace.
    attribute: str
    is_operator: bool
    built_in: bool
    family: str | None  # The file that reads its calls.
    distributions: list[str]
    reader: str | None = None  # The user's function that does.
    loaded_by: str | None = None
    calls_others: bool = False  # The kernels beneath it are recorded in its place.


def watched() -> list[Entry]:
    return [
        Entry(
            kernel,
            direction,
            owner=name.partition(":")[0],
            attribute=name.rpartition(":")[2],
            is_operator="::" in name,
            built_in=described["built_in"],
            **described["entries"][name],
        )
        for kernel, described in SETTINGS["kernels"].items()
        for direction in ("forward", "backward")
        for name in described[direction]
    ]
