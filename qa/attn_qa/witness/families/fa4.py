"""FlashAttention 4."""

from __future__ import annotations

import functools
import importlib
import re
from typing import TYPE_CHECKING, Any

from ..reading import flash_attention
from ..replay import flash_attention as public
from .family import Family, Library

if TYPE_CHECKING:
    from ..reading.arguments import Arguments
    from ..reading.problem import Problem
    from ..replay.inputs import Inputs
    from ..replay.kernel import Kernel

_MODULE = "flash_attn.cute.interface"
_FIRST_BETA_WITH_OPEN_NEGATIVE_SIDES = 43


def _read(function: str, call: Arguments) -> Problem:
    return flash_attention.read(call, negative_sides_are_bounds=_takes_negative_bounds())


@functools.cache
def _takes_negative_bounds() -> bool:
    from importlib import metadata  # It is slow to import.

    versions = (each.version for each in metadata.distributions(name="flash-attn-4"))
    beta = re.match(r"4\.0\.0b(\d+)", next(versions, ""))
    return beta is not None and int(beta[1]) < _FIRST_BETA_WITH_OPEN_NEGATIVE_SIDES


def _make(library: Any, inputs: Inputs) -> Kernel:
    function, lengths = public.entry(inputs)
    if inputs.layout == "cache":
        function, lengths = public.packed_entry(inputs, seqused_k=inputs.used_k)
    options = public.options(inputs, open_side=None)  # Before b43, it takes a single -1 for a bound.
    return public.bind("fa4", library, function, lengths | options, inputs)


FAMILY = Family(
    libraries=[
        Library(
            "FA4",
            "fa4",
            forward=(f"{_MODULE}:_flash_attn_fwd",),
            backward=(f"{_MODULE}:_flash_attn_bwd",),
            distributions=("flash-attn-4", "flash-attn-cute"),
        ),
    ],
    read=_read,
    generation="fa4",
    load=lambda: importlib.import_module(_MODULE),
    make=_make,
)
