"""What init tells the user when it ends."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Notes:
    decided: list[str] = field(default_factory=list)  # Each with its reason, and the flag that changes it.
    unknown: list[str] = field(default_factory=list)
    needed: list[str] = field(default_factory=list)  # What only the user can do or choose.
    commands: list[str] = field(default_factory=list)  # To run before any suite can.


def listed(names: Iterable[object], most: int = 4) -> str:
    texts = list(dict.fromkeys(map(str, names)))
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")
