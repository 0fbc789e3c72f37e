"""Why a call has no verdict, or is wrong before any arithmetic."""

SHORT_OF_MEMORY = "too little free memory"


def is_out_of_memory(error: Exception) -> bool:
    """torch, cuBLAS and the driver each have their own words for it."""
    words = ("out of memory", "ALLOC_FAILED", "can't allocate memory")
    return isinstance(error, RuntimeError) and any(each in str(error) for each in words)


def short_message(error: Exception) -> str:
    """One line, as an entry of allowed_unverified is."""
    return " ".join(str(error).split())[:120]


class Unverifiable(Exception):
    """This call cannot be judged. The message is a short reason, the same for all such calls."""


class UnknownArgument(Unverifiable):
    def __init__(self, name: str) -> None:
        super().__init__(f"the argument {name}")
        self.name = name


class WrongForm(Exception):
    """The kernel's result lacks an answer, or has one of another shape."""


class Misuse(Exception):
    """The caller's fault. A kernel may refuse such a call, and one that returns has given a wrong answer."""

    heading = "the arguments do not fit"


class BadOffsets(Misuse):
    """Offsets, lengths or pages point outside their tensors."""

    heading = "offsets do not fit"
