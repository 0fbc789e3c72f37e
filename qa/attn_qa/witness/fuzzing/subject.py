"""What a kernel family declares so that one of its kernels can be searched."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .case import Case

HALVES = ("bfloat16", "float16")
FLOATS = (*HALVES, "float32")
KIND = """
    dtype dims groups layout window softcap alibi sinks mask backward dropout deterministic lse num_splits
    settings
"""
"""The facets of a case, as fuzz/draw.py names them, that are no sizes, strides or values."""


class Source(NamedTuple):
    """Python that makes a call. It sets `out` in q's layout, and if the case asks for it `lse`.

    The LSE is (batch, heads, queries) or (heads, tokens). `program.inputs` lists the names that it can use.
    """

    body: str
    definitions: str = ""  # At the top level.
    contexts: Sequence[str] = ()  # Forward and backward run inside these.


@dataclass(frozen=True)
class Subject:
    imports: str
    write: Callable[[Case], Source]

    takes: Mapping[str, str]
    """By layout, the features to draw. fuzz/fit.py lists them. It is no harm if the library refuses some."""

    dtypes: Sequence[str] = HALVES
    devices: Sequence[str] = ("cuda",)

    settings: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The values of each argument of its own that must leave the answer alone."""

    top_left: Sequence[str] = ()
    """The layouts in which the first query lines up with the first key."""

    adds_a_backward_for_dlse: bool = False
    """Whether the LSE's gradient may take a second backward, so that two rounded results are added."""

    hides_from_lowest_half: bool = False
    """Whether a mask's value in the lowest half of its range hides a key, as -inf does."""

    compiles: str = ""
    """The facets that it compiles a kernel for."""

    compile_seconds: float = 0.0
    """Roughly, for forward and backward. The search changes those facets that much more rarely."""

    slowest_call: float = 0.0
    """The seconds that compiling may take on a busy machine. A call is no hang before they are over."""

    declines_with: str | None = None
    """The name of the one exception, with no cause, by which it may refuse a call. By default, any."""


def call(function: str, arguments: str, keywords: Mapping[str, object]) -> str:
    """The source of a call. A keyword's value is source too, and None leaves it out."""
    words = [arguments, *(f"{name}={value}" for name, value in keywords.items() if value is not None)]
    if len(line := f"{function}({', '.join(words)})") <= 80:
        return line
    return f"{function}(\n" + "".join(f"    {word},\n" for word in words) + ")"
