"""Draw cases. A case has facets, such as its lengths or its mask, and each can be drawn again by itself."""

import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from attn_qa.fuzz.fit import fit
from attn_qa.witness.fuzzing import program, strides
from attn_qa.witness.fuzzing.case import Case
from attn_qa.witness.fuzzing.subject import Subject

T = TypeVar("T")
Changes = dict[str, Any]

_MOST_SCORES = {"cuda": 2**24, "cpu": 2**18}
_MOST_ELEMENTS = {"cuda": 2**24, "cpu": 2**19}
# How often each is drawn again, in the order in which a new case draws them.
_FACETS = {
    **{"dtype": 1, "layout": 2, "dims": 2, "groups": 1, "heads": 1, "batch": 2, "lengths": 8, "cache": 2},
    **{"window": 3, "scale": 1, "softcap": 1, "alibi": 1, "sinks": 1, "mask": 2, "pattern": 3},
    **{"backward": 1, "dropout": 1, "deterministic": 1, "lse": 1, "num_splits": 2, "settings": 1},
    **{"strides": 4, "dout": 2, "values": 8, "poison": 1},
}
_IN_ONE_FACET = 0.25  # Such a pair finds a cache with a short key. Other steps cover more ground.
# A recorded call keeps its kind: its model will not change its dtype or its heads.
_NEAR = ("batch", "lengths", "pattern", "strides", "dout", "values", "poison")
# What public reports name most is drawn so many times as often.
_OFTEN_REPORTED = {
    "raised scores": 3,
    "lowered scores": 3,
    "large scores": 2,
    "sink token": 2,
    "whole rows": 3,
}
_USUAL_DIMS = (64, 64, 64, 128, 128, 128, 32, 96, 192, 256)
_UNEQUAL_DIMS = ((192, 128), (192, 128), (128, 64), (64, 128), (64, 256))
_OTHER_TILES = (16, 32, 48, 80, 96, 112, 144, 160, 176, 208, 224)


