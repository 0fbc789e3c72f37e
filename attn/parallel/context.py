"""The public object: shards tensors, and runs a call across ranks under autograd."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from attn.backends.base import Backend
from attn.parallel import sharding
from attn.parallel.agreement import Agreements, Need
from attn.parallel.all_gather import AllGather
from attn.parallel.all_to_all import HeadExchange, split_heads
from attn.parallel.blocks import describe
from attn.parallel.layout import Layout, order_of, read
from attn.parallel.peers import Peers, peers_of
from attn.parallel.pieces import FROM_DIAGONAL, TO_DIAGONAL, UNMASKED, Mask
from attn.parallel.ring import Ring
from attn.parallel.strategy import Attended, Strategy
from attn.selection.choice import Explanation
from attn.spec.call import Call, Extent
from attn.spec.lengths import Integers, Packing

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

STRATEGIES = ("ring", "all_gather", "all_to_all")


class ContextParallel:
    """Spreads every sequence over the ranks of `group`: a process group, a DeviceMesh, or None for all.

    Give `attention` the shards that `shard` makes, the offsets of the whole sequences, and this as `cp`.
    A two-dimensional mesh runs `strategy` along its first dimension and all-to-all along its second.
    With `pad`, packed sequences of any length are taken: shards then hold padding, which nothing sees.
    """

    def __init__(
        self, group: ProcessGroup | DeviceMesh | None = None, strategy: str = "ring", *, pad: bool = False
    ) -> None:
        if strategy not in STRATEGIES:
            raise ValueError(f"strategy must be one of {', '.join(map(repr, STRATEGIES))}, got {strategy!r}")
        lines = peers_of(group)
        if strategy == "all_to_all" and len(lines) == 2:
            raise ValueError(
                "a two-dimensional mesh runs all-to-all along its second dimension; "
                "strategy names the first, and must be 'ring' or 'all_gather'"
            )
        if len(lines) == 1:
            lines.insert(0 if strategy == "all_to_all" else 1, Peers())
        self._outer, self._inner = self._lines = lines
        self._strategy, self._pad = strategy, bool(pad)
        self._scheme = AllGather if strategy == "all_gather" and self._outer.size > 1 else Ring
        self._agreements = Agreements(lines, strategy)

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
        layout = self._token_layout(cu_seqlens, x.shape[dim])
        if sum(layout.lengths) != x.shape[dim]:
            raise ValueError(
                f"cu_seqlens describes {sum(layout.lengths)} tokens, but x has {x.shape[dim]} along "
                f"dimension {x.dim() + dim}"
            )
        count = sum(layout.rooms) // self.size
        own = slice(self.rank * count, (self.rank + 1) * count)
        return sharding.take(x, order_of(layout, self.size, x.device), dim, own, fill)

    def unshard(
        self, x: Tensor, cu_seqlens: Integers | Packing | None = None, seq_dim: int | None = None
    ) -> Tensor:
        """The inverse of `shard`, on every rank. Its backward adds up the gradients of all ranks."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.unshard)(x, cu_seqlens, seq_dim)  # type: ignore[no-any-return]
        dim = _token_axis(x, cu_seqlens, seq_dim)
        layout = self._token_layout(cu_seqlens, x.shape[dim] * self.size)
        self._check_shard(layout, x.shape[dim], "x")
        return sharding.join(sharding.gather(x, self._lines), order_of(layout, self.size, x.device), dim)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, call: Call, packing: Packing | None, backend: str | None
    ) -> tuple[Tensor, Tensor]:
        """For `attention`, which has checked the tensors and described them as if they were dense."""
        mask, whole = self._describe(call, packing, q.dim() == 3)
        chosen = self._agreements.backend_for(_need(self._scheme, mask, whole), backend)
        order = None
        if self._inner.size > 1:
            order = order_of(mask.layout.share(mask.ranks), self._inner.size, q.device)
        schedule = _schedule(self._scheme, mask, whole, self._outer.rank)
        run = _Run(schedule, chosen, self._outer, HeadExchange(self._inner, order))
        if not (mask.packed and q.dim() == 4):
            return _Attention.apply(q, k, v, run)  # type: ignore[no-any-return]
        out, lse = _Attention.apply(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), run)
        return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)

    def explain(self, call: Call, packing: Packing | None, backend: str | None, packed: bool) -> Explanation:
        """For `attn.explain`. Talks to no other rank."""
        return self._agreements.explain(_need(self._scheme, *self._describe(call, packing, packed)), backend)

    def _describe(self, call: Call, packing: Packing | None, packed: bool) -> tuple[Mask, Call]:
        """The mask that the outer ranks share, and the whole call on the heads that each of them has."""
        if unlisted := [name for name in call.features if name not in self._scheme.features]:
            raise ValueError(f"context parallelism by {self._strategy} takes no {', '.join(unlisted)}")
        batch, tokens = call.extent.batch, call.extent.max_q
        if tokens != call.extent.max_kv:
            raise ValueError(
                f"context parallelism serves self-attention only, but q has {tokens} tokens "
                f"and k has {call.extent.max_kv}"
            )
        call = split_heads(call, self._inner.size)
        if packed and packing is not None:
            layout = Layout.packed(packing, tokens * self.size, self.size, self._pad)
            self._check_shard(layout, tokens, "q")
        else:
            layout = Layout.dense(tokens * self.size, self.size)
            if packing is not None and (padded := _right_padded(packing, batch, layout.rooms[0])):
                layout, packed = padded, True
        if packed:
            extent = Extent.of_lengths(layout.lengths, layout.lengths)
        else:
            extent = Extent.dense(batch, layout.rooms[0], layout.rooms[0])
        fitted = call.fit(extent, call.left, call.right)
        return Mask(layout, (fitted.left, fitted.right), packed, self._outer.size), call._replace(
            extent=extent
        )

    def _token_layout(self, cu_seqlens: Integers | Packing | None, tokens: int) -> Layout:
        """`lengths` counts an unsharded tensor's tokens. With starts, those include its padding."""
        if cu_seqlens is None:
            return Layout.dense(tokens, self.size)
        if not isinstance(cu_seqlens, Packing):
            cu_seqlens = Packing(cu_seqlens_q=cu_seqlens, device="cpu")
        layout = Layout.packed(cu_seqlens, tokens, self.size, self._pad)
        return layout.share(1) if cu_seqlens.packed_sides()[0].host_starts else layout

    def _check_shard(self, layout: Layout, tokens: int, name: str) -> None:
        total = sum(layout.rooms)
        if tokens * self.size != total:
            padded = "" if layout.rooms == layout.lengths else " once padded"
            raise ValueError(
                f"the sequences hold {total} tokens{padded}, so each of {self.size} ranks needs "
                f"{total // self.size}, but {name} has {tokens}. Pass the offsets of the whole sequences, "
                "and a shard made with them"
            )


