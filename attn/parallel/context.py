"""The public object: shards tensors, and runs a call across ranks under autograd."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from attn.backends.base import Backend
from attn.execution.derivatives import first_order
from attn.execution.sinks import add_sinks_, sinks_gradient
from attn.parallel import documents, sharding
from attn.parallel.agreement import Agreements, Need
from attn.parallel.all_gather import AllGather
from attn.parallel.all_to_all import HeadExchange, split_heads
from attn.parallel.documents import DocumentMask, Documents
from attn.parallel.masks import ZigzagMask
from attn.parallel.peers import Peers, peers_of
from attn.parallel.ring import Ring
from attn.parallel.strategy import Attended, Strategy, ZigzagStrategy
from attn.parallel.zigzag import Zigzag, order_of, read
from attn.selection.choice import Explanation
from attn.spec.call import Call, Extent
from attn.spec.lengths import Integers, Packing

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

STRATEGIES = ("ring", "all_gather", "all_to_all", "documents")
_PLANS = 32


class ContextParallel:
    """Spreads every sequence over the ranks of `group`: a process group, a DeviceMesh, or None for all.

    Give `attention` the shards that `shard` makes, the offsets of the whole sequences, and this as `cp`.
    A two-dimensional mesh runs `strategy` along its first dimension and all-to-all along its second.
    "documents" deals out a packed batch by cost, and takes any lengths. With `pad` the other strategies take
    them too: shards then hold padding, which nothing sees. FA3 leaves `sm_margin` multiprocessors to NCCL.
    """

    def __init__(
        self,
        group: ProcessGroup | DeviceMesh | None = None,
        strategy: str = "ring",
        *,
        pad: bool = False,
        sm_margin: int = 0,
    ) -> None:
        if strategy not in STRATEGIES:
            raise ValueError(f"strategy must be one of {', '.join(map(repr, STRATEGIES))}, got {strategy!r}")
        if type(sm_margin) is not int or sm_margin < 0:
            raise ValueError(f"sm_margin must be an int of at least 0, got {sm_margin!r}")
        lines = peers_of(group)
        if strategy in ("all_to_all", "documents") and len(lines) == 2:
            raise ValueError(
                "a two-dimensional mesh runs all-to-all along its second dimension; "
                "strategy names the first, and must be 'ring' or 'all_gather'"
            )
        if len(lines) == 1:
            lines.insert(0 if strategy == "all_to_all" else 1, Peers())
        self._outer, self._inner = self._lines = lines
        self._strategy, self._pad, self._sm_margin = strategy, bool(pad), sm_margin
        self._scheme = AllGather if strategy == "all_gather" and self._outer.size > 1 else Ring
        self._agreements = Agreements(lines, strategy)
        self._plans: dict[Hashable, _Plan] = {}

    @property
    def rank(self) -> int:
        return self._outer.rank * self._inner.size + self._inner.rank

    @property
    def size(self) -> int:
        return self._outer.size * self._inner.size

    @property
    def strategy(self) -> str:
        return self._strategy

    def __repr__(self) -> str:
        return f"<ContextParallel {self._strategy}, rank {self.rank} of {self.size}, pad={self._pad}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> ContextParallel:
        """A copied model talks to the same ranks."""
        return self

    def shard(
        self,
        x: Tensor,
        cu_seqlens: Integers | Packing | None = None,
        seq_dim: int | None = None,
        *,
        fill: float = 0,
    ) -> Tensor:
        """This rank's tokens of `x`, with `fill` for padding. Talks to no other rank.

        `seq_dim` is 1 by default, or 0 with `cu_seqlens`, which describes the whole sequences.
        """
        if torch.compiler.is_compiling():  # the layout is worked out on the host
            return torch.compiler.disable(self.shard)(x, cu_seqlens, seq_dim, fill=fill)  # type: ignore[no-any-return]
        dim = _token_axis(x, cu_seqlens, seq_dim)
        if cu_seqlens is not None and self._strategy == "documents":
            lengths = documents.lengths_of(_as_packing(cu_seqlens))
            _check_whole(x, dim, sum(lengths))
            return sharding.select(x, documents.tokens_of(lengths, self.size, self.rank, x.device), dim)
        layout = self._token_layout(cu_seqlens, x.shape[dim])
        _check_whole(x, dim, sum(layout.lengths))
        count = sum(layout.widths) // self.size
        own = slice(self.rank * count, (self.rank + 1) * count)
        return sharding.take(x, order_of(layout, self.size, x.device), dim, own, fill)

    def unshard(
        self, x: Tensor, cu_seqlens: Integers | Packing | None = None, seq_dim: int | None = None
    ) -> Tensor:
        """The inverse of `shard`, on every rank. Its backward adds up the gradients of all ranks."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.unshard)(x, cu_seqlens, seq_dim)  # type: ignore[no-any-return]
        dim = _token_axis(x, cu_seqlens, seq_dim)
        if cu_seqlens is not None and self._strategy == "documents":
            lengths = documents.lengths_of(_as_packing(cu_seqlens))
            documents.check_shard(lengths, self.size, self.rank, x.shape[dim], "x")
            places, widest = documents.places_of(lengths, self.size, x.device)
            return sharding.join(sharding.gather(sharding.widen(x, dim, widest), self._lines), places, dim)
        layout = self._token_layout(cu_seqlens, x.shape[dim] * self.size)
        self._check_shard(layout, x.shape[dim], "x")
        return sharding.join(
            sharding.gather(x, self._lines), order_of(layout, self.size, x.device).to_whole, dim
        )

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        call: Call,
        packing: Packing | None,
        backend: str | None,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """For `attention`, which has checked the tensors and described them as if they were dense."""
        need, schedule, heads = self.plan(call, packing, q.dim() == 3)
        run = _Run(schedule, self._agreements.backend_for(need, backend), self._outer, heads)
        if not (need.whole.extent.packed and q.dim() == 4):
            return _Attention.apply(q, k, v, sinks, run)[:2]  # type: ignore[no-any-return]
        out, lse, _ = _Attention.apply(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), sinks, run)
        return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)

    def explain(self, call: Call, packing: Packing | None, backend: str | None, packed: bool) -> Explanation:
        """For `attn.explain`. Talks to no other rank."""
        return self._agreements.explain(_need(self._scheme, *self._describe(call, packing, packed)), backend)

    def plan(self, call: Call, packing: Packing | None, packed: bool) -> _Plan:
        """All that is worked out on the host for one batch. Its later layers only look it up."""
        sides = () if packing is None else (packing.q, packing.kv)
        key = call, packed, *(side and (side.argument, side.host_cu, side.host_starts) for side in sides)
        if (plan := self._plans.get(key)) is None:
            mask, whole = self._describe(call, packing, packed)
            order = None
            if self._inner.size > 1:
                assert isinstance(mask, ZigzagMask)
                order = order_of(mask.layout.share(mask.ranks), self._inner.size, call.device)
            schedule = _schedule(self._scheme, mask, whole, self._outer.rank)
            plan = _Plan(_need(self._scheme, mask, whole), schedule, HeadExchange(self._inner, order))
            if len(self._plans) == _PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = plan
        return plan

    def _describe(
        self, call: Call, packing: Packing | None, packed: bool
    ) -> tuple[ZigzagMask | DocumentMask, Call]:
        """The mask that the outer ranks share, and the whole call on the heads that each of them has."""
        if unlisted := [name for name in call.features if name not in Strategy.features]:
            raise ValueError(f"context parallelism by {self._strategy} takes no {', '.join(unlisted)}")
        if self._sm_margin and call.gpu is not None:
            count = torch.cuda.get_device_properties(call.device).multi_processor_count
            if self._sm_margin >= count:
                raise ValueError(f"sm_margin is {self._sm_margin}, but the GPU has {count} multiprocessors")
        call = call._replace(optional=(), sm_margin=self._sm_margin)  # sinks reach no block
        batch, tokens = call.extent.batch, call.extent.max_q
        if tokens != call.extent.max_kv:
            raise ValueError(
                f"context parallelism serves self-attention only, but q has {tokens} tokens "
                f"and k has {call.extent.max_kv}"
            )
        if packed and packing is not None and self._strategy == "documents":
            lengths = documents.lengths_of(packing)
            documents.check_shard(lengths, self.size, self.rank, tokens, "q")
            extent = Extent.of_lengths(lengths, lengths)
            fitted = call.fit(extent, call.left, call.right)
            return DocumentMask(lengths, (fitted.left, fitted.right), self.size), call._replace(extent=extent)
        call = split_heads(call, self._inner.size)
        if packed and packing is not None:
            layout = Zigzag.packed(packing, tokens * self.size, self.size, self._pad)
            self._check_shard(layout, tokens, "q")
        else:
            layout = Zigzag.dense(tokens * self.size, self.size)
            if packing is not None and (padded := _right_padded(packing, batch, layout.widths[0])):
                layout, packed = padded, True
        if packed:
            extent = Extent.of_lengths(layout.lengths, layout.lengths)
        else:
            extent = Extent.dense(batch, layout.widths[0], layout.widths[0])
        fitted = call.fit(extent, call.left, call.right)
        mask = ZigzagMask(layout, (fitted.left, fitted.right), packed, self._outer.size)
        return mask, call._replace(extent=extent)

    def _token_layout(self, cu_seqlens: Integers | Packing | None, tokens: int) -> Zigzag:
        """`lengths` counts an unsharded tensor's tokens. With starts, those include its padding."""
        if cu_seqlens is None:
            return Zigzag.dense(tokens, self.size)
        packing = _as_packing(cu_seqlens)
        layout = Zigzag.packed(packing, tokens, self.size, self._pad)
        return layout.share(1) if packing.packed_sides()[0].host_starts else layout

    def _check_shard(self, layout: Zigzag, tokens: int, name: str) -> None:
        total = sum(layout.widths)
        if tokens * self.size != total:
            padded = "" if layout.widths == layout.lengths else " once padded"
            raise ValueError(
                f"the sequences hold {total} tokens{padded}, so each of {self.size} ranks needs "
                f"{total // self.size}, but {name} has {tokens}. Pass the offsets of the whole sequences, "
                "and a shard made with them"
            )


