"""What attn raises and warns of, beyond ValueError and TypeError for bad arguments."""


class BackendError(RuntimeError):
    """The backend asked for, or every backend, cannot serve a call."""


class FallbackWarning(UserWarning):
    """A call runs on a slower kernel than the installed packages suggest."""
