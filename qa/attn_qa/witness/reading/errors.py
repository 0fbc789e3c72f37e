"""Why a call has no verdict, or is wrong before any arithmetic."""

import re

SHORT_OF_MEMORY = "too little free memory"
OUT_OF_MEMORY = re.compile(
    "out of memory|OUT_OF_MEMORY|ALLOC(ATION)?_FAILED|can't allocate memory|MemoryError|bad_alloc"
)
"""torch, cuBLAS, cuDNN, the driver, Python and C++ each have their own words for it."""


def is_out_of_memory(error: Exception) -> bool:
    """As torch says it. A check that raises Python's own MemoryError has a fault."""
    return isinstance(error, RuntimeError) and bool(OUT_OF_MEMORY.search(str(error)))


def short_message(error: Exception) -> str:
    """One line, as an entry of allowed_unverified is."""
    return " ".join(str(error).split())[:120]


class Unverifiable(Exception):
    """This call cannot be judged. The message is a short reason, the same for all such calls."""


class UnknownArgument(Unverifiable):
    def __init__(self, name: str) -> None:
        super().__init__(f"the argument {name}")
        self.name = name


class TooLargeAPart(Unverifiable):
    """Not even the smallest part of the call can be checked in the memory that is given."""


class WrongForm(Exception):
    """The kernel's result lacks an answer, or has one of another shape."""


class Misuse(Exception):
    """The caller's fault. A kernel may refuse such a call, and one that returns has given a wrong answer."""

    heading = "the arguments do not fit"


class BadOffsets(Misuse):
    """Offsets, lengths or pages point outside their tensors."""

    heading = "offsets do not fit"
