"""The transport: the only code that talks to other ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from attn import torch_private

Message: TypeAlias = tuple[int, Tensor]  # the rank at the far end, and contiguous memory
Pending: TypeAlias = Callable[[], None]


class Peers:
    """One rank's view of a line of ranks. By itself it is a line of one, which sends nothing."""

    rank = 0
    size = 1

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, along a new first axis."""
        return x[None]

    def all_to_all(self, x: Tensor) -> Tensor:
        """Send `x[i]` to rank i, and return what each rank sent here."""
        return x

    def exchange(self, sends: list[Message], receives: list[Message]) -> Pending:
        """Start sending and receiving. Calling the result waits for both.

        NCCL runs a group's exchanges one after another, so all ranks must start theirs in one order.
        """
        if own := [x for peer, x in sends if peer == self.rank]:
            for buffer, x in zip((x for peer, x in receives if peer == self.rank), own, strict=True):
                buffer.copy_(x)
            sends, receives = ([each for each in side if each[0] != self.rank] for side in (sends, receives))
        works = self.post(sends, receives) if sends or receives else []
        in_flight = [sends, receives]  # their memory must outlive the transfers

        def wait() -> None:
            while works:
                works.pop().wait()
            in_flight.clear()

        return wait

    def buffer(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """Contiguous memory for a tensor that is to arrive."""
        return like.new_empty(shape)

    def post(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[dist.Work]:
        """Start the transfers. Between two ranks, sends and receives are matched in order."""
        raise NotImplementedError("a rank that is alone has nobody to exchange with")


class GroupPeers(Peers):
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.rank, self.size = group.rank(), group.size()

    def gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self.size, *x.shape)
        if x.numel():
            dist.all_gather_into_tensor(_bytes(gathered), _bytes(x), group=self._group)
        return gathered

    def all_to_all(self, x: Tensor) -> Tensor:
        received = x.new_empty(x.shape)
        if x.numel():
            dist.all_to_all_single(_bytes(received), _bytes(x), group=self._group)
        return received

    def post(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[dist.Work]:
        """`dist.batch_isend_irecv` without its checks of each message, which cost the host microseconds."""
        group, device = self._group, (sends or receives)[0][1].device
        plain = all(type(x) is Tensor for _, x in (*sends, *receives))
        line = torch_private.beneath_dispatcher(group, device) if plain else group
        coalesces = torch_private.start_coalescing(group, device)
        works = [line.send([x], peer, 0) for peer, x in sends]
        works += [line.recv([x], peer, 0) for peer, x in receives]
        return [torch_private.end_coalescing(group, device)] if coalesces else works


def peers_of(group: dist.ProcessGroup | DeviceMesh | Peers | None) -> list[Peers]:
    """One line of ranks for each dimension of `group`."""
    if isinstance(group, Peers):
        return [group]
    if not dist.is_initialized():
        raise RuntimeError("ContextParallel needs torch.distributed: call init_process_group first")
    if isinstance(group, DeviceMesh):
        if group.ndim > 2:
            raise ValueError(f"the mesh has {group.ndim} dimensions; pass a slice of it with one or two")
        if group.get_coordinate() is None:
            raise ValueError(f"rank {dist.get_rank()} is not in the mesh {group.mesh.tolist()}")
        # Otherwise the ranks of one row might hold different places in their rings.
        if group.ndim == 2 and not (group.mesh.diff(dim=0) > 0).all() & (group.mesh.diff(dim=1) > 0).all():
            raise ValueError(f"ranks must rise along both dimensions of the mesh, got {group.mesh.tolist()}")
        groups = group.get_all_groups()
    elif group is None or isinstance(group, dist.ProcessGroup):
        groups = [dist.group.WORLD if group is None else group]  # type: ignore[list-item]
    elif isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the group")
    else:
        raise TypeError(f"group must be a ProcessGroup, a DeviceMesh or None, got {type(group).__name__}")
    return [GroupPeers(each) if each.size() > 1 else Peers() for each in groups]


def _bytes(x: Tensor) -> Tensor:
    """Gloo and NCCL each lack some dtypes, and both need dense memory."""
    return x.contiguous().as_strided((x.numel(),), (1,)).view(torch.uint8)
