"""What `attn-qa run` and `--verify` add to 200 steps of training a GPT-2 of 124M parameters.

Run it on an idle GPU, with a Python that has torch and attn-qa:

    python benchmarks/witness_overhead.py

Four processes train the same model on the same batches: bare, witnessed, verified, and bare again to show the
noise. They take turns, a few steps at a time, so that the GPU's changing clock slows all alike. One step
without attention loads the GPU's libraries first, so every check, and all that it loads, is timed.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from typing import Any

RUN = [sys.executable, "-m", "attn_qa", "run"]
CONTENDERS = {"bare": [], "witnessed": [*RUN, "--"], "verified": [*RUN, "--verify", "--"], "bare again": []}
VOCABULARY, HEAD_DIM, TURN = 50304, 64, 5


def train(options: argparse.Namespace) -> None:
    """For each line on stdin, take a turn, and print its seconds and losses."""
    import torch
    from torch import Tensor, nn
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import cross_entropy, scaled_dot_product_attention

    width, warming_up = options.width, True

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
            self.merge = nn.Linear(width, width)
            self.mlp = nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            )

        def forward(self, x: Tensor) -> Tensor:
            q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)
            mixed = q + k + v if warming_up else scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.merge(mixed.transpose(1, 2).flatten(2))
            return x + self.mlp(x)  # type: ignore[no-any-return]

    torch.use_deterministic_algorithms(True)  # or two bare runs would differ in their losses too
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.manual_seed(0)
    torch.set_default_device(options.device)
    words, places = nn.Embedding(VOCABULARY, width), nn.Embedding(options.length, width)
    body = nn.Sequential(*(Block() for _ in range(options.layers)), nn.LayerNorm(width))
    for embedding in (words, places):
        nn.init.normal_(embedding.weight, std=0.02)
    optimizer = torch.optim.AdamW(nn.ModuleList([words, places, body]).parameters(), 3e-4, fused=True)
    torch.set_default_device(None)
    lengths = random.Random(0)

    def step() -> Tensor:
        length = (
            lengths.randint(options.length // 2, options.length) if options.new_lengths else options.length
        )
        first = torch.randint(VOCABULARY, (options.batch, 1), device=options.device)
        text = (first + torch.arange(length + 1, device=options.device)) % 1000  # counting can be learnt
        with torch.autocast(options.device, torch.bfloat16), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            logits = body(words(text[:, :-1]) + places.weight[:length]) @ words.weight.T
            loss = cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step().item()
    warming_up = False
    print(json.dumps(torch.cuda.get_device_name() if options.device == "cuda" else "cpu"), flush=True)
    for _ in sys.stdin:
        began = time.perf_counter()
        losses = torch.stack([step() for _ in range(TURN)]).tolist()
        print(json.dumps([time.perf_counter() - began, losses]), flush=True)


def answer(process: "subprocess.Popen[str]") -> Any:
    assert process.stdout is not None
    return json.loads(process.stdout.readline() or sys.exit(f"{process.args!r} ended early"))


def compare(steps: int) -> None:
    command = [sys.executable, __file__, *sys.argv[1:], "--train"]
    variables = os.environ | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    processes = {
        name: subprocess.Popen(
            [*prefix, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables
        )
        for name, prefix in CONTENDERS.items()
    }
    (device,) = {answer(process) for process in processes.values()}
    names = list(processes)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    losses: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(steps // TURN):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            print(file=processes[name].stdin, flush=True)
            taken, values = answer(processes[name])
            seconds[name].append(taken)
            losses[name] += values
    statuses = [(process.communicate(), process.returncode)[1] for process in processes.values()]
    print(f"{device}, {steps} steps, loss {losses['bare'][0]:.3f} to {losses['bare'][-1]:.3f}")
    for name, status in zip(names, statuses, strict=True):
        total, opening = sum(seconds[name]), seconds[name][0]
        print(
            f"{name:10} {total:7.3f} s {total / sum(seconds['bare']) - 1:+7.2%}  "
            f"first {TURN} steps {opening:.3f} s, median turn {statistics.median(seconds[name]):.4f} s  "
            f"{'the same' if losses[name] == losses['bare'] else 'OTHER'} losses, exit status {status}"
        )
    sys.exit(any(statuses) or any(each != losses["bare"] for each in losses.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"steps": 200, "layers": 12, "width": 768, "batch": 16, "length": 1024}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--new-lengths", action="store_true", help="draw another length for each step")
    parser.add_argument("--train", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(options)
    else:
        compare(options.steps)


if __name__ == "__main__":
    main()
