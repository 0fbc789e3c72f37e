"""Errors that are printed as a message, without a traceback."""

import signal


class QaError(Exception):
    """Something the user can act on. The message says where, what was found and what would be accepted."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, or a signal that asks the process to end."""

    def __init__(self, number: int) -> None:
        super().__init__(f"interrupted by {signal.Signals(number).name}")
        self.exit_code = 128 + number
