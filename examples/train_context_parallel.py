"""Train a small transformer on packed documents, with their tokens spread across ranks.

    python examples/train_context_parallel.py
    torchrun --standalone --nproc-per-node 2 examples/train_context_parallel.py

Both print the same losses.
"""

from __future__ import annotations

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

import attn

VOCABULARY, WIDTH, HEADS, KV_HEADS, HEAD_DIM, LONGEST = 32, 64, 8, 4, 16, 96
IGNORED = -100


class Layer(nn.Module):
    def __init__(self, cp: attn.ContextParallel | None) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM))
        self.attention = attn.DotProductAttention(qkv_format="thd", causal=True, cp=cp)
        self.mix = nn.Linear(HEADS * HEAD_DIM, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, packing: attn.Packing) -> Tensor:
        q, k, v = self.project(x).unflatten(1, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], 1)
        x = x + self.mix(self.attention(q, k, v, packing=packing).flatten(1))
        out: Tensor = x + self.feed_forward(x)
        return out


class Model(nn.Module):
    def __init__(self, cp: attn.ContextParallel | None) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.layers = nn.ModuleList(Layer(cp) for _ in range(2))
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor, positions: Tensor, labels: Tensor, packing: attn.Packing) -> Tensor:
        """The summed loss of these tokens."""
        x = self.tokens(tokens) + self.positions(positions)
        for layer in self.layers:
            x = layer(x, packing)
        return nn.functional.cross_entropy(self.head(x), labels, ignore_index=IGNORED, reduction="sum")


def documents(device: torch.device) -> tuple[Tensor, Tensor, Tensor, attn.Packing]:
    """Four documents of any length, each counting up in strides of its own."""
    lengths = torch.randint(5, LONGEST, (4,))
    positions = torch.cat([torch.arange(length) for length in lengths.tolist()])
    first, stride = (torch.randint(1, 4, (4,)).repeat_interleave(lengths) for _ in range(2))
    tokens = (first + stride * positions) % VOCABULARY
    labels = (tokens + stride) % VOCABULARY
    packing = attn.Packing(seqlens_q=lengths, device=device)
    return tokens.to(device), positions.to(device), labels.to(device), packing


def train(steps: int, device: torch.device, cp: attn.ContextParallel | None) -> None:
    torch.manual_seed(0)  # all ranks start with the same weights, and read the same documents
    model: nn.Module = Model(cp).to(device)
    if cp is not None:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
    for step in range(steps):
        tokens, positions, labels, packing = documents(device)
        count = len(labels)
        if cp is not None:
            tokens, positions = cp.shard(tokens, packing), cp.shard(positions, packing)
            labels = cp.shard(labels, packing, fill=IGNORED)
        loss = model(tokens, positions, labels, packing) / count
        optimizer.zero_grad()
        # The ranks' losses add up to the whole, and DistributedDataParallel averages their gradients.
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
    parser.add_argument("--strategy", choices=("ring", "all_gather", "all_to_all"), default="ring")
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
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
