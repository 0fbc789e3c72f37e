"""The ways in which models call attention."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import attn
from attention.parallel.trials import LONG, MIXED, ZIGZAG, judge, mesh, parallel, run_sharded
from support import reference
from support.cases import Case
from support.serving import kernel_marks
from support.target import BACKENDS, DEVICE

BACKEND = BACKENDS[0]
pytestmark = kernel_marks(BACKEND)
CAUSAL = Case("causal", (LONG, LONG), heads=(4, 2), causal=True)


def sequence_first(q, k, v, **arguments):
    out, lse = attn.attention(
        *(x.transpose(0, 1).contiguous() for x in (q, k, v)), qkv_format="sbhd", **arguments
    )
    return out.transpose(0, 1), lse


def heads_first(q, k, v, **arguments):
    inputs = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    out, lse = attn.attention(*inputs, qkv_format="bhsd", lse_layout="token_major", **arguments)
    return out.transpose(1, 2), lse.mT


def fused_projection(q, k, v, **arguments):
    return attn.attention(*torch.cat([q, k, v], 2).split([4, 2, 2], 2), **arguments)


def checkpointed(q, k, v, **arguments):
    return checkpoint(attn.attention, q, k, v, use_reentrant=False, **arguments)


def copied_layer(q, k, v, cp, **arguments):
    return copy.deepcopy(attn.DotProductAttention(cp=cp))(q, k, v, **arguments)


def autocast(q, k, v, **arguments):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        return attn.attention(q.float(), k.float(), v.float(), **arguments)


def call_through(wrapper, strategy):
    return run_sharded(parallel(strategy), CAUSAL, globals()[wrapper], backend=BACKEND)


@pytest.mark.parametrize("strategy", ZIGZAG)
@pytest.mark.parametrize(
    "wrapper",
    ["sequence_first", "heads_first", "fused_projection", "checkpointed", "copied_layer", "autocast"],
)
def test_wrapped_calls(worlds, wrapper, strategy):
    judge(CAUSAL, worlds[2].run(call_through, wrapper, strategy))


PACKED = Case("packed", MIXED, layout="packed", heads=(4, 2), causal=True)


def documents_in_a_model():
    """Strided inputs, a second forward during backward, and multiprocessors left free."""

    def layer(q, k, v, **arguments):
        return checkpointed(*torch.cat([q, k, v], 1).split([4, 2, 2], 1), **arguments)

    return run_sharded(
        attn.ContextParallel(strategy="documents", sm_margin=8), PACKED, layer, backend=BACKEND
    )


def test_documents_in_a_model(worlds):
    judge(PACKED, worlds[2].run(documents_in_a_model), "documents")


def in_subgroups(dimension, as_mesh):
    group = mesh().get_group(dimension)
    if as_mesh:
        group = dist.DeviceMesh.from_group(group, DEVICE.type)
    return run_sharded(attn.ContextParallel(group), CAUSAL, backend=BACKEND)


@pytest.mark.parametrize(
    ("dimension", "as_mesh", "groups"), [(0, False, [(0, 2), (1, 3)]), (1, True, [(0, 1), (2, 3)])]
)
def test_groups_within_a_larger_world(worlds, dimension, as_mesh, groups):
    results = worlds[4].run(in_subgroups, dimension, as_mesh)
    for group in groups:
        judge(CAUSAL, [results[rank] for rank in group])


STARTS, LENGTHS, TOKENS = [0, 8, 8, 48], [7, 0, 33, 5], 64


def tensors_with_gaps():
    generator = torch.Generator().manual_seed(0)
    tensors = torch.full((4, TOKENS, 2, 64), math.nan)
    for start, length in zip(STARTS, LENGTHS, strict=True):
        tensors[:, start : start + length] = torch.randn(4, length, 2, 64, generator=generator)
    return tensors.to(DEVICE, torch.bfloat16).unbind()


def attend_with_gaps(strategy):
    cp = parallel(strategy)
    packing = attn.Packing(seqlens_q=LENGTHS, starts_q=STARTS, device=DEVICE)
    *inputs, dout = (cp.shard(x, packing) for x in tensors_with_gaps())
    inputs = [x.requires_grad_() for x in inputs]
    out, lse = attn.attention(
        *inputs, qkv_format="thd", packing=packing, cp=cp, return_lse=True, backend=BACKEND
    )
    dq, dk, dv = torch.autograd.grad(out, inputs, dout)
    out, dq, dk, dv = (cp.unshard(x.detach(), packing).cpu() for x in (out, dq, dk, dv))
    return out, cp.unshard(lse, packing, seq_dim=1).cpu(), dq, dk, dv


@pytest.mark.parametrize("strategy", ZIGZAG)
def test_padding_that_the_caller_laid_out(worlds, strategy):
    spans = list(zip(STARTS, LENGTHS, strict=True))
    for result in worlds[2].run(attend_with_gaps, strategy):
        reference.assert_matches([x.to(DEVICE) for x in result], *tensors_with_gaps(), spans, spans)
