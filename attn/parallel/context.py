"""The public object: shards tensors, and keeps the plans of recent batches."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attn.parallel import sharding
from attn.parallel.agreement import Agreements
from attn.parallel.all_gather import AllGather
from attn.parallel.all_to_all import HeadExchange, split_heads
from attn.parallel.documents import Deal, DocumentMask, Documents, lengths_of
from attn.parallel.masks import ZigzagMask
from attn.parallel.peers import Peers, peers_of
from attn.parallel.plan import Plan
from attn.parallel.ring import Ring
from attn.parallel.sharding import Layout
from attn.parallel.strategy import Strategy
from attn.parallel.zigzag import Zigzag, read
from attn.selection.choice import Explanation
from attn.spec.call import Extent, describe
from attn.spec.lengths import Integers, Lengths, Packing, may_read
from attn.spec.operands import Operands
from attn.spec.options import Options

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

STRATEGIES = ("ring", "all_gather", "all_to_all", "documents")
_KEPT = 32  # plans, and layouts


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
        self._plans: dict[Hashable, Plan] = {}
        self._deal = functools.lru_cache(_KEPT)(Deal)
        self._layout = functools.lru_cache(_KEPT)(Zigzag.spread)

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
            layout: Layout = self._deal(lengths_of(_as_packing(cu_seqlens)), self.size)
        else:
            layout = self._layout(self._zigzag(cu_seqlens, x.shape[dim]), self.size)
        if layout.total != x.shape[dim]:
            raise ValueError(
                f"cu_seqlens describes {layout.total} tokens, "
                f"but x has {x.shape[dim]} along dimension {x.dim() + dim}"
            )
        return sharding.take(x, layout.shard(self.rank, x.device), dim, fill)

    def unshard(
        self, x: Tensor, cu_seqlens: Integers | Packing | None = None, seq_dim: int | None = None
    ) -> Tensor:
        """The inverse of `shard`, on every rank. Its backward adds up the gradients of all ranks."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.unshard)(x, cu_seqlens, seq_dim)  # type: ignore[no-any-return]
        dim = _token_axis(x, cu_seqlens, seq_dim)
        if cu_seqlens is not None and self._strategy == "documents":
            layout: Layout = self._dealt(_as_packing(cu_seqlens), x.shape[dim], "x")
            x = sharding.widen(x, dim, max(layout.counts))
        else:
            zigzag = self._zigzag(cu_seqlens, x.shape[dim] * self.size)
            self._check_shard(zigzag, x.shape[dim], "x")
            layout = self._layout(zigzag, self.size)
        return sharding.join(sharding.gather(x, self._lines), layout.order(x.device), dim)

    def plan(
        self, operands: Operands, options: Options, lengths: Lengths | None, backend: str | None
    ) -> Plan:
        """For `attention`, which then runs it. The later layers of a batch only look it up."""
        packing = _on_host(lengths, operands.q.device)
        sides = () if packing is None else (packing.q, packing.kv)
        key = (
            operands.metadata(),
            tuple(operands.optional()),
            operands.needs_grad(),
            torch.are_deterministic_algorithms_enabled(),
            options,
            backend,
            tuple([side and (side.argument, side.host_cu, side.host_starts) for side in sides]),
        )
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = self._new_plan(operands, options, packing, backend)
            if len(self._plans) > _KEPT:
                del self._plans[next(iter(self._plans))]
        plan.bind(self._agreements.backend_for(plan.need))
        return plan

    def explain(
        self, operands: Operands, options: Options, lengths: Lengths | None, backend: str | None
    ) -> Explanation:
        """For `attn.explain`. Talks to no other rank."""
        packing = _on_host(lengths, operands.q.device)
        return self._agreements.explain(self._new_plan(operands, options, packing, backend).need)

    def _new_plan(
        self, operands: Operands, options: Options, packing: Packing | None, forced: str | None
    ) -> Plan:
        deterministic, paged = torch.are_deterministic_algorithms_enabled(), operands.block_table is not None
        call = describe(operands.metadata(), options, operands.needs_grad(), deterministic, paged)
        if unlisted := [x for x in (*call.features, *operands.optional()) if x not in Strategy.features]:
            raise ValueError(f"context parallelism by {self._strategy} takes no {', '.join(unlisted)}")
        if self._sm_margin and call.gpu is not None:
            count = torch.cuda.get_device_properties(call.device).multi_processor_count
            if self._sm_margin >= count:
                raise ValueError(f"sm_margin is {self._sm_margin}, but the GPU has {count} multiprocessors")
        call = call._replace(sm_margin=self._sm_margin)
        batch, tokens, packed = call.extent.batch, call.extent.max_q, operands.q.dim() == 3
        if tokens != call.extent.max_kv:
            raise ValueError(
                f"context parallelism serves self-attention only, but q has {tokens} tokens "
                f"and k has {call.extent.max_kv}"
            )
        if packed and packing is not None and self._strategy == "documents":
            deal = self._dealt(packing, tokens, "q")
            whole = call._replace(extent=Extent.of_lengths(deal.lengths, deal.lengths))
            fitted = call.fit(whole.extent, call.left, call.right)
            documents = DocumentMask(deal.lengths, deal.chunks, (fitted.left, fitted.right))
            return Plan(Documents, documents, whole, forced, self._outer)
        call = split_heads(call, self._inner.size)
        if packed and packing is not None:
            zigzag = Zigzag.packed(packing, tokens * self.size, self.size, self._pad)
            self._check_shard(zigzag, tokens, "q")
        else:
            zigzag = Zigzag.dense(tokens * self.size, self.size)
            if packing is not None and (padded := _right_padded(packing, batch, zigzag.widths[0])):
                zigzag, packed = padded, True
        if packed:
            extent = Extent.of_lengths(zigzag.lengths, zigzag.lengths)
        else:
            extent = Extent.dense(batch, zigzag.widths[0], zigzag.widths[0])
        fitted = call.fit(extent, call.left, call.right)
        mask = ZigzagMask(zigzag, (fitted.left, fitted.right), packed, self._outer.size)
        heads = None
        if self._inner.size > 1:
            layout = self._layout(zigzag.share(self._outer.size), self._inner.size)
            heads = HeadExchange(self._inner, layout.order(call.device))
        return Plan(self._scheme, mask, call._replace(extent=extent), forced, self._outer, heads)

    def _dealt(self, packing: Packing, tokens: int, name: str) -> Deal:
        """The layout of `packing`, in which this rank must hold `tokens`."""
        deal = self._deal(lengths_of(packing), self.size)
        if tokens != (held := deal.counts[self.rank]):
            raise ValueError(
                f"the documents hold {deal.total} tokens, of which rank {self.rank} has {held}, but {name} "
                f"has {tokens}. Pass the offsets of the whole documents, and a shard made with them"
            )
        return deal

    def _zigzag(self, cu_seqlens: Integers | Packing | None, tokens: int) -> Zigzag:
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


def _on_host(lengths: Lengths | None, device: torch.device) -> Packing | None:
    """A copy of raw lengths to the GPU would make every layer wait for it, and no kernel would read it."""
    if lengths is None or isinstance(lengths, Packing):
        return lengths
    return Packing(**lengths.given(), device="cpu" if may_read(device) else device)


def _as_packing(cu_seqlens: Integers | Packing) -> Packing:
    return cu_seqlens if isinstance(cu_seqlens, Packing) else Packing(cu_seqlens_q=cu_seqlens, device="cpu")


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
