"""Describe attention to nvidia-cudnn-frontend, and keep the plans that it builds."""

from __future__ import annotations

import enum
import functools
import gc
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn.backends.base import describe_error
from attn.errors import BackendError
from attn.spec.lengths import may_read
from attn.torch_private import current_stream


class Slot(enum.IntEnum):
    """A graph's operands. The value is the operand's uid."""

    Q = 1
    K = enum.auto()
    V = enum.auto()
    OUT = enum.auto()
    LSE = enum.auto()
    DOUT = enum.auto()
    DQ = enum.auto()
    DK = enum.auto()
    DV = enum.auto()
    LENGTHS_Q = enum.auto()
    LENGTHS_KV = enum.auto()
    STARTS_Q = enum.auto()
    STARTS_K = enum.auto()
    STARTS_V = enum.auto()
    STARTS_OUT = enum.auto()
    STARTS_LSE = enum.auto()
    SEED = enum.auto()
    SEED_OFFSET = enum.auto()


# In a packed graph, a gradient is laid out as its tensor is.
STARTS = {
    Slot.Q: Slot.STARTS_Q,
    Slot.K: Slot.STARTS_K,
    Slot.V: Slot.STARTS_V,
    Slot.OUT: Slot.STARTS_OUT,
    Slot.LSE: Slot.STARTS_LSE,
    Slot.DOUT: Slot.STARTS_OUT,
    Slot.DQ: Slot.STARTS_Q,
    Slot.DK: Slot.STARTS_K,
    Slot.DV: Slot.STARTS_V,
}
KEY_SIDE = (Slot.K, Slot.V, Slot.DK, Slot.DV)


class Problem(NamedTuple):
    """All that a plan depends on."""

    device: torch.device
    sm: int
    dtype: torch.dtype
    batch: int
    length_q: int
    length_kv: int
    heads_q: int
    heads_kv: int
    dim_qk: int
    dim_v: int
    strides: tuple[tuple[int, ...], ...]  # over batch, length and heads, for each slot from Q on
    scale: float
    left: int | None
    right: int | None
    top_left: bool
    dropout_p: float
    deterministic: bool
    packed: bool
    prefix_sums: bool = False  # they stand for both the lengths and the starts
    tokens: tuple[int, int] | None = None  # bounds on the totals, which size a packed backward's workspace

    @property
    def is_backward(self) -> bool:
        return len(self.strides) > Slot.LSE

    def layout(self, slot: Slot) -> tuple[list[int], list[int]]:
        """Sizes and strides over cuDNN's axes: batch, heads, length and dim."""
        heads, length = (self.heads_kv, self.length_kv) if slot in KEY_SIDE else (self.heads_q, self.length_q)
        dim = self.dim_qk if slot in (Slot.Q, Slot.K, Slot.DQ, Slot.DK) else self.dim_v
        by_batch, by_token, by_head = self.strides[slot - Slot.Q]
        return [self.batch, heads, length, 1 if slot is Slot.LSE else dim], [by_batch, by_head, by_token, 1]


def execute(frontend: Any, problem: Problem, operands: dict[int, Tensor], seeds: Tensor | None) -> None:
    """Run `problem` on the current stream, building its plan if this thread has none."""
    graph, handle, workspace_bytes = _plan(frontend, problem, threading.get_ident())
    if seeds is not None:
        operands[Slot.SEED], operands[Slot.SEED_OFFSET] = seeds.split(1)
    workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=problem.device)
    frontend.set_stream(handle, current_stream(problem.device))
    graph.execute(operands, workspace, handle)


