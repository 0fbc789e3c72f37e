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

FOLDER = os.environ.get(RUN_VARIABLE, "")
_COUNTERS_A_PAGE = ALLOCATIONGRANULARITY // 8


def _read_settings() -> dict[str, Any]:
    if not os.path.isdir(FOLDER):
        return {}
    with FileIO(os.path.join(FOLDER, SETTINGS_FILE)) as file:
        return dict(loads(file.readall()))


SETTINGS = _read_settings()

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
    line = dumps({"event": event, **fields}, ensure_ascii=False) + "\n"
    with FileIO(f"{FOLDER}/{_name}.jsonl", "a") as file:
        file.write(line.encode(errors="replace"))  # A result file could not hold a lone surrogate.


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
    with FileIO(f"{FOLDER}/{name}", "a+") as file:
        if file.seek(0, os.SEEK_END) <= page * ALLOCATIONGRANULARITY:
            file.write(bytes(ALLOCATIONGRANULARITY))  # Not sparse: a full disk would then be a bus error.
        return memoryview(
            mmap(file.fileno(), ALLOCATIONGRANULARITY, offset=page * ALLOCATIONGRANULARITY)
        ).cast("q")


_begin_process()
os.register_at_fork(after_in_child=_begin_process)
