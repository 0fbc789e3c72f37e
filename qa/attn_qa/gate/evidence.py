"""Read a folder of results, and say whether one shows what its job was meant to show."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion

from attn_qa.matrix import Architecture
from attn_qa.run.result import Result, UnreadableResult, read_result


@dataclass(frozen=True)
class Evidence:
    results: dict[tuple[str, str], list[Result]]  # By suite and architecture, the newest last.
    unreadable: list[str]


def read_folder(folder: Path) -> Evidence:
    results, unreadable = defaultdict(list), []
    for path in sorted(folder.rglob("*.json")):
        try:
            result = read_result(path)
        except UnreadableResult as error:
            unreadable.append(str(error))
        else:
            results[result.suite, result.architecture].append(result)
    for runs in results.values():
        # Of two that ended together, the one that did not pass counts.
        runs.sort(key=lambda result: (result.finished, result.status != "passed"))
    return Evidence(dict(results), unreadable)


def wrong_hardware(result: Result, architecture: Architecture) -> Iterator[str]:
    """A result's architecture is only a name. Its GPUs are the evidence."""
    if not architecture.needs_gpu:
        return
    needed = f"{architecture.name} needs capability {architecture.capability}"
    if not result.gpus:
        yield f"from another architecture: it ran with no GPU, and {needed}"
    for gpu in dict.fromkeys(result.gpus):
        try:
            accepted = architecture.accepts(gpu.capability)
        except InvalidVersion:
            accepted = False
        if not accepted:
            yield f"from another architecture: it ran on {gpu.name} ({gpu.capability}), and {needed}"
