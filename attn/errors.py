"""What attn raises and warns of, beyond ValueError and TypeError for bad arguments."""

import inspect


class BackendError(RuntimeError):
    """The backend asked for, or every backend, cannot serve a call."""


class TrailingTokens(ValueError):
    """A packed tensor has tokens after its last sequence."""


class FallbackWarning(UserWarning):
    """A call runs on a slower kernel than the installed packages suggest."""


def caller_level() -> int:
    """The `stacklevel` that points a warning at the first caller outside attn."""
    level, frame = 0, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("attn."):
        level, frame = level + 1, frame.f_back
    return level
