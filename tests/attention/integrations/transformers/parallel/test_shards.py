"""Under context parallelism a model has the loss and gradients of one process, or refuses."""

import pytest
import torch
import torch.distributed as dist

import attn
from attention.parallel.ranks import Ranks
from attn.integrations.transformers import register, shard_batch
from support.models import DECODERS, GROUPED, IDS, PADDING, RIGHT, build

POSITIONS = torch.cat([torch.arange(length) for length in (7, 1, 4, 3, 9, 12)]).view(3, 12)
BATCHES = {
    "dense": {"input_ids": IDS},
    "left-padded": {"input_ids": IDS, "attention_mask": PADDING["left"]},
    "packed and padded": {"input_ids": IDS, "attention_mask": RIGHT, "position_ids": POSITIONS},
    "two tokens": {"input_ids": IDS[:1, :2]},  # a rank gets one or none
}


@pytest.fixture(scope="module")
def ranks():
    started = Ranks(2)
    yield started
    started.stop()


def documents_of(batch):
    ids = batch["input_ids"]
    real = batch.get("attention_mask", torch.ones_like(ids)).bool()
    positions = batch.get("position_ids", real.cumsum(1) - 1)[real]
    return ids[real].tensor_split((positions == 0).nonzero()[1:, 0])


def compare(strategy, family):
    for name, batch in BATCHES.items():
        eager = build(family, DECODERS[family], "eager")
        documents = [ids for ids in documents_of(batch) if len(ids) > 1]
        count = sum(len(ids) - 1 for ids in documents)
        loss = sum(eager(ids[None], labels=ids[None], num_items_in_batch=count).loss for ids in documents)
        expected = [loss.detach(), *torch.autograd.grad(loss, list(eager.parameters()))]

        register(cp=attn.ContextParallel(None, strategy, pad=True))
        model = build(family, DECODERS[family])
        loss = model(**shard_batch(batch | {"labels": batch["input_ids"]})).loss
        found = [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]
        for x in found:
            dist.all_reduce(x)
        torch.testing.assert_close(
            found, expected, atol=1e-4, rtol=1e-4, msg=lambda said, n=name: f"{n}: {said}"
        )


@pytest.mark.parametrize(
    ("strategy", "family"),
    [("documents", "llama"), ("documents", "gpt_oss"), ("ring", "gemma2"), ("all_to_all", "mistral")],
)
def test_the_ranks_add_up_to_each_document_alone(ranks, strategy, family):
    ranks.run(compare, strategy, family)


def shard_by_hand():
    cp, model = attn.ContextParallel(), build("llama", GROUPED, "eager")
    expected, shard = cp.shard(model(IDS).logits), cp.shard(IDS)
    positions = cp.shard(torch.arange(12)[None])
    register()
    model.set_attn_implementation("attn")
    with pytest.raises(NotImplementedError, match=r"Call register\(cp=cp\)"):
        model(shard, position_ids=positions, cp=cp)
    register(cp=cp)
    torch.testing.assert_close(
        model(shard, position_ids=positions, cp=cp).logits, expected, atol=1e-4, rtol=1e-4
    )
    for wrong in (None, cp.shard(POSITIONS)):
        with pytest.raises(NotImplementedError, match="not shards of one document a row"):
            model(shard, position_ids=wrong)
    with pytest.raises(NotImplementedError, match="a shard's own attention_mask"):
        model(shard, PADDING["left"][:, :6], position_ids=positions)


def test_shards_made_by_hand_are_right_or_refused(ranks):
    ranks.run(shard_by_hand)


def misuse():
    register(cp=attn.ContextParallel(pad=True))
    batch = shard_batch({"input_ids": IDS})
    with pytest.raises(NotImplementedError, match="over conv layers"):
        build("lfm2", GROUPED | {"layer_types": ["conv", "full_attention"]})(**batch)
    with pytest.raises(NotImplementedError, match="computes attention itself"):
        build("roformer", GROUPED)
    with pytest.raises(ValueError, match="cannot shard pixel_values"):
        shard_batch({"input_ids": IDS, "pixel_values": IDS})
    with pytest.raises(ValueError, match=r"labels must be a tensor shaped like input_ids"):
        shard_batch({"input_ids": IDS, "labels": IDS[:, 1:]})
    register()
    with pytest.raises(NotImplementedError, match=r"Call register\(cp=cp\)"):
        build("llama", GROUPED)(**batch)
    with pytest.raises(RuntimeError, match=r"needs register\(cp=cp\)"):
        shard_batch({"input_ids": IDS})


def test_what_would_leave_a_rank_with_its_own_tokens_is_refused(ranks):
    ranks.run(misuse)


def rotary_scaling():
    register(cp=attn.ContextParallel(pad=True))
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "original_max_position_embeddings": 10}
    for rope, longest in (({"rope_type": "dynamic"}, 10), ({"rope_type": "longrope", **factors}, 20)):
        rope = rope | {"factor": 2.0, "rope_theta": 1e4}
        model = build("llama", GROUPED | {"rope_parameters": rope, "max_position_embeddings": longest})
        assert model(**shard_batch({"input_ids": IDS[:, :8]})).logits.isfinite().all()
        with pytest.raises(NotImplementedError, match=f"{rope['rope_type']} rotary scaling"):
            model(**shard_batch({"input_ids": IDS}))


def test_rotary_scaling_that_would_differ_between_the_ranks_is_refused(ranks):
    ranks.run(rotary_scaling)
