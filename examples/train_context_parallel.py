"""Train a small Llama on packed documents, with FSDP2 and with their tokens spread across ranks.

    python examples/train_context_parallel.py
    torchrun --standalone --nproc-per-node 2 examples/train_context_parallel.py

Both print the same losses.
"""

from __future__ import annotations

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import attn
from attn.integrations.transformers import register, shard_batch

VOCABULARY, LONGEST = 32, 96
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "initializer_range": 0.1}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 16}


def packed_batch(generator: torch.Generator, device: torch.device) -> dict[str, Any]:
    """Four documents of any length in one row, as DataCollatorWithFlattening lays them out."""
    lengths = torch.randint(5, LONGEST, (4,), generator=generator)
    positions = torch.cat([torch.arange(length) for length in lengths.tolist()])
    first, stride = torch.randint(1, 4, (2, 4), generator=generator).repeat_interleave(lengths, 1)
    tokens = (first + stride * positions) % VOCABULARY  # each counts up in strides of its own
    batch = {"input_ids": tokens, "position_ids": positions, "labels": tokens.where(positions > 0, -100)}
    return {name: x[None].to(device) for name, x in batch.items()}


def train(steps: int, device: torch.device, cp: attn.ContextParallel | None) -> None:
    register(cp=cp)
    torch.manual_seed(0)  # all ranks start with the same weights
    config = AutoConfig.for_model("llama", vocab_size=VOCABULARY, **SIZES, **HEADS)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="attn").to(device)
    if cp is not None:
        mesh = init_device_mesh(device.type, (cp.size,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
    generator = torch.Generator().manual_seed(0)  # and read the same documents
    for step in range(steps):
        batch = packed_batch(generator, device)
        loss = model(**(batch if cp is None else shard_batch(batch))).loss
        optimizer.zero_grad()
        # The ranks' losses add up to the whole, and FSDP averages their gradients.
        (loss if cp is None else loss * cp.size).backward()
        optimizer.step()
        loss = loss.detach()
        if cp is not None:
            dist.all_reduce(loss)
        if cp is None or cp.rank == 0:
            print(f"step {step} loss {loss.item():.6f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    strategies = ("documents", "ring", "all_gather", "all_to_all")
    parser.add_argument("--strategy", choices=strategies, default=strategies[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="cuda takes a GPU a rank")
    options = parser.parse_args()
    device = torch.device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if "RANK" not in os.environ:
        train(options.steps, device, None)
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(options.steps, device, attn.ContextParallel(dist.group.WORLD, options.strategy, pad=True))
    dist.barrier()  # Or gloo's thread may still hold the last loss as Python ends, which aborts the rank.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
