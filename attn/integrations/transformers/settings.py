"""What `register` was given, and how the integration says no."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from attn.parallel import ContextParallel

NAME, PAGED_NAME = "attn", "paged|attn"


@dataclass
class Settings:
    cp: ContextParallel | None = None
    ignored: frozenset[str] = frozenset()
    # Python modules of Transformers' models that run only on `eager`, which never reads `is_causal`.
    eager_only: set[str] = field(default_factory=set)


SETTINGS = Settings()


def refuse(what: str, advice: str = 'Use attn_implementation="eager" for this') -> NoReturn:
    raise NotImplementedError(f"attn cannot express {what}. {advice}.")
