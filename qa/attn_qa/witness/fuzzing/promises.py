"""What a case's options promise beyond right answers. Each check is source that is true if it is broken."""

from __future__ import annotations

import random
from collections.abc import Iterator

from .case import Case
from .strides import BROADCASTS
from .subject import Subject

_REPEATS = 12
_MOST_SCORES = 2**26


def checks(case: Case, subject: Subject) -> Iterator[tuple[str, str]]:
    """Each with its symptom. Some change the inputs, and so come last."""
    if case.scores > _MOST_SCORES or case.batch * case.heads > _MOST_SCORES**0.5:
        return
    lot = random.Random(case.seed)
    lengths = [
        (case.queries[i % len(case.queries)], case.keys[i % len(case.keys)]) for i in range(case.batch)
    ]
    attending = [sequence for sequence, sides in enumerate(lengths) if all(sides)]
    if case.deterministic:
        yield "bits differ between repeats", f"changes_between_repeats(run, t, {_REPEATS})"
    if not attending:
        return
    if case.num_splits == 1 and case.batch > 1:
        least_typical = min(attending, key=lambda sequence: lengths[sequence][0] / lengths[sequence][1])
        for sequence in sorted({least_typical, lot.choice(attending)}):
            yield "bits depend on the batch", f"changes_when_alone(run, t, {sequence})"
    if case.right == 0 and not any(case.strides.get(name) in BROADCASTS for name in "kv"):
        sequence = lot.choice(attending)
        queries, keys = lengths[sequence]
        shift = 0 if case.layout in subject.top_left else keys - queries
        if changeable := range(max(shift, 0) + 1, keys):
            key = lot.choice(changeable)
            yield (
                "a later token changes an output",
                f"sees_the_future(run, t, {sequence}, {key - shift}, {key})",
            )
    if case.dropout and not any(case.strides.get(name) in BROADCASTS for name in ("v", "dout")):
        yield "backward drops other weights", f"drops_other_weights(run, t, {attending[-1]})"