def _token_axis(x: Tensor, cu_seqlens: object, seq_dim: int | None) -> int:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    dim = (1 if cu_seqlens is None else 0) if seq_dim is None else seq_dim
    if isinstance(dim, bool) or not isinstance(dim, int) or not -x.dim() <= dim < x.dim():
        raise ValueError(f"seq_dim is {dim!r}, but x has shape {tuple(x.shape)}")
    return dim % x.dim() - x.dim()


def _right_padded(packing: Packing, batch: int, room: int) -> Layout | None:
    """A dense batch with lengths is a packed one whose sequences all have the same room."""
    for side in packing.packed_sides():
        if side.argument.startswith("cu_") or side.starts is not None:
            raise ValueError(
                "prefix sums and starts describe packed input and need qkv_format='thd'; "
                "a dense format takes only seqlens_q and seqlens_kv, meaning right padding"
            )
    lengths, _ = read(packing)
    if len(lengths) != batch or max(lengths, default=0) > room:
        raise ValueError(
            f"the lengths {list(lengths)} do not fit a batch of {batch} with {room} tokens in all"
        )
    if sum(lengths) == batch * room:
        return None
    if packing.q is None or packing.kv is None:
        raise ValueError(
            "context parallelism serves self-attention only: pass seqlens_q and seqlens_kv alike"
        )
    return Layout((room,) * batch, lengths)


@functools.lru_cache(maxsize=32)
def _schedule(scheme: type[Strategy], mask: Mask, whole: Call, rank: int) -> Strategy:
    return scheme(mask, whole, rank)


@functools.lru_cache(maxsize=32)
def _need(scheme: type[Strategy], mask: Mask, whole: Call) -> Need:
    """Planning every rank's blocks for every sequence would be slow, so the longest stands for the rest."""
    length, room = max(zip(mask.layout.lengths, mask.layout.rooms, strict=True), default=(0, 0))
    longest = Layout((room,), (length,))
    blocks = dict.fromkeys(describe(whole, pieces) for pieces in scheme.all_pieces(mask, whole, longest))
    calls = sorted(blocks, key=lambda call: -call.extent.max_q * call.extent.max_kv)
    calls = calls or [whole.fit(whole.extent, *mask.window)]
    if mask.packed and mask.ranks > 1:  # the window may cut shorter sequences in other ways
        left, right = mask.window
        cuts = [UNMASKED, *[FROM_DIAGONAL] * (left is not None), *[TO_DIAGONAL] * bool(right)]
        calls += [whole.fit(calls[0].extent, *window) for window in cuts]
    return Need(whole, tuple(calls), hash(mask.layout))


class _Run(NamedTuple):
    schedule: Strategy
    backend: Backend
    peers: Peers
    heads: HeadExchange


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, run: _Run) -> tuple[Tensor, Tensor]:
        q, k, v = map(run.heads.to_heads, (q, k, v))
        attended = run.schedule.forward(run.backend, run.peers, q, k, v)
        ctx.run = run
        ctx.save_for_backward(q, k, v, attended.out, attended.lse, *attended.seeds)
        lse = run.heads.lse_to_tokens(attended.lse)
        ctx.mark_non_differentiable(lse)
        return run.heads.to_tokens(attended.out), lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        schedule, backend, peers, heads = ctx.run
        q, k, v, out, lse, *seeds = ctx.saved_tensors
        gradients = schedule.backward(
            backend, peers, heads.to_heads(dout), q, k, v, Attended(out, lse, seeds)
        )
        return *map(heads.to_tokens, gradients), None
