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
    is_fused = getattr(model, "_supports_sdpa", False) or getattr(model, "_supports_flash_attn", False)
    if not is_fused and model.__module__.startswith("transformers.models."):
        SETTINGS.eager_only.add(model.__module__)
    names = _namespaces(model)
    layers = [x for module in names for x in list(module.values()) if _is_layer(x)]
    if not any("ALL_ATTENTION_FUNCTIONS" in module for layer in layers for module in _namespaces(layer)):
        if not any(re.search("Attention|Attn", layer.__name__) for layer in layers):
            return True  # it has none, or only joins other models
        _report(model.__name__)
        return False
    for module in names:  # some layers are picked from a table, by the implementation's name
        for name, table in module.items():
            if name.endswith("_ATTENTION_CLASSES") and "eager" in table:
                table[NAME] = functools.partial(_own_layer, table["eager"])
    return True


def _namespaces(layer: type) -> list[dict[str, Any]]:
    """The globals of the modules that define it and its bases, less those that every model has."""
    homes = {base.__module__ for base in layer.__mro__ if _is_layer(base)}
    homes -= {"transformers.modeling_utils", torch.nn.Module.__module__}
    return [vars(sys.modules[home]) for home in homes if home in sys.modules]


def _is_layer(value: object) -> bool:
    return isinstance(value, type) and torch.nn.Module in value.__mro__


def _own_layer(layer: type, *args: Any, **kwargs: Any) -> Any:
    _report(layer.__name__)
    return layer(*args, **kwargs)


def _report(name: str) -> None:
    what = f"{name} computes attention itself, outside Transformers' AttentionInterface"
    if SETTINGS.cp is not None:
        refuse(f"context parallelism here: {what}", "Register without cp")
    warnings.warn(f"{what}, so that attention does not run on attn", FallbackWarning, stacklevel=2)