def _as_packing(cu_seqlens: Integers | Packing) -> Packing:
    return cu_seqlens if isinstance(cu_seqlens, Packing) else Packing(cu_seqlens_q=cu_seqlens, device="cpu")


def _check_whole(x: Tensor, dim: int, tokens: int) -> None:
    if tokens != x.shape[dim]:
        raise ValueError(
            f"cu_seqlens describes {tokens} tokens, but x has {x.shape[dim]} along dimension {x.dim() + dim}"
        )


def _token_axis(x: Tensor, cu_seqlens: object, seq_dim: int | None) -> int:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    dim = (1 if cu_seqlens is None else 0) if seq_dim is None else seq_dim
    if isinstance(dim, bool) or not isinstance(dim, int) or not -x.dim() <= dim < x.dim():
        raise ValueError(f"seq_dim is {dim!r}, but x has shape {tuple(x.shape)}")
    return dim % x.dim() - x.dim()


def _right_padded(packing: Packing, batch: int, width: int) -> Zigzag | None:
    """A dense batch with lengths is a packed one whose sequences all have the same width."""
    for side in packing.packed_sides():
        if side.argument.startswith("cu_") or side.starts is not None:
            raise ValueError(
                "prefix sums and starts describe packed input and need qkv_format='thd'; "
                "a dense format takes only seqlens_q and seqlens_kv, meaning right padding"
            )
    lengths, _ = read(packing)
    if len(lengths) != batch or max(lengths, default=0) > width:
        raise ValueError(
            f"the lengths {list(lengths)} do not fit a batch of {batch} with {width} tokens in all"
        )
    if sum(lengths) == batch * width:
        return None
    if packing.q is None or packing.kv is None:
        raise ValueError(
            "context parallelism serves self-attention only: pass seqlens_q and seqlens_kv alike"
        )
    return Zigzag((width,) * batch, lengths)


