"""One step of a model: its lengths are checked once, and each kind of layer is prepared once.

A caller passes every layer the same lengths, and `step_of` finds their step by them. A kernel gets the
caller's own tensors, which later layers check on the GPU. So a write that PyTorch does not count is still
followed, or caught.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from attn import torch_private
from attn.execution import arrangement
from attn.execution.checking import begin_check, checked_packing
from attn.execution.layer import Layer
from attn.selection import dispatch
from attn.spec.lengths import Lengths, Packing, RawLengths, may_read
from attn.spec.operands import Operands
from attn.spec.options import Options
from attn.spec.pages import check_page_numbers

_MOST_STEPS = 16
_MOST_KEPT = 128  # layers and reads of one step, which lasts for ever if no write to its tensors is counted


class Step:
    """Keeps the lengths and the block table, and no other tensor of its callers."""

    __slots__ = ("_layers", "read")

    def __init__(self) -> None:
        self.read: dict[Hashable, Any] = {}  # what the host has found in the lengths, by what it looked for
        self._layers: dict[Hashable, Layer] = {}

    def layer(
        self,
        operands: Operands,
        options: Options,
        lengths: Lengths | None,
        needs_lse: bool,
        forced: str | None,
    ) -> Layer:
        """For one call. `lengths` and the block table must be those that the step was found by."""
        q, k, v, _, _, sinks, slopes, mask = operands
        device = q.device
        kind = (
            (q.shape, q.stride(), q.dtype, device),
            (k.shape, k.stride(), k.dtype, k.device),
            (v.shape, v.stride(), v.dtype, v.device),
            mask is not None and (mask.shape, mask.stride(), mask.dtype),
            slopes is not None and slopes.shape,
            (sinks is None, options, needs_lse, forced, operands.needs_grad()),
            dispatch.conditions(),
            # What is made on one stream may not be ready on another.
            q.is_cuda and (torch_private.current_device(), torch_private.current_stream(device)),
        )
        layer = self._layers.get(kind)
        if layer is not None and layer.plan.is_usable():
            return layer
        if len(self._layers) + len(self.read) >= _MOST_KEPT:
            self._layers.clear()
            self.read.clear()
        plan = functools.partial(dispatch.plan_for, options=options, needs_lse=needs_lse, forced=forced)
        if lengths is None:
            layer = Layer(plan(operands, None), is_reusable=True)
        elif isinstance(lengths, RawLengths) and (
            layer := arrangement.live(operands, options, lengths, plan)
        ):
            layer = self._read_once(layer, operands, lengths)
        else:
            layer = arrangement.of_packing(operands, options, self.packing(lengths, operands), plan)
            if isinstance(lengths, RawLengths):  # that Packing is a copy
                layer = layer._replace(is_reusable=False)
        layer = layer.bound(operands)
        if layer.is_reusable:
            self._layers[kind] = layer
        return layer

    def packing(self, lengths: Lengths, operands: Operands) -> Packing:
        """The lengths, checked against the tensors and the block table."""
        packing, table, k = checked_packing(lengths, operands), operands.block_table, operands.k
        if table is None or not may_read(k.device) or packing.kv is None or packing.kv.host_cu is None:
            return packing
        if self.read.get(question := ("pages", k.shape[:2])) != packing.kv.host_cu:
            check_page_numbers(table.cpu(), packing.kv.host_lengths, *k.shape[:2])
            self.read[question] = packing.kv.host_cu
        return packing

    def _read_once(self, layer: Layer, operands: Operands, raw: RawLengths) -> Layer:
        """The host reads the caller's tensors for the first layer, so that a mistake raises ValueError."""
        question = ("lengths", operands.q.shape[:-2], operands.k.shape[:-2])
        if question in self.read or not may_read(operands.q.device):
            return layer
        wait_and_check = begin_check(raw, operands)

        def finish() -> None:
            wait_and_check()
            self.read[question] = True

        if layer.offsets is not None:
            finish()
            return layer
        # A cache's lengths change with every step. Clamped, they are safe, so the GPU works during the check.
        assert layer.used_kv is not None
        table = operands.block_table
        return layer._replace(
            used_kv=layer.used_kv.clamp(0, layer.plan.call.extent.max_kv),
            block_table=None if table is None else table.clamp(0, operands.k.shape[0] - 1),
            checks=(),
            finish_check=finish,
            is_reusable=False,
        )


def step_of(operands: Operands, lengths: Lengths | None) -> Step:
    """No tensor is kept from a capture, or given to one: its graph must own the memory that it uses."""
    if lengths is None:  # its layers hold no tensor
        return _recent()
    if not may_read(operands.q.device):
        return Step()
    if isinstance(lengths, RawLengths):
        return shared(operands.block_table, *lengths)
    return shared(operands.block_table, lengths)


def shared(*values: object) -> Step:
    """The step of all who pass these values, until a tensor among them is written.

    Values on the host cost nothing to read again, and inference tensors count no writes: they get a new step.
    """
    states, last = [], None
    for x in values:
        if x is None or x is last or type(x) is int or type(x) is Packing:
            continue
        last = x
        if not isinstance(x, Tensor) or x.is_cpu or (version := torch_private.version(x)) is None:
            return Step()
        states.append((version, x.data_ptr(), x.shape, x.stride(), x.dtype))  # `x.data = y` is not counted
    return _recent(*values, *states)


@functools.lru_cache(maxsize=_MOST_STEPS)  # It keeps the tensors alive, so no other can take their identity.
def _recent(*identity: object) -> Step:
    return Step()
