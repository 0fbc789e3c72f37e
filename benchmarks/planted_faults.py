"""The share of planted faults that `attn-qa run --verify` catches, with its default budget.

    python benchmarks/planted_faults.py --seed 1

Each trial trains through PyTorch's flash kernel, with a fault planted beneath it. The seed chooses the answer
(the output, dq, dk or dv), the place and the step. A few processes share the trials, since a GPU is slow to
take on a new one. Before each trial the verifier is made to forget all calls, and gets a new budget.
"""

import argparse
import functools
import gc
import itertools
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

SIZES = {512: (16, 12, 12, 64), 4096: (2, 16, 4, 128), 32768: (2, 2, 1, 64)}  # batch, heads, key heads, dim
FAULTS = {
    "none": "no fault",
    "head": "one head is zero",
    "sequence": "one sequence is zero",
    "tile": "128 rows of one head are zero",
    "scale": "the scale is 3% off, in one direction",
    "mask": "the causal mask is off by one",
    "rank": "128 rows are zero on one rank of two",
    "row": "one row is zero",
    "late NaN": "one NaN, in one late call",
    "late tile": "128 rows are zero, from a late call on",
    "one late tile": "128 rows are zero, in one late call",
}
LATE = range(70, 100)
# Any other fault is in every call, and has to be caught in the first step.
STEPS = {"none": 20, "row": 20, "late NaN": LATE.stop, "one late tile": LATE.stop, "late tile": 260}
JOB = """
for step in range(steps):
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    torch.autograd.grad(out, (q, k, v), dout)
"""


class Trial(NamedTuple):
    fault: str
    tokens: int
    seed: str

    @property
    def name(self) -> str:
        return f"<{self.fault}, {self.tokens}, {self.seed}>"

    @property
    def faulty_rank(self) -> int | None:
        return random.Random(self.seed).randrange(2) if self.fault == "rank" else None


def trials(options: argparse.Namespace) -> Iterator[Trial]:
    for tokens, fault, number in itertools.product(options.tokens, FAULTS, range(options.trials)):
        yield Trial(fault, tokens, f"{options.seed} {fault} {tokens} {number}")