class Drawer:
    def __init__(self, subject: Subject, device: str, lot: random.Random, near: Sequence[Case] = ()) -> None:
        """With `near`, it stays close to those cases."""
        self.subject, self.lot, self._device, self._near = subject, lot, device, near
        self._origin: Case | None = None

    def new(self) -> Case:
        if self._near:
            self._origin = self.lot.choice(self._near)
            return fit(self._origin.but(poison=True, seed=self.lot.randrange(1000)), self.subject)
        while True:
            case = Case()
            for facet in _FACETS:
                case = case.but(**self._draw(facet, case))
            if self._is_affordable(case := fit(case, self.subject)):
                return case

    def beside(self, case: Case) -> Case:
        """A case that differs in one facet or in several. One that must be compiled anew is rarer."""
        facets = [facet for facet in _FACETS if not self._near or facet in _NEAR]
        compiled = [facet for facet in facets if facet in self.subject.compiles.split()]
        compiles = bool(compiled) and self._chance(0.12 / self.subject.compile_seconds**0.75)
        if not compiles:
            facets = [facet for facet in facets if facet not in compiled]
        for _ in range(20):
            if self._chance(_IN_ONE_FACET):
                own = [facet for facet in facets if (facet in compiled) == compiles]
                chosen = self.lot.choices(own, [_FACETS[facet] for facet in own])
            elif compiled and not compiles:
                chosen = [facet for facet in facets if self._chance(_FACETS[facet] / 8)]
            else:
                chosen = [facet for facet in facets if self._chance(0.7)]
            other = case
            for facet in chosen:
                other = other.but(**self._draw(facet, other))
            if (other := fit(other, self.subject)) != case and self._is_affordable(other):
                return other
        return case.but(seed=case.seed + 1)

    def length(self, longest: int = 640) -> int:
        """Mostly at or beside the edge of a half tile."""
        lot, kind = self.lot, self.lot.random()
        if kind < 0.55:
            edge = 64 * lot.choice((1, 1, 2, 2, 3, 3, 4, 5, 6, 8, lot.randint(1, 10)))
            length = edge + lot.choice((0, 0, 0, -1, 1))
        elif kind < 0.65:
            length = lot.choice(_OTHER_TILES) * lot.choice((1, 1, 2)) + lot.choice((0, -1, 1))
        elif kind < 0.8:
            length = lot.choice((0, 1, 1, 1, 1, 2, 3, 7, 8))
        elif kind < 0.93:
            length = lot.randint(1, 640)
        else:
            return min(64 * lot.randint(11, 130) + lot.choice((0, -1, 1)), longest * 16)
        return length if length <= longest else self.length(longest)

    def _draw(self, facet: str, case: Case) -> Changes:
        changes: Changes = getattr(self, f"_{facet}")(case)
        return changes

    def _is_affordable(self, case: Case) -> bool:
        if self._near:
            return True
        rows = case.batch * (case.heads * max(case.queries) + case.kv_heads * case.room)
        return case.scores <= _MOST_SCORES[self._device] and rows * case.dim <= _MOST_ELEMENTS[self._device]

    def _chance(self, share: float) -> bool:
        return self.lot.random() < share

    def _seldom(self, share: float, choices: Sequence[T] | Callable[[], T], usual: T) -> T:
        if not self._chance(share):
            return usual
        return choices() if callable(choices) else self.lot.choice(choices)

    def _dtype(self, case: Case) -> Changes:
        dtypes = self.subject.dtypes
        return {"dtype": self.lot.choices(dtypes, (6, 3, 1.5, 0.5)[: len(dtypes)])[0]}

    def _layout(self, case: Case) -> Changes:
        layouts = list(self.subject.takes)
        usual = [{"dense": 5, "packed": 2.5}.get(layout, 1.5) for layout in layouts]
        # A layout with few features has little to search.
        weights = [
            share * len(self.subject.takes[layout].split())
            for share, layout in zip(usual, layouts, strict=True)
        ]
        return {"layout": self.lot.choices(layouts, weights)[0]}

    def _dims(self, case: Case) -> Changes:
        dim = self._seldom(0.25, range(8, 257, 8), self.lot.choice(_USUAL_DIMS))
        dim = self._seldom(0.03, range(1, 257), dim)
        unequal = (*_UNEQUAL_DIMS, (dim, self.lot.randrange(8, 257, 8)))
        dim, value_dim = self._seldom(0.12, unequal, (dim, dim))
        return {"dim": dim, "value_dim": value_dim}

    def _groups(self, case: Case) -> Changes:
        return {"heads": case.kv_heads * self._seldom(0.4, (2, 2, 3, 4, 4, 5, 8, 16), 1)}

    def _heads(self, case: Case) -> Changes:
        kv_heads = self.lot.choice((1, 1, 2, 2, 2, 3, 4, 8, 17))
        return {"kv_heads": kv_heads, "heads": kv_heads * case.group}

    def _batch(self, case: Case) -> Changes:
        if self._origin:
            return {"batch": self.lot.randint(1, self._origin.batch + 1)}
        return {"batch": self.lot.choice((1, 1, 2, 2, 2, 3, 3, 4, 5, 8, 33, 140))}

    def _lengths(self, case: Case) -> Changes:
        if self._origin:
            return self._lengths_near(self._origin)
        keys = tuple(self.length() for _ in range(self.lot.choice((1, 2, 3, 3, 5, 5, 5))))
        kinds = {
            "decoding": (self.lot.choice((1, 1, 1, 2, 4, 16)),),  # With or without a draft.
            "self-attention": keys,
            "decoding beside prefill": tuple(length if i % 2 else 1 for i, length in enumerate(keys)),
            "cross-attention": tuple(self.length() for _ in keys),
        }
        shares = {"dense": (1, 5, 0, 4), "packed": (0.5, 3.5, 3, 3), "padded": (1, 4, 2, 3)}
        (queries,) = self.lot.choices(list(kinds.values()), shares.get(case.layout, (4, 1, 3, 2)))
        return {"queries": queries, "keys": keys, "spare": self._seldom(0.7, (1, 7, 64, 200), 0)}

    def _lengths_near(self, origin: Case) -> Changes:
        """Another batch of the same job: its sequences end a little sooner or later, or much sooner."""
        step, offset = self.lot.choice((1, 16, 64, 64, 128)), self.lot.choice((0, 0, -1, 1))
        share = self.lot.choice((1, 1, self.lot.random()))

        def moved(lengths: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(n if n <= 1 else max(1, round(n * share / step) * step + offset) for n in lengths)

        return {"queries": moved(origin.queries), "keys": moved(origin.keys)}

    def _cache(self, case: Case) -> Changes:
        return {
            "page_size": self.lot.choice((1, 5, 16, 16, 64, 128, 256, 256)),
            "left_padding": self._seldom(0.15, (1, 5, 64, 130), 0),
            "shuffled": self._chance(0.15),
            "appended": self._seldom(0.15, (1, 1, max(case.queries)), 0),
        }

    def _window(self, case: Case) -> Changes:
        left, right = self.lot.choices(
            (
                (None, None),
                (None, 0),
                (self.length(), 0),
                (self.length(), self.length()),
                (self.length(), None),
            ),
            (4, 4, 1.5, 0.7, 0.3),
        )[0]
        left, right = self._seldom(0.03, [(None, self.length())], (left, right))
        return {"left": left, "right": right, "chunk": self._seldom(0.05, (1, 16, 64, 100, 256), 0)}

    def _scale(self, case: Case) -> Changes:
        return {"scale": self._seldom(0.25, (1.0, 1.0, 0.3, 0.3, 0.02, 0.02, 0.001, 0.0, -0.1), None)}

    def _softcap(self, case: Case) -> Changes:
        return {"softcap": self._seldom(0.12, (1.0, 15.0, 50.0), 0.0)}

    def _alibi(self, case: Case) -> Changes:
        return {"alibi": self._chance(0.1)}

    def _sinks(self, case: Case) -> Changes:
        return {"sinks": self._chance(0.12)}

    def _mask(self, case: Case) -> Changes:
        if self._chance(0.65):
            return {"mask": ""}
        axes = self.lot.choice(("bhqk", "bqk", "bqk", "qk", "qk", "hqk", "bk", "k", "bq"))
        kind = {"mask_axes": axes, "float32_mask": self._chance(0.15)}
        hidden = "False" if self._chance(0.3) else "-inf"
        return kind | self._pattern(case.but(mask="noise", hidden=hidden))

    def _pattern(self, case: Case) -> Changes:
        """Other numbers in a mask of the same kind."""
        if not case.mask:
            return {}
        is_boolean = case.hidden == "False"
        patterns = [each for each in program.MASKS if not (is_boolean and each == "noise")]
        (pattern,) = self.lot.choices(patterns, [_OFTEN_REPORTED.get(each, 1) for each in patterns])
        hidden = "False" if is_boolean else self.lot.choice(("-inf", "lowest", "-1e9", "-1e4"))
        return {"mask": pattern, "hidden": hidden}

    def _backward(self, case: Case) -> Changes:
        return {"backward": self._chance(0.75)}

    def _dropout(self, case: Case) -> Changes:
        return {"dropout": self._seldom(0.06, (0.1, 0.5), 0.0)}

    def _deterministic(self, case: Case) -> Changes:
        return {"deterministic": self._chance(0.15)}

    def _lse(self, case: Case) -> Changes:
        return {"lse": self._chance(0.4), "lse_grad": self._chance(0.3)}

    def _num_splits(self, case: Case) -> Changes:
        return {"num_splits": self._seldom(0.5, (1, 1, 1, 1, 1, 1, 2, 3, 8), None)}

    def _settings(self, case: Case) -> Changes:
        own = self.subject.settings.items()
        return {"settings": {name: self.lot.choice(values) for name, values in own if self._chance(0.35)}}

    def _place(self) -> str:
        kinds = (("",), strides.ORDERS, strides.GAPS, strides.BROADCASTS, strides.UNALIGNED)
        return self.lot.choice(self.lot.choices(kinds, (3, 4, 3, 1.5, 0.5))[0])

    def _strides(self, case: Case) -> Changes:
        """Mostly of one tensor, or a library's refusal of one place would hide all the others."""
        places = {"dout": case.strides.get("dout", "")}
        if self._chance(0.2):  # As a model makes all three.
            places |= dict.fromkeys("qkv", self.lot.choice(("heads first", "fused")))
        for name in ("q", "k", "v", "mask"):
            places[name] = self._seldom(0.2, self._place, places.get(name, ""))
        return {"strides": places}

    def _dout(self, case: Case) -> Changes:
        return {"strides": case.strides | {"dout": self._seldom(0.6, self._place, "")}}

    def _values(self, case: Case) -> Changes:
        kinds = list(program.VALUES)
        (values,) = self.lot.choices(kinds, [_OFTEN_REPORTED.get(kind, 1) for kind in kinds])
        return {
            "values": values if self._chance(0.8) else "",
            "strength": self.lot.choice((0.25, 1.0, 1.0, 4.0)),
            "seed": self.lot.randrange(1000),
        }

    def _poison(self, case: Case) -> Changes:
        return {"poison": self._chance(0.7)}