@functools.lru_cache(maxsize=_PLANS)
def _schedule(
    scheme: type[ZigzagStrategy], mask: ZigzagMask | DocumentMask, whole: Call, rank: int
) -> Strategy:
    return Documents(mask, whole, rank) if isinstance(mask, DocumentMask) else scheme(mask, whole, rank)


@functools.lru_cache(maxsize=_PLANS)
def _need(scheme: type[ZigzagStrategy], mask: ZigzagMask | DocumentMask, whole: Call) -> Need:
    if isinstance(mask, DocumentMask):
        return Need(whole, tuple(Documents.block_calls(mask, whole)), hash(mask.lengths))
    return Need(whole, tuple(scheme.block_calls(mask, whole)), hash(mask.layout))


class _Plan(NamedTuple):
    need: Need
    schedule: Strategy
    heads: HeadExchange


class _Run(NamedTuple):
    schedule: Strategy
    backend: Backend
    peers: Peers
    heads: HeadExchange


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, run: _Run
    ) -> tuple[Tensor, Tensor, Tensor]:
        schedule, backend, peers, heads = ctx.run = run
        q, k, v = map(heads.to_heads, (q, k, v))
        out, lse, seeds = schedule.forward(backend, peers, q, k, v)
        if sinks is not None:
            out, with_sinks = add_sinks_(out, lse, heads.own(sinks))
            lse = with_sinks.masked_fill_(lse == -math.inf, -math.inf)  # only padding sees no key
        link = q.new_empty(0)  # The rest may be exchanged copies, which do not lead back to the inputs.
        ctx.save_for_backward(link, q, k, v, sinks, out, lse, *seeds)
        ctx.set_materialize_grads(False)
        lse = heads.lse_to_tokens(lse)
        ctx.mark_non_differentiable(lse)
        return heads.to_tokens(out), lse, link

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        schedule, backend, peers, heads = ctx.run
        link, q, k, v, sinks, out, lse, *seeds = ctx.saved_tensors

        def gradients() -> tuple[Tensor | None, ...]:
            own_dout = heads.to_heads(out.new_zeros(heads.shape_of_tokens(out)) if dout is None else dout)
            dsinks = None
            if ctx.needs_input_grad[3]:
                dsinks = torch.zeros_like(sinks)
                heads.own(dsinks).copy_(sinks_gradient(heads.own(sinks), own_dout, out, lse))
            own = schedule.backward(backend, peers, own_dout, q, k, v, Attended(out, lse, seeds))
            return *map(heads.to_tokens, own), dsinks, None

        return first_order(gradients, link, dout)
