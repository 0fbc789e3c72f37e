"""What one file of this folder declares."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ..calls import EntryPoint
    from ..fuzzing.subject import Subject
    from ..reading.arguments import Arguments
    from ..reading.problem import Problem
    from ..replay.inputs import Inputs
    from ..replay.kernel import Kernel


class Library(NamedTuple):
    """One library's entry points, which count as calls of `kernel`."""

    title: str
    kernel: str
    forward: tuple[str, ...]
    backward: tuple[str, ...] = ()
    distributions: tuple[str, ...] = ()
    loaded_by: str | None = None  # A module that loads the entry points' own, bypassing `import`.
    only_if_named: bool = False  # It calls other kernels, which are watched anyway.
    verified: str = ""  # For docs/reference/libraries.md, as is the next.
    tried: str = "Stand-ins at most"


@dataclass(frozen=True)
class Family:
    """Libraries whose calls take the same arguments."""

    libraries: Sequence[Library]

    watched: bool = True
    """If not, its calls are only noticed."""

    read: Callable[[str, Arguments], Problem] | None = None
    """The meaning of a call, from the function's name and its arguments."""

    positions: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The parameters of each function that does not name them. `Signature` has the notation."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Values at which an argument changes nothing, where the function declares none."""

    words: Mapping[str, str] = field(default_factory=dict)
    """What the name of a call's kind says for an argument, if not the argument's name."""

    gather: Callable[[str, Any, tuple[Any, ...], dict[str, Any]], dict[str, Any]] | None = None
    """Names a call's arguments, where some are kept elsewhere. It runs for every call, and reads no tensor.

    It takes the function's name, the function, and the call's positional and keyword arguments.
    """

    wrap: Callable[[Any, str, EntryPoint], None] | None = None
    """Watches an attribute of a module or class, where replacing it with a wrapper would not do."""

    declined: Callable[[Any], bool] | None = None
    """Whether a result says that no kernel ran."""

    judged_by: Callable[[dict[str, Any]], str | None] | None = None
    """From a call's keywords, the kernel whose next call has the same answer and can be read."""

    why_chosen: Callable[[str, tuple[Any, ...], dict[str, Any]], list[str]] | None = None
    """The library's own reasons for having fallen back to this function."""

    recorded_with: Callable[[str, Sequence[Any]], dict[str, bool]] = lambda name, values: {}
    """What a recording must know that is in no argument."""

    generation: str | None = None
    """The environments whose recorded calls it replays. Its first library is their FlashAttention."""

    load: Callable[[], Any] = lambda: None
    make: Callable[[Any, Inputs], Kernel] | None = None
    """A call on the library that `load` returned."""

    subjects: Mapping[str, Subject] = field(default_factory=dict)
    """By kernel, what `attn-qa fuzz` may draw for it, and how to write such a call."""


def entries(owners: str, functions: str) -> tuple[str, ...]:
    """Each of the functions, under each of the owners."""
    return tuple(owner + function for owner in owners.split() for function in functions.split())
