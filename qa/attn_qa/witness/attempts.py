"""Which attempt at which test is under way.

pytest keeps that in a mapped file which its children inherit. So a worker that outlives the test that
started it has each call credited to the test that is running then.
"""

import itertools
import os

from . import events

_VARIABLE = "ATTN_QA_PYTEST"
BODY, SHARED_FIXTURE, TEARDOWN = range(3)

_pytest = os.environ.get(_VARIABLE, "")
if not os.path.exists(f"{events.FOLDER}/{_pytest}.attempt"):  # An outer run's.
    _pytest = ""

current = events.mapped(f"{_pytest}.attempt") if _pytest else memoryview(bytearray(16)).cast("q")
"""The attempt's number, which is 0 between tests, and the phase."""
numbers = itertools.count(1)  # One process may run pytest several times.


def label(number: int) -> str | None:
    """The attempt's name throughout the run. It is empty between tests, and None with no pytest above."""
    if not _pytest:
        return None
    return f"{_pytest}:{number}" if number else ""


def become_pytest() -> bool:
    """False for a pytest that a test has started: its calls are that test's."""
    global _pytest, current
    if current[0]:
        return False
    _pytest = os.environ[_VARIABLE] = events.process_name()
    current = events.mapped(f"{_pytest}.attempt")
    return True
