"""The rules that a run must meet to pass. The runner and the gate both apply them."""

from collections.abc import Iterator

from packaging.version import InvalidVersion

from attn_qa.model.architecture import Architecture
from attn_qa.model.result import Result
from attn_qa.model.suite import Suite


def skip_is_allowed(suite: Suite, reason: str) -> bool:
    return any(allowed in reason for allowed in suite.allowed_skips)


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
