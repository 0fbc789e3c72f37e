"""cuDNN's fused attention: PyTorch's own op where that serves, and nvidia-cudnn-frontend graphs elsewhere."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from packaging.version import Version
from torch import Tensor

from attn import torch_private
from attn.backends.base import (
    BASIC_FEATURES,
    Backend,
    Capacity,
    Forward,
    Gradients,
    describe_error,
    distribution_version,
    tensor_core_limits,
)
from attn.backends.cudnn import torch_op
from attn.backends.cudnn.graphs import DenseGraphs, PackedGraphs
from attn.backends.cudnn.routes import Route, batch_bucket, has_packed_graphs, length_bucket, route
from attn.spec.call import Call, Offsets

FRONTEND = "nvidia-cudnn-frontend"
# Earlier releases have known faults in backward: unset workspaces, windows, and lengths off the tile size.
OLDEST = Version("9.18.1")
OLDEST_FRONTEND = Version("1.28")
_PREFIX_SUMS_FROM = Version("9.24")
# Its packed graphs round the batch up, and that must still fit the grid.
_CAPACITY = Capacity(sequences=2**15, span=2**31 - 1)
_WORKSPACE_LIMIT = 2**31
_MASK_KEYS = 128  # whole tiles, whose rows are aligned


class _Frontend(NamedTuple):
    graphs: dict[Route, DenseGraphs | PackedGraphs]
    problem: str | None = None


class Cudnn(Backend):
    name = "cudnn"
    features = BASIC_FEATURES | {"dropout_p", "attn_mask"}

    def installed_version(self) -> str | None:
        if torch.version.cuda is None or not torch.backends.cudnn.is_available():
            return None
        return ".".join(map(str, torch_private.cudnn_version()))

    def limits(self, call: Call) -> Iterator[str]:
        yield from tensor_core_limits(call)
        if call.dropout_p and (call.causal or call.windowed) and not call.extent.square:
            yield "masks with dropout only if each sequence is known to have as many queries as keys"
        if call.gpu is None:
            return
        yield from _dimension_limits(call, call.gpu.capability[0])
        if "attn_mask" in call.optional:
            yield from _mask_limits(call)
        packed = route(call) is Route.PACKED
        if packed and not has_packed_graphs(call):
            yield f"needs its packed graph for these lengths, and so SM90 to SM11x, got SM{call.gpu.sm}"
        if call.deterministic and call.needs_grad:
            yield from _deterministic_limits(call, call.gpu.capability[0], packed)

    def installed_limits(self, call: Call) -> Iterator[str]:
        if Version(self.status.version or "0") < OLDEST:
            yield f"needs cuDNN {OLDEST} or later, got {self.status.version}"
        elif route(call) is not Route.TORCH and self._frontend.problem is not None:
            yield f"serves this call only through {FRONTEND}, {self._frontend.problem}"

    def capacity(self, call: Call) -> Capacity:
        return _CAPACITY

    def prefers_live_offsets(self, call: Call) -> bool:
        """Unless the sides are alike, it would have to look for queries without keys in every call."""
        return call.extent.square

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        call: Call,
        offsets: Offsets | None,
        attn_mask: Tensor | None = None,
    ) -> Forward:
        if (taken := route(call)) is Route.TORCH:
            return torch_op.forward(q, k, v, call, attn_mask)
        return self._frontend.graphs[taken].forward(q, k, v, call, offsets)

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        saved: Forward,
        call: Call,
        offsets: Offsets | None,
        attn_mask: Tensor | None = None,
    ) -> Gradients:
        if (taken := route(call)) is Route.TORCH:
            return torch_op.backward(dout, q, k, v, saved, call, attn_mask)
        return self._frontend.graphs[taken].backward(dout, q, k, v, saved, call, offsets)

    @functools.cached_property
    def _frontend(self) -> _Frontend:
        """Apart from `status`, because PyTorch's op works however this package fares."""
        version = distribution_version(FRONTEND)
        if version is None:
            return _Frontend({}, "which is not installed (pip install 'attn[cudnn]')")
        if Version(version) < OLDEST_FRONTEND:
            return _Frontend({}, f"whose version {version} is older than {OLDEST_FRONTEND}")
        try:
            module = importlib.import_module("cudnn")
            library = Version(module.backend_version_string())
        except Exception as error:
            return _Frontend({}, f"whose version {version} is installed but broken: {describe_error(error)}")
        if library < OLDEST:  # it searches LD_LIBRARY_PATH, and may find another cuDNN than PyTorch's
            return _Frontend({}, f"which loaded cuDNN {library}, older than {OLDEST}")
        packed = PackedGraphs(module, takes_prefix_sums=library >= _PREFIX_SUMS_FROM)
        return _Frontend({Route.DENSE: DenseGraphs(module), Route.PACKED: packed})


def _dimension_limits(call: Call, major: int) -> Iterator[str]:
    dims = (call.dim_qk, call.dim_v)
    if max(dims) <= 128 or (dims == (192, 128) and major in (9, 10)):
        return
    if major != 9:
        yield f"takes head dimensions up to 128 on this GPU, and (192, 128) on SM10x, got {dims}"
    elif max(dims) > 256:
        yield f"takes head dimensions up to 256 on SM90, got {dims}"
    elif call.needs_grad and call.dim_qk != call.dim_v:
        yield f"has no backward for unequal head dimensions above 128 but (192, 128), got {dims}"


def _mask_limits(call: Call) -> Iterator[str]:
    extent = call.extent
    if call.mask_dtype != torch.bool:
        yield "takes only a boolean attn_mask"
    if call.causal or call.windowed or call.dropout_p:
        yield "cannot combine attn_mask with causal, a window or dropout"
    elif extent.max_kv % _MASK_KEYS or route(call) is not Route.TORCH:
        yield f"takes attn_mask only through PyTorch's op, and over a multiple of {_MASK_KEYS} keys"
    if extent.batch * call.heads_q * extent.max_q * extent.max_kv >= 2**31:
        yield "takes attn_mask over fewer than 2^31 scores"


def _deterministic_limits(call: Call, major: int, packed: bool) -> Iterator[str]:
    extent = call.extent
    if major not in (9, 10):
        yield "has a deterministic backward only on SM90 and SM10x"
    if major == 10 and call.dropout_p:
        yield "has no deterministic backward with dropout on SM10x"
    scores = extent.batch * extent.max_q * extent.max_kv
    if packed:
        scores = batch_bucket(extent.batch) * length_bucket(max(extent.max_q, extent.max_kv)) ** 2
    if major == 9 and (size := 2 * call.heads_q * scores) > _WORKSPACE_LIMIT:
        yield f"keeps every score for a deterministic backward on SM90, which would take {size >> 20} MiB"
