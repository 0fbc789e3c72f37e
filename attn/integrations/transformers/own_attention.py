"""Say so when a model computes attention itself, and let it. Transformers has no hook for that."""

from __future__ import annotations

import functools
import re
import sys
import warnings
from typing import Any

import torch

from attn.errors import FallbackWarning
from attn.integrations.transformers.settings import NAME, PAGED_NAME, SETTINGS, refuse


def watch(base: Any) -> None:
    """Wrap the method of PreTrainedModel that vets an implementation's name as a model is built."""
    vet = base.get_correct_attn_implementation
    if getattr(vet, "watched_by_attn", False):
        return

    @functools.wraps(vet)
    def watched(model: torch.nn.Module, requested_attention: str | None, *args: Any, **kwargs: Any) -> Any:
        if requested_attention in (NAME, PAGED_NAME) and not _admit(type(model)):
            requested_attention = None
        return vet(model, requested_attention, *args, **kwargs)

    watched.watched_by_attn = True  # type: ignore[attr-defined]
    base.get_correct_attn_implementation = watched


def _admit(model: type) -> bool:
    """False if none of its attention layers would call attn."""
    homes = {base.__module__ for base in model.__mro__ if issubclass(base, torch.nn.Module)}
    homes -= {"transformers.modeling_utils", torch.nn.Module.__module__}
    names = [vars(sys.modules[home]) for home in homes if home in sys.modules]
    if not any("ALL_ATTENTION_FUNCTIONS" in module for module in names):
        if not any(_is_attention(value, homes) for module in names for value in list(module.values())):
            return True  # it has none, or only joins other models
        _report(model.__name__)
        return False
    for module in names:  # some layers are picked from a table, by the implementation's name
        for name, table in module.items():
            if name.endswith("_ATTENTION_CLASSES") and "eager" in table:
                table[NAME] = functools.partial(_own_layer, table["eager"])
    return True


def _is_attention(value: object, homes: set[str]) -> bool:
    is_layer = isinstance(value, type) and issubclass(value, torch.nn.Module) and value.__module__ in homes
    return is_layer and re.search("Attention|Attn", value.__name__) is not None  # type: ignore[attr-defined]


def _own_layer(layer: type, *args: Any, **kwargs: Any) -> Any:
    _report(layer.__name__)
    return layer(*args, **kwargs)


def _report(name: str) -> None:
    what = f"{name} computes attention itself, outside Transformers' AttentionInterface"
    if SETTINGS.cp is not None:
        refuse(f"context parallelism here: {what}", "Register without cp")
    warnings.warn(f"{what}, so that attention does not run on attn", FallbackWarning, stacklevel=2)
