"""Hand calls to the verifier, and report a wrong answer with the line that asked for it."""

from typing import Any

from . import events, ranks, tensors
from .callers import calling_line
from .families.family import Family
from .reading.user_reader import UserReader

_REPORTED = 20  # In one process. The rest are only counted.
_reports = iter(range(_REPORTED))


def watch(family: Family | None, reader: str | None, entry: str, function: Any, direction: str) -> Any:
    if tensors.torch is None:
        return lambda args, kwargs: ("", ("unverified", "torch was not imported"))
    from . import verify

    way = UserReader(reader, events.SETTINGS["root"], function, direction) if reader else family
    return verify.watch(way, entry, function, events.SETTINGS.get("save_faults"))


def report_wrong(kernel: str, entry: str, attempt: str | None, detail: str) -> None:
    if next(_reports, None) is not None:
        fields = {"kernel": kernel, "entry": entry, "detail": detail, "line": calling_line()}
        events.write("wrong", attempt=attempt, rank=ranks.rank()[0], **fields)