def describe(frontend: Any, problem: Problem, **target: Any) -> Any:
    """The graph of `problem`, not yet planned. `target` gives a handle, or the properties of a device."""
    types = frontend.data_type
    graph = frontend.pygraph(
        io_data_type=types.HALF if problem.dtype == torch.float16 else types.BFLOAT16,
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
        sm_version=problem.sm,
        **target,
    )

    @functools.cache
    def integers(slot: Slot, count: int, dtype: Any) -> Any:
        return graph.tensor(uid=int(slot), dim=[count, 1, 1, 1], stride=[1, 1, 1, 1], data_type=dtype)

    def place(tensor: Any, slot: Slot) -> Any:
        if slot is Slot.LSE:
            tensor.set_data_type(types.FLOAT)
        if problem.packed:
            dtype = types.INT32 if problem.prefix_sums else types.INT64
            tensor.set_ragged_offset(integers(STARTS[slot], problem.batch + 1, dtype))
        if problem.prefix_sums:
            tensor.set_ragged_offset_multiplier(problem.layout(slot)[1][2])
        return tensor

    def given(slot: Slot) -> Any:
        sizes, strides = problem.layout(slot)
        return place(graph.tensor(uid=int(slot), dim=sizes, stride=strides), slot)

    options = _mask(frontend, problem) | {"attn_scale": problem.scale}
    if problem.packed:
        name, count = ("cu_seq_len", problem.batch + 1) if problem.prefix_sums else ("seq_len", problem.batch)
        options["use_padding_mask"] = True
        options[f"{name}_q"] = integers(Slot.LENGTHS_Q, count, types.INT32)
        options[f"{name}_kv"] = integers(Slot.LENGTHS_KV, count, types.INT32)
    if problem.dropout_p:
        seeds = (integers(slot, 1, types.INT64) for slot in (Slot.SEED, Slot.SEED_OFFSET))
        options["dropout"] = (problem.dropout_p, *seeds)
    if problem.tokens is not None:
        options["max_total_seq_len_q"], options["max_total_seq_len_kv"] = problem.tokens
    options.update(q=given(Slot.Q), k=given(Slot.K), v=given(Slot.V))

    if problem.is_backward:
        options.update(o=given(Slot.OUT), dO=given(Slot.DOUT), stats=given(Slot.LSE))
        slots = [Slot.DQ, Slot.DK, Slot.DV]
        results = graph.sdpa_backward(use_deterministic_algorithm=problem.deterministic, **options)
    else:
        slots = [Slot.OUT, Slot.LSE]
        results = graph.sdpa(generate_stats=True, **options)
    for slot, result in zip(slots, results, strict=True):
        sizes, strides = problem.layout(slot)
        place(result.set_uid(int(slot)).set_output(True).set_dim(sizes).set_stride(strides), slot)
    return graph


def _mask(frontend: Any, problem: Problem) -> dict[str, Any]:
    if problem.left is None and problem.right is None:
        return {}
    alignments = frontend.diagonal_alignment
    return {
        "diagonal_alignment": alignments.TOP_LEFT if problem.top_left else alignments.BOTTOM_RIGHT,
        # cuDNN's left bound counts the diagonal, and its right bound does not.
        "diagonal_band_left_bound": None if problem.left is None else problem.left + 1,
        "diagonal_band_right_bound": problem.right,
    }


@functools.cache  # never evicted: a captured CUDA graph may still launch a plan's kernels
def _plan(frontend: Any, problem: Problem, thread: int) -> tuple[Any, Any, int]:
    """Neither a plan nor a handle may be used by two threads at once."""
    handle = _handle(frontend, problem.device, thread)
    frontend.set_stream(handle, current_stream(problem.device))
    try:
        graph = describe(frontend, problem, handle=handle)
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([frontend.heur_mode.A, frontend.heur_mode.FALLBACK])
        graph.check_support()
        graph.build_plans()
    except (frontend.cudnnGraphNotSupportedError, RuntimeError) as error:
        raise BackendError(f"cudnn: found no plan for {problem}: {describe_error(error)}") from error
    if not may_read(problem.device):
        gc.collect()  # planning leaves cycles that hold the callers' frames, and so their tensors
    return graph, handle, max(graph.get_workspace_size(), 1)


@functools.cache
def _handle(frontend: Any, device: torch.device, thread: int) -> Any:
    with torch.cuda.device(device):
        return frontend.create_handle()