def plant(trial: Trial, device: str) -> Any:
    """Returns the library that holds the faulty kernel."""
    import torch

    lot = random.Random(trial.seed)
    answer = 0 if trial.fault == "mask" else lot.randrange(4)  # The output, dq, dk or dv.
    late = lot.choice(LATE) if "late" in trial.fault else None
    draws, calls = [lot.random() for _ in range(3)], itertools.count()
    name = "_scaled_dot_product_flash_attention" + "_for_cpu" * (device == "cpu") + "_backward" * bool(answer)
    right = torch.library.get_kernel(f"aten::{name}", device.upper())

    def faulty(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if trial.fault == "scale":
            kwargs["scale"] = 1.03 * args[1].shape[-1] ** -0.5
        result, call = right.call_boxed(keys, *args, **kwargs), next(calls)
        if late is not None and (call < late or (call > late and trial.fault != "late tile")):
            return result
        x = result[max(0, answer - 1)]
        sequence, head, row = (int(draw * size) for draw, size in zip(draws, x.shape, strict=False))
        if trial.fault == "mask":
            q, k, v, *rest = args
            shifted = right.call_boxed(keys, q[:, :, 1:], k[:, :, :-1], v[:, :, :-1], *rest, **kwargs)
            x[:, :, 1:], result[1][:, :, 1:] = shifted[:2]
        elif trial.fault == "head":
            x[:, head] = 0
        elif trial.fault == "sequence":
            x[sequence] = 0
        elif trial.fault == "row":
            x[sequence, head, row] = 0
        elif trial.fault == "late NaN":
            x[sequence, head, row, 5] = torch.nan
        elif trial.fault not in ("none", "scale"):
            x[sequence, head].split(128)[row // 128].zero_()
        return result

    library = torch.library.Library("aten", "IMPL")
    library.impl(name, faulty, device.upper(), with_keyset=True)
    return library


def forget_earlier_trials(seed: int) -> None:
    """The verifier then treats the next call as a process's first, but for having its kernels loaded."""
    checking, calls = (sys.modules[f"attn_qa_plugin.{name}"] for name in ("checking", "calls"))
    if (session := checking._session) is None:
        return
    for scanner in session.scanners.values():
        scanner.finish(60)
    session.hear_from_gpus()
    session.budget = type(session.budget)(checking.events.SETTINGS["budget"], seed)
    checking._places.clear()
    for point in entry_points(calls.EntryPoint):
        point._check = None


@functools.cache
def entry_points(kind: type) -> list[Any]:
    return [each for each in gc.get_objects() if type(each) is kind]


def run_trials(share: list[Trial], rank: int | None, device: str) -> None:
    if rank is not None:
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    for trial in share:
        forget_earlier_trials(random.Random(trial.seed).randrange(2**31))
        run_trial(trial, rank, device)


def run_trial(trial: Trial, rank: int | None, device: str) -> None:
    import torch

    library = plant(trial, device) if rank == trial.faulty_rank else None
    torch.manual_seed(random.Random(trial.seed).randrange(2**31))
    batch, heads, key_heads, dim = SIZES.get(trial.tokens, (2, 2, 1, 16))
    shapes = [(batch, trial.tokens, each, dim) for each in (heads, key_heads, key_heads, heads)]
    tensors = (torch.randn(shape, dtype=torch.bfloat16, device=device).transpose(1, 2) for shape in shapes)
    scope = {name: x.requires_grad_() for name, x in zip(("q", "k", "v", "dout"), tensors, strict=True)}
    steps = STEPS.get(trial.fault, 1)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        # The report names the line of each wrong answer, and so its trial.
        exec(compile(JOB, trial.name, "exec"), scope | {"torch": torch, "steps": steps})
    if library:
        library._destroy()


def work(options: argparse.Namespace) -> None:
    import torch.nn.attention  # noqa: F401  # Once, before the forks.

    alone = [trial for trial in trials(options) if trial.faulty_rank is None]
    in_ranks = [trial for trial in trials(options) if trial.faulty_rank is not None]
    shares: list[tuple[list[Trial], int | None]] = [(in_ranks, 0), (in_ranks, 1)]
    shares += [(alone[first :: options.processes], None) for first in range(options.processes)]
    running = [
        multiprocessing.get_context("fork").Process(target=run_trials, args=(share, rank, options.device))
        for share, rank in shares
    ]
    for process in running:
        process.start()
    for process in running:
        process.join()
    sys.exit(any(process.exitcode for process in running))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=5, help="of each fault at each size")
    parser.add_argument("--tokens", type=int, nargs="+", default=list(SIZES))
    parser.add_argument("--processes", type=int, default=3, help="besides the two ranks")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        work(options)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        command = [sys.executable, "-m", "attn_qa", "run", f"--seed={options.seed}", f"--json={path}", "--"]
        command += [sys.executable, __file__, *sys.argv[1:], "--work"]
        done = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
        report = json.loads(path.read_text())
    if report["exit_status"] or any("unverified" in problem for problem in report["problems"]):
        sys.exit(f"{done.stderr[-4000:]}\nA trial failed, or was not verified.")
    blamed: dict[str, set[int | None]] = {}
    for wrong in report["wrong_answers"]:
        blamed.setdefault(wrong["line"].rpartition(":")[0], set()).add(wrong["rank"])
    print(
        f"{report['kernels'][0]['device']}, seed {options.seed}: trials of {options.trials} that were red\n"
    )
    print(f"| Fault | {' | '.join(f'{tokens:,} tokens' for tokens in options.tokens)} |")
    print("| --- " * (1 + len(options.tokens)) + "|")
    caught = [trial[:2] for trial in trials(options) if blamed.get(trial.name) == {trial.faulty_rank}]
    for fault, words in FAULTS.items():
        print(f"| {words} | {' | '.join(str(caught.count((fault, tokens))) for tokens in options.tokens)} |")


if __name__ == "__main__":
    main()
