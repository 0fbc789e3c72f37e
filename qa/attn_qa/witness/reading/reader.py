"""Read the calls of one entry point, in the way that its family says."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .arguments import Arguments, Signature
from .errors import Unverifiable
from .problem import Problem

if TYPE_CHECKING:
    from ..families.family import Family


class Reader:
    def __init__(self, family: Family | None, entry: str, function: Any) -> None:
        self.name = entry.rpartition(":")[2].partition(".")[0]
        self._family, self._function = family, function
        self._signature = Signature(function, family.positions.get(self.name, ()) if family else ())

    def gather(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """All that the call depends on, as positional and keyword arguments."""
        if self._family is None:
            raise Unverifiable("a kernel with unknown arguments")
        if self._family.gather is None:
            return args, kwargs
        return (), self._family.gather(self.name, self._function, args, kwargs)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Of what `gather` gave."""
        return self._signature.bind(args, kwargs)

    def read(self, call: Arguments) -> Problem:
        assert self._family is not None
        assert self._family.read is not None
        return self._family.read(self.name, call)
