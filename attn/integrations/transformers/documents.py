"""Find the documents that are packed in a batch's rows. They are numbered upwards along each row."""

from __future__ import annotations

import torch
from torch import Tensor

from attn import torch_private
from attn.integrations.transformers.settings import refuse

_ADVICE = "Give the documents as cu_seq_lens_q and cu_seq_lens_k, or pass a 4D attention_mask"


def is_by_token(positions: object, batch: int, length: int) -> bool:
    """Ids with more axes are coordinates in an image or a video."""
    if not isinstance(positions, Tensor) or positions.dim() != 2:
        return False
    return positions.shape[1] == length and (positions.shape[0] == 1 or positions.shape[0] == batch)


def from_positions(positions: Tensor, real: Tensor | None) -> Tensor | None:
    """A document begins where the position ids of real tokens restart. None if they are known not to."""
    tracing = torch.compiler.is_compiling()
    positions = positions.long()
    if not tracing and bool((positions.diff() > 0).all()):
        return None
    if real is None:
        steps = positions.diff(prepend=positions[:, :1] - 1)
        lowest, counts = positions.amin(1, keepdim=True), steps == 1
    else:
        positions, columns = positions.expand_as(real), torch.arange(real.shape[1], device=real.device)
        latest = torch.where(real, columns, -1).cummax(1).values
        before = torch.nn.functional.pad(latest[:, :-1], (1, 0), value=-1)
        steps = torch.where(real & (before >= 0), positions - positions.gather(1, before.clamp(min=0)), 1)
        if not tracing and bool((steps > 0).all()):
            return None
        lowest = torch.where(real, positions, positions.amax()).amin(1, keepdim=True)
        counts = (steps == 1) | (steps == columns - before)  # ids may count the padding, or skip it
    restarts = (steps <= 0) & (positions == lowest) | (steps < 0) & (positions <= 1)
    is_packed = (restarts | counts).all()
    # Ids that only skip, repeat as an image's may, or never change, are one document's.
    _require(is_packed | (steps >= 0).all(), "position ids that fall, but do not count from a restart")
    restarts = restarts & is_packed & (positions != lowest).any()
    return restarts.cumsum(1) if tracing or restarts.any() else None


def from_offsets(cu_q: Tensor, cu_kv: Tensor | None, batch: int, length: int) -> Tensor:
    """For prefix sums over all rows' tokens, padding included."""
    if cu_kv is None or cu_kv.shape != cu_q.shape or cu_q.dim() != 1:
        refuse("cu_seq_lens_q without a cu_seq_lens_k of the same one-dimensional shape")
    _require((cu_q == cu_kv).all(), "cu_seq_lens_q and cu_seq_lens_k that differ")
    covers = (cu_q[0] == 0) & (cu_q[-1] == batch * length) & (cu_q.diff() >= 0).all()
    _require(covers, "cu_seq_lens_q that do not rise from 0 to the number of the layer's tokens")
    tokens = torch.arange(batch * length, device=cu_q.device).view(batch, length)
    return torch.bucketize(tokens, cu_q.long(), right=True)


def check_no_cache(documents: Tensor, shift: int | Tensor) -> None:
    """Nothing says which document the cached keys belong to."""
    is_one = (documents[:, 0] == documents[:, -1]).all()
    _require(is_one | (shift == 0), "packed documents on top of a filled cache")


def lengths_of(documents: Tensor, real: Tensor | None) -> Tensor:
    """How many real tokens each document has, row after row."""
    starts = torch.nn.functional.pad(documents.diff() != 0, (1, 0), value=True)
    numbers = starts.flatten().cumsum(0)
    counts = (numbers if real is None else numbers[real.flatten()]).bincount()
    return counts[counts > 0]


def _require(condition: Tensor, what: str) -> None:
    if torch.compiler.is_compiling():
        torch_private.assert_async(condition, "attn cannot express " + what)
    elif not condition:
        refuse(what, _ADVICE)
