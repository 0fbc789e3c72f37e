from collections.abc import Sequence
from itertools import accumulate


def offsets(lengths: Sequence[int]) -> list[int]:
    """Where each document starts, and where the last one ends."""
    if any(length < 0 for length in lengths):
        raise ValueError(f"lengths cannot be negative: {list(lengths)}")
    return list(accumulate(lengths, initial=0))
