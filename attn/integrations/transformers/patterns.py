"""Recognise the mask functions that Transformers composes. Any other is evaluated as a matrix."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_HOME = "transformers.masking_utils"


class Pattern(NamedTuple):
    """All that must hold for a query to see a key, padding apart."""

    left: int | None = None
    right: int | None = None
    documents: Tensor | None = None  # (batch, tokens): equal numbers see each other
    chunks: tuple[int, Tensor] | None = None  # their size, and where each row's first one starts
    positions: Tensor | None = None  # (batch, tokens), if the window is measured in these

    def is_window(self) -> bool:
        return self.documents is None and self.chunks is None and self.positions is None


def read_pattern(function: Callable[..., Any]) -> Pattern | None:
    if not torch.compiler.is_compiling():
        return _narrowed(Pattern(), function)
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

    # The compiler cannot look inside a closure.
    if function is causal_mask_function:
        return Pattern(right=0)
    return Pattern() if function is bidirectional_mask_function else None


def _narrowed(pattern: Pattern | None, function: Callable[..., Any]) -> Pattern | None:
    if pattern is None:
        return None
    maker, values = _origin(function)
    left, right = pattern.left, pattern.right
    match maker:
        case "bidirectional_mask_function":
            return pattern
        case "causal_mask_function":
            return pattern._replace(right=0)
        case "sliding_window_overlay" if values["sliding_window"] > 0:
            return pattern._replace(left=_least(left, values["sliding_window"] - 1))
        case "sliding_window_bidirectional_overlay" if values["sliding_window"] >= 0:
            reach = values["sliding_window"]
            return pattern._replace(left=_least(left, reach), right=_least(right, reach))
        case "packed_sequence_mask_function" if pattern.documents is None:
            return pattern._replace(documents=values["packed_sequence_mask"])
        case "chunked_overlay" if pattern.chunks is None:
            return pattern._replace(chunks=(values["chunk_size"], values["left_padding"]))
        case "remap_positions_for_packed_sequence" if pattern.positions is None:
            return _narrowed(pattern._replace(positions=values["position_ids"]), values["mask_function"])
        case "and_masks":
            for part in values["mask_functions"]:
                pattern = _narrowed(pattern, part)
            return pattern
        case "or_masks":
            parts = [part for part in values["mask_functions"] if not _has_no_blocks(part)]
            return _narrowed(pattern, parts[0]) if len(parts) == 1 else None
    return None


def _has_no_blocks(function: Callable[..., Any]) -> bool:
    """Whether it lets each image's tokens see each other, in a batch that has no image."""
    maker, values = _origin(function)
    return maker == "blockwise_overlay" and bool((values["block_sequence_ids"] < 0).all())


def _origin(function: Callable[..., Any]) -> tuple[str | None, dict[str, Any]]:
    """The function of Transformers that made this one, and the values that it closed over."""
    if getattr(function, "__module__", None) != _HOME or not hasattr(function, "__code__"):
        return None, {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return function.__qualname__.partition(".")[0], {name: cell.cell_contents for name, cell in cells}


def _least(side: int | None, other: int) -> int:
    return other if side is None else min(side, other)
