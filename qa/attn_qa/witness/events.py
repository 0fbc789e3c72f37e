"""The run's settings, and the files in which this process reports back.

The process may be killed at any moment, so nothing waits in a buffer.
"""

import os
from _thread import allocate_lock

# Bound now: a test that mocks `open` or `json.dumps` still has it mocked when its outcome is written.
from io import FileIO
from json import dumps, loads
from mmap import ALLOCATIONGRANULARITY, mmap
from os import getpid, urandom
from typing import Any

RUN_VARIABLE = "ATTN_QA_RUN"
SETTINGS_FILE = "settings.json"
ALARM_FILE = "alarm"

FOLDER = os.environ.get(RUN_VARIABLE, "")
_COUNTERS_A_PAGE = ALLOCATIONGRANULARITY // 8


def _read_settings() -> dict[str, Any]:
    if not os.path.isdir(FOLDER):
        return {}
    with FileIO(os.path.join(FOLDER, SETTINGS_FILE)) as file:
        return dict(loads(file.readall()))


def _map_alarm() -> mmap:
    """attn-qa made this file, so it has room when the disk is full. It also marks a watched process."""
    with FileIO(os.path.join(FOLDER, ALARM_FILE), "r+") as file:
        return mmap(file.fileno(), 0)


SETTINGS = _read_settings()
_alarm = _map_alarm() if SETTINGS else bytearray()

session = ""
"""The run of pytest that this process takes part in."""

counters: dict[object, tuple[memoryview, int]] = {}
"""Each counter's page and place. A call adds one in a mapped file, which does not grow with the calls."""
_pages: list[memoryview] = []
_adding = allocate_lock()
_name = ""


def _begin_process() -> None:
    global _name, _adding
    _name, _adding = f"{getpid()}-{urandom(4).hex()}", allocate_lock()  # Process ids come round again.
    counters.clear()
    _pages.clear()


def process_name() -> str:
    return _name


def write(event: str, **fields: object) -> None:
    text = dumps({"event": event, "session": session, **fields}, ensure_ascii=False) + "\n"
    line = text.encode(errors="replace")  # A result file could not hold a lone surrogate.
    try:
        with FileIO(f"{FOLDER}/{_name}.jsonl", "a") as file:
            while line:
                line = line[file.write(line) :]
    except OSError as error:
        _raise_alarm(error)


def _raise_alarm(error: OSError) -> None:
    message = (error.strerror or str(error)).encode(errors="replace")
    _alarm[:] = message[: len(_alarm)].ljust(len(_alarm), b"\0")


def add_counter(key: object, event: str = "counter", /, **fields: object) -> tuple[memoryview, int]:
    with _adding:
        if key in counters:  # Another thread came first.
            return counters[key]
        slot = len(counters)
        page, place = divmod(slot, _COUNTERS_A_PAGE)
        while len(_pages) <= page:
            _pages.append(mapped(f"{_name}.counts", len(_pages)))
        write(event, slot=slot, **fields)
        counters[key] = _pages[page], place
        return counters[key]


def mapped(name: str, page: int = 0) -> memoryview:
    """A page of a file in the run's folder, as 64-bit numbers. It is made if it is missing."""
    start = page * ALLOCATIONGRANULARITY
    try:
        with FileIO(f"{FOLDER}/{name}", "a+") as file:
            # Not sparse: a full disk would then be a bus error.
            while (missing := start + ALLOCATIONGRANULARITY - file.seek(0, os.SEEK_END)) > 0:
                file.write(bytes(missing))
            return memoryview(mmap(file.fileno(), ALLOCATIONGRANULARITY, offset=start)).cast("q")
    except OSError as error:
        _raise_alarm(error)
        return memoryview(bytearray(ALLOCATIONGRANULARITY)).cast("q")


_begin_process()
os.register_at_fork(after_in_child=_begin_process)
