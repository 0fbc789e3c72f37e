"""Fold a few rows into a packed tensor in place, in float32, leaving its other tokens alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attn.parallel.merge import fused_kernels


class Scatter:
    """Rows belong to the tokens of `spans`, laid end to end. Several may belong to one token.

    The tensors that are written to must be contiguous.
    """

    def __init__(self, spans: Sequence[range], dtype: torch.dtype, device: torch.device) -> None:
        self._first, self._stop = min(span.start for span in spans), max(span.stop for span in spans)
        layers: list[list[tuple[range, int]]] = []  # in which no token comes twice
        row = 0
        for span in spans:
            for layer in layers:
                if all(span.stop <= other.start or other.stop <= span.start for other, _ in layer):
                    layer.append((span, row))
                    break
            else:
                layers.append([(span, row)])
            row += len(span)
        width = self._stop - self._first
        places = torch.full((len(layers) * width,), -1, dtype=torch.int32, device="cpu")
        for number, layer in enumerate(layers):
            for span, row in layer:
                start = number * width + span.start - self._first
                torch.arange(row, row + len(span), out=places[start : start + len(span)])
        self._places = places.view(-1, width).to(device)  # each token's row in each layer, or -1
        fused = fused_kernels(dtype, device)
        self._fused = fused and fused.Rows(self._first, self._places)

    def add_(self, *pairs: tuple[Tensor, Tensor]) -> None:
        """One or two targets, each with the rows to add to it."""
        if self._fused:
            self._fused.add(*[x.contiguous() for pair in pairs for x in pair])
            return
        for x, rows in pairs:
            target = x[self._first : self._stop]
            total = target.to(torch.promote_types(x.dtype, torch.float32))
            for places in self._places:
                total += rows[places].masked_fill_((places < 0)[:, None, None], 0)
            target.copy_(total)

    def merge_(self, out: Tensor, lse: Tensor, rows: Tensor, rows_lse: Tensor) -> None:
        """Merges outputs and their LSEs, which must be finite."""
        if self._fused:
            self._fused.merge(out, lse, rows.contiguous(), rows_lse.contiguous())
            return
        target, total_lse = out[self._first : self._stop], lse[:, self._first : self._stop]
        total = target.to(lse.dtype)
        for places in self._places:
            its_lse = rows_lse[:, places].masked_fill_(places < 0, -math.inf)
            values = rows[places].masked_fill_((places < 0)[:, None, None], 0).to(lse.dtype)
            total.lerp_(values, (its_lse - total_lse).sigmoid_().T[..., None])
            total_lse.copy_(torch.logaddexp(total_lse, its_lse))
        target.copy_(total)
