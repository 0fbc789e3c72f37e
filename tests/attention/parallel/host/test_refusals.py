"""What cannot work is refused by each rank for itself, before it talks to another."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import attn
from attention.parallel.trials import STRATEGIES, ZIGZAG, check, mesh
from attn.parallel.peers import Peers
from support.cases import Case


class Mute(Peers):
    size = 2

    def __init__(self, rank):
        self.rank = rank

    def gather(self, *_):
        pytest.fail("it talked to another rank")

    all_to_all = exchange = gather


@pytest.fixture(params=[0, 1])
def line(request):
    return Mute(request.param)


def attend(cp, shape, kv_shape=None, **arguments):
    q, kv = torch.zeros(shape), torch.zeros(kv_shape or shape)
    return attn.attention(q, kv, kv, cp=cp, qkv_format="thd" if q.dim() == 3 else "bshd", **arguments)


@pytest.mark.parametrize("strategy", ZIGZAG)
def test_seven_tokens_on_two_ranks_are_refused(line, strategy):
    cp = attn.ContextParallel(line, strategy)
    for attempt in (
        lambda: cp.shard(torch.zeros(1, 7, 2, 64)),
        lambda: cp.shard(torch.zeros(7, 2, 64), [0, 7]),
        lambda: cp.unshard(torch.zeros(4, 2, 64), [0, 7]),
        lambda: attend(cp, (4, 2, 64), cu_seqlens_q=[0, 7]),
    ):
        with pytest.raises(ValueError, match=r"7 tokens.*multiple of 4.*pad=True"):
            attempt()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("strategy", ZIGZAG)
def test_seven_tokens_padded_to_eight_all_match(worlds, strategy, causal):
    check(worlds[2], "sdpa", strategy, Case("uneven-C6", (7,), layout="packed", causal=causal))


DENSE, PACKED = (1, 4, 2, 8), (4, 2, 8)
LATE = attn.Packing(seqlens_q=[3], starts_q=[4])
CROWDED = attn.Packing(seqlens_q=[3, 2], starts_q=[0, 3])


@pytest.mark.parametrize(
    ("shapes", "arguments", "message"),
    [
        ([(1, 3, 2, 8)], {}, "6 tokens.*multiple of 4"),
        ([DENSE, (1, 8, 2, 8)], {}, "self-attention only.*4 tokens.*8"),
        ([PACKED], {"cu_seqlens_q": [0, 4]}, "4 tokens.*needs 2, but q has 4.*whole sequences"),
        ([PACKED], {"cu_seqlens_q": [0, 8, 8], "cu_seqlens_kv": [0, 4, 8]}, "self-attention only"),
        ([PACKED], {"packing": LATE}, "begin at token 0"),
        ([PACKED], {"packing": CROWDED}, "sequence 0 takes up 3 tokens.*next start"),
        ([DENSE], {"cu_seqlens_q": [0, 8]}, "qkv_format='thd'"),
        ([DENSE], {"seqlens_q": [9], "seqlens_kv": [9]}, r"\[9\] do not fit.*8 tokens"),
        ([DENSE], {"seqlens_kv": [5]}, "seqlens_q and seqlens_kv alike"),
    ],
)
def test_calls_that_cannot_be_split(line, shapes, arguments, message):
    with pytest.raises(ValueError, match=message):
        attend(attn.ContextParallel(line), *shapes, **arguments)


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (4, 1)])
def test_heads_that_do_not_divide(line, heads, kv_heads):
    with pytest.raises(ValueError, match=f"{heads} query heads and {kv_heads} key heads over 2 ranks"):
        attend(attn.ContextParallel(line, "all_to_all"), (1, 4, heads, 8), (1, 4, kv_heads, 8))


def test_tensors_that_cannot_be_sharded(line):
    cp = attn.ContextParallel(line, pad=True)
    with pytest.raises(ValueError, match=r"seq_dim is 1, but x has shape \(8,\)"):
        cp.shard(torch.zeros(8))
    with pytest.raises(ValueError, match="describes 7 tokens, but x has 8"):
        cp.shard(torch.zeros(8), [0, 7])
    with pytest.raises(ValueError, match=r"8 tokens once padded.*needs 4, but q has 3"):
        attend(cp, (3, 2, 8), seqlens_q=[7])
    with pytest.raises(ValueError, match="must not decrease"):
        cp.shard(torch.zeros(8), [0, 9, 8])
    with pytest.raises(TypeError, match="x must be a tensor"):
        cp.unshard([1, 2])


def test_explain_talks_to_nobody(line):
    cp, x = attn.ContextParallel(line), torch.zeros(PACKED)
    plain = attn.explain(x, x, x, qkv_format="thd", seqlens_q=[8], cp=cp)
    capped = attn.explain(x[None], x[None], x[None], softcap=1.0, cp=cp)
    assert (plain.backend, capped.backend, capped.rejected["sdpa"]) == ("sdpa", "math", ["has no softcap"])


def test_it_needs_a_process_group_and_a_known_strategy():
    with pytest.raises(RuntimeError, match="init_process_group"):
        attn.ContextParallel()
    with pytest.raises(ValueError, match="'ring', 'all_gather', 'all_to_all', 'documents', got 'p2p'"):
        attn.ContextParallel(strategy="p2p")


def bad_groups():
    for ranks in ([0, 1], torch.arange(2)):
        with pytest.raises(TypeError, match=f"got {type(ranks).__name__}"):
            attn.ContextParallel(ranks)
    with pytest.raises(ValueError, match="3 dimensions"):
        attn.ContextParallel(init_device_mesh("cpu", (2, 2, 1)))
    for strategy in ("all_to_all", "documents"):
        with pytest.raises(ValueError, match="must be 'ring' or 'all_gather'"):
            attn.ContextParallel(mesh(), strategy)
    with pytest.raises(ValueError, match="ranks must rise"):
        attn.ContextParallel(DeviceMesh("cpu", [[0, 3], [2, 1]]))
    try:
        return attn.ContextParallel(dist.new_group([0, 1])).size
    except ValueError as error:
        return str(error)


def test_groups_that_cannot_be_used(worlds):
    assert worlds[4].run(bad_groups) == [2, 2, *(f"rank {n} is not a member of the group" for n in (2, 3))]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("name", "value"),
    [("lse_grad", True), ("alibi_slopes", torch.ones(2)), ("attn_mask", torch.ones(4, 4, dtype=torch.bool))],
)
def test_a_feature_that_the_strategy_does_not_list_is_refused(line, strategy, name, value):
    with pytest.raises(ValueError, match=f"by {strategy} takes no {name}"):
        attend(attn.ContextParallel(line, strategy), DENSE, return_lse=True, **{name: value})


def test_a_paged_cache_is_refused(line):
    table = torch.zeros(1, 1, dtype=torch.int32)
    with pytest.raises(ValueError, match="takes no block_table"):
        attend(attn.ContextParallel(line), DENSE, block_table=table, seqlens_kv=[4])


def test_what_documents_cannot_take(line):
    cp = attn.ContextParallel(line, "documents")
    with pytest.raises(ValueError, match=f"8 tokens, of which rank {line.rank} has 4, but q has 8"):
        attend(cp, (8, 2, 8), seqlens_q=[4, 4])
    with pytest.raises(ValueError, match="has 4, but x has 3"):
        cp.unshard(torch.zeros(3), [0, 4, 8])
    with pytest.raises(ValueError, match="describes 7 tokens, but x has 8"):
        cp.shard(torch.zeros(8), [0, 7])
    with pytest.raises(ValueError, match="takes no starts"):
        cp.shard(torch.zeros(8), CROWDED)


@pytest.mark.parametrize("margin", [-1, 1.0, True, None])
def test_sm_margin_is_a_count(line, margin):
    with pytest.raises(ValueError, match="sm_margin must be an int"):
        attn.ContextParallel(line, sm_margin=margin)
