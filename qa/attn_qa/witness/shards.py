"""Divide tests among shards. Every job must reach the same answer from the same ids."""

import hashlib
import heapq
from collections.abc import Iterable, Mapping


def share(tests: Iterable[str], durations: Mapping[str, float], number: int, shards: int) -> set[str]:
    """The longest test goes first, each to the shard with least to do. One with no record takes the mean."""
    ids = set(tests)
    known = sorted(durations[test] for test in ids if test in durations)
    mean = sum(known) / len(known) if known else 1.0
    loads, own = [(0.0, 0, shard) for shard in range(1, shards + 1)], set()
    for test in sorted(ids, key=lambda test: (-durations.get(test, mean), test)):
        seconds, count, shard = loads[0]
        heapq.heapreplace(loads, (seconds + durations.get(test, mean), count + 1, shard))
        if shard == number:
            own.add(test)
    return own


def fingerprint(tests: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(set(tests))).encode(errors="replace")).hexdigest()[:16]
