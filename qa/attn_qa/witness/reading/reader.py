"""Read the calls of one entry point, in the way that its family says."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .arguments import Arguments, Signature
from .errors import UnknownArgument
from .problem import Problem, with_dropout

if TYPE_CHECKING:
    from ..families.family import Family

# FA4's own. They change the weights in a way that only its compiler can read.
_FUNCTIONS = ("score_mod", "score_mod_bwd", "mask_mod", "aux_tensors", "aux_scalars", "block_sparse_tensors")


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
        return with_dropout(self.family.read(self.name, call.without("dropout_p")), call["dropout_p"])

    def read_in_part(self, call: Arguments) -> Problem:
        """Some checks need no weights, so they still apply where those cannot be read."""
        try:
            return self.read(call)
        except UnknownArgument as reason:
            if reason.name not in _FUNCTIONS:
                raise
            return replace(self.read(call.without(*_FUNCTIONS)), unread=str(reason))
