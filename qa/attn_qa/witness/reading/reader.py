"""Read the calls of one entry point, in the way that its family says."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .arguments import Arguments, Signature
from .problem import Problem

if TYPE_CHECKING:
    from ..families.family import Family


class Reader:
    def __init__(self, family: Family, entry: str, function: Any) -> None:
        self.name = entry.rpartition(":")[2].partition(".")[0]
        self.family, self._function = family, function
        self._signature = Signature(function, family.positions.get(self.name, ()), family.defaults)

    def gather(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """All that the call depends on, as positional and keyword arguments."""
        if self.family.gather is None:
            return args, kwargs
        return (), self.family.gather(self.name, self._function, args, kwargs)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Of what `gather` gave."""
        return Arguments(kwargs, {}) if self.family.gather else self._signature.bind(args, kwargs)

    def read(self, call: Arguments) -> Problem:
        assert self.family.read is not None
        return self.family.read(self.name, call)
