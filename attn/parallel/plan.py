"""What a batch decides once for one kind of layer, and running that under autograd."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from attn.backends.base import Backend
from attn.execution.derivatives import first_order
from attn.execution.sinks import add_sinks_, sinks_gradient
from attn.parallel.agreement import Need
from attn.parallel.all_to_all import HeadExchange
from attn.parallel.documents import DocumentMask
from attn.parallel.masks import ZigzagMask
from attn.parallel.peers import Peers
from attn.parallel.strategy import Attended, Strategy
from attn.spec.call import Call


class Plan:
    """It holds none of a call's tensors, so all layers share it."""

    def __init__(
        self,
        scheme: type[Strategy],
        mask: ZigzagMask | DocumentMask,
        whole: Call,
        forced: str | None,
        peers: Peers,
        heads: HeadExchange | None = None,
    ) -> None:
        self.need = Need(whole, scheme.block_calls(mask, whole), mask.digest, forced)
        self._scheme, self._mask, self._peers, self._heads = scheme, mask, peers, heads
        self._backend: Backend | None = None

    def bind(self, backend: Backend) -> None:
        """Works out this rank's schedule, for the backend that the ranks have agreed on."""
        if backend is not self._backend:
            self._schedule = self._scheme(self._mask, self.need.whole, backend, self._peers)
            self._backend = backend

    def run(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.need.whole.extent.packed and q.dim() == 4:  # a dense batch with right padding
            out, lse = self.run(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), sinks)
            return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)
        if self._heads is None:
            return _Attention.apply(self._schedule, q, k, v, sinks)  # type: ignore[no-any-return]
        out, lse = _Attention.apply(self._schedule, *self._heads.inputs(q, k, v, sinks))
        return self._heads.results(out, lse)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, schedule: Strategy, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out, lse, seeds = schedule.forward(q, k, v)
        if sinks is not None:
            out, with_sinks = add_sinks_(out, lse, sinks)
            lse = with_sinks.masked_fill_(lse == -math.inf, -math.inf)  # only padding sees no key
        ctx.schedule = schedule
        ctx.save_for_backward(q, k, v, sinks, out, lse, *seeds)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, given: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse, *seeds = ctx.saved_tensors
        dout = torch.zeros_like(out) if given is None else given

        def gradients() -> tuple[Tensor | None, ...]:
            dsinks = sinks_gradient(sinks, dout, out, lse) if ctx.needs_input_grad[4] else None
            return None, *ctx.schedule.backward(dout, q, k, v, Attended(out, lse, seeds)), dsinks

        return first_order(gradients, out, dout)
