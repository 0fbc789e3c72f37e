"""The faults that have been seen, from known.yaml. They name findings, and never steer a search."""

import functools
from importlib import resources
from typing import Any

import yaml

from attn_qa.fuzz.findings import Cause
from attn_qa.fuzz.shrink import Calls
from attn_qa.model.record import Record
from attn_qa.witness.fuzzing.case import Case


class Known(Record):
    name: str
    kernels: tuple[str, ...]  # On a GPU.
    on_a_cpu: tuple[str, ...] = ()
    what: str
    way_around: str
    seen: tuple[str, ...]  # The versions and the GPU of each sighting.
    symptoms: tuple[str, ...]
    needs: tuple[tuple[str, ...], ...]  # A finding has this name if it has all the traits of one entry.
    case: dict[str, Any]
    earlier: dict[str, Any] | None = None  # What differs in a call that must come first.

    @property
    def calls(self) -> Calls:
        return Calls(Case.of(self.case), () if self.earlier is None else (Case.of(self.case | self.earlier),))

    def explains(self, kernel: str, cause: Cause) -> bool:
        return (
            kernel in self.kernels + self.on_a_cpu
            and cause.repeats
            and cause.fault.symptom in self.symptoms
            and cause.calls.differences == self.calls.differences
            and any(cause.needs.issuperset(each) for each in self.needs)
        )


@functools.cache
def faults() -> dict[str, Known]:
    entries = yaml.safe_load(resources.files(__package__).joinpath("known.yaml").read_bytes())
    return {name: Known(name=name, **fields) for name, fields in entries.items()}


def name_of(kernel: str, cause: Cause) -> str | None:
    """The first that fits, so the file has the narrower ones first."""
    return next((name for name, fault in faults().items() if fault.explains(kernel, cause)), None)


def of(kernel: str, device: str) -> list[Known]:
    return [
        fault
        for fault in faults().values()
        if kernel in (fault.on_a_cpu if device == "cpu" else fault.kernels)
    ]
