"""Read a recording, and cut it to a sample that stands for all of its work."""

import heapq
import itertools
import json
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import ValidationError

from attn_qa import files
from attn_qa.compare.records import Sampled, Workload
from attn_qa.errors import QaError
from attn_qa.model.recording import Call, CountedCall, Recording

SAMPLE_SIZE = 24
_FIELDS = tuple(Call.model_fields)
_SIZES = {"batch", "queries", "keys", "cache_length", "scale", "left", "right"}
_KIND = tuple(name for name in _FIELDS if name not in _SIZES)
_TILE = 64  # Queries. Fewer take as long, since the keys must still be read.
_LAUNCH = {"cuda": 3e9, "cpu": 3e5}  # The products that fit in the time that it takes to make any call.


class _Entry(NamedTuple):
    work: float  # Of one call.
    calls: int
    call: CountedCall
    training: bool


def read(path: Path) -> Recording:
    try:
        data = json.loads(files.read(path, files.RECORDING))
        if isinstance(data, dict) and data.get("version", 1) != 1:
            raise ValueError(f"its format is version {data['version']!r}, and this attn-qa reads version 1")
        return Recording.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        limit = first.get("ctx", {}).get("le") if first["type"] == "less_than_equal" else None
        cause = f"past the limit of {limit:,}" if limit else first["msg"]
        problem = f"{'.'.join(map(str, first['loc'])) or 'top level'}: {cause}"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise QaError(f"{path}: {problem}; expected a file from `attn-qa run --record`")


def sample(recording: Recording, size: int, device: Literal["cuda", "cpu"] | None = None) -> Workload:
    """Each kind of call is a group. The group that matters most is halved until there are `size`."""
    made = [call for call in recording.calls if call.forward or call.backward]
    if not made:
        raise QaError("the recording holds no call")
    device = device or ("cuda" if any(call.device == "cuda" for call in made) else "cpu")
    left_out = Counter(recording.left_out)
    if own := [call for call in made if call.device == device]:
        left_out["made on another device"] = sum(map(_calls, made)) - sum(map(_calls, own))
    kinds = sorted(_kinds(own or made, device), key=_work, reverse=True)
    left_out["of kinds that the sample has no room for"] = sum(
        entry.calls for kind in kinds[size:] for entry in kind
    )
    order = itertools.count()
    groups = [(-_spread(kind), next(order), kind) for kind in kinds[:size]]
    heapq.heapify(groups)
    while len(groups) < size and len(groups[0][2]) > 1:
        group = heapq.heappop(groups)[2]
        cut = max(1, _middle(group))
        for half in (group[:cut], group[cut:]):
            heapq.heappush(groups, (-_spread(half), next(order), half))
    by_work = sorted((group for *_, group in groups), key=_work, reverse=True)
    return Workload(
        device=device,
        distinct=sum(map(len, by_work)),
        sample=tuple(map(_representative, by_work)),
        left_out=+left_out,
    )


def _calls(call: CountedCall) -> int:
    return max(call.forward, call.backward)


def _kinds(calls: Sequence[CountedCall], device: str) -> list[list[_Entry]]:
    """Calls of one kind differ only in size. Each kind is ordered by work."""
    kinds: dict[object, dict[object, _Entry]] = defaultdict(dict)
    for call in calls:
        fields = vars(call)
        mask = call.left is None, call.right and 1, max(call.queries) == 1
        for training, count in ((True, call.backward), (False, call.forward - call.backward)):
            if count > 0:
                kind = kinds[training, mask, *(fields[name] for name in _KIND)]
                sizes = tuple(fields[name] for name in _SIZES)
                count += kind[sizes].calls if sizes in kind else 0  # Two kernels ran the same call.
                kind[sizes] = _Entry(_estimate(call, training, device), count, call, training)
    return [sorted(kind.values(), key=lambda entry: entry.work) for kind in kinds.values()]


def _estimate(call: Call, training: bool, device: str) -> float:
    """Roughly, a call's products. It only has to be in proportion to time among calls of like size."""
    sequences = max(len(call.queries), len(call.keys))
    scores = 0.0
    for queries, keys in zip(*(x * (sequences // len(x)) for x in (call.queries, call.keys)), strict=True):
        seen = keys - min(queries, keys) / 2 if call.right == 0 else keys
        if call.left is not None and call.right is not None:
            seen = min(seen, call.left + call.right + 1)
        scores += (queries and max(queries, _TILE)) * min(seen, call.chunk or seen)
    products = scores * call.batch / sequences * call.heads * (call.dim + call.value_dim)
    return (products + _LAUNCH[device]) * (3.5 if training else 1)


def _work(group: Sequence[_Entry]) -> float:
    return sum(entry.work * entry.calls for entry in group)


def _spread(group: Sequence[_Entry]) -> float:
    """How far one call may be from standing for the group. Calls of equal work still differ in shape."""
    return _work(group) * (1.1 - group[0].work / group[-1].work) if len(group) > 1 else 0


def _middle(group: Sequence[_Entry]) -> int:
    sums = list(itertools.accumulate(entry.work * entry.calls for entry in group))
    return bisect_left(sums, sums[-1] / 2)


def _representative(group: Sequence[_Entry]) -> Sampled:
    middle = group[_middle(group)]
    return Sampled(
        call=Call(**{name: getattr(middle.call, name) for name in _FIELDS}),
        training=middle.training,
        calls=sum(entry.calls for entry in group),
        weight=sum(entry.calls * (entry.work / middle.work) for entry in group),
    )
