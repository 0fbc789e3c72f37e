"""What `attn-qa run --verify` adds to a job, and whether the job's results stay the same to the bit.

Run it on an idle GPU, with a Python that has torch, Transformers and attn-qa:

    python benchmarks/witness_overhead.py gpt2 long generate

Three processes load each job: a verified one, and two bare ones, whose difference shows the noise. When all
have loaded, a job's three take turns, so that a GPU that warms up or a host that gets busy slows them alike.
The clock starts before the first attention call, so every check, and all that it loads, is timed.
`first-check` times one configuration's first check instead.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

JOBS = {"gpt2": 2000, "long": 200, "generate": 8, "finetune": 300, "first-check": 1}  # With their steps.
TURNS, FEWEST_BARE_TURNS = 100, 4


def work(options: argparse.Namespace) -> None:
    """Prints a line when it is ready. For each line that it reads, it takes a turn and prints the result."""
    import torch
    import witness_jobs

    step = getattr(witness_jobs, options.jobs[0].replace("-", "_"))(options)
    torch.cuda.empty_cache()  # The other jobs are loading too.
    print(json.dumps(torch.cuda.get_device_name() if options.device == "cuda" else "cpu"), flush=True)
    for _ in sys.stdin:
        began = time.perf_counter()
        results = torch.stack([step() for _ in range(options.steps)]).tolist()
        print(json.dumps([time.perf_counter() - began, results]), flush=True)


class Contender:
    """One process of a job."""

    def __init__(self, command: list[str], turns: int) -> None:
        variables = os.environ | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables
        )
        self.turns = turns
        self.seconds: list[float] = []
        self.results: list[Any] = []

    def answer(self) -> Any:
        assert self.process.stdout is not None
        return json.loads(self.process.stdout.readline() or sys.exit(f"{self.process.args!r} ended early"))

    def take_turn(self) -> None:
        print(file=self.process.stdin, flush=True)
        seconds, results = self.answer()
        self.seconds.append(seconds)
        self.results += results

    def take_all_turns(self) -> None:
        for _ in range(self.turns):
            self.take_turn()

    def seconds_for(self, turns: int) -> float:
        """The first turn loads kernels, and counts once. The others stand for those left out."""
        return sum(self.seconds) + statistics.mean(self.seconds[1:] or self.seconds) * (turns - self.turns)

    def end(self) -> int:
        self.process.communicate()
        return self.process.returncode


class Comparison:
    """It starts a job's processes, which load while others are started."""

    def __init__(self, job: str, options: argparse.Namespace, report: Path) -> None:
        self.job, self.report, self.together = job, report, options.together
        steps = options.steps or JOBS[job]
        self.steps_in_a_turn = max(1, steps // TURNS)
        self.turns = steps // self.steps_in_a_turn
        bare_turns = min(self.turns, max(FEWEST_BARE_TURNS, round(self.turns * options.bare_share)))
        self.budget = 0 if job == "first-check" else options.budget
        if not (options.no_bare or options.together):  # The budget grows in the others' turns too.
            self.budget *= self.turns / (self.turns + 2 * bare_turns)
        command = [options.python, __file__, job, "--work", f"--steps={self.steps_in_a_turn}"]
        command += [f"--{name}={getattr(options, name)}" for name in ("device", "model", "variant", "shrink")]
        verify = [sys.executable, "-m", "attn_qa", "run", f"--budget={self.budget}", f"--json={report}", "--"]
        self.contenders = {"verified": Contender(verify + command, self.turns)}
        if not options.no_bare:
            self.contenders |= {name: Contender(command, bare_turns) for name in ("bare", "bare again")}

    def wait_until_loaded(self) -> None:
        (self.device,) = {each.answer() for each in self.contenders.values()}

    def run(self) -> None:
        contenders = list(self.contenders.values())
        if self.together:
            with ThreadPoolExecutor(len(contenders)) as pool:
                list(pool.map(Contender.take_all_turns, contenders))
            return
        # Each one's turns are spread evenly over the whole run, and the bare ones' lie between each other.
        moments = [
            ((turn + offset) / each.turns, index)
            for index, (each, offset) in enumerate(zip(contenders, (0.5, 0.25, 0.75), strict=False))
            for turn in range(each.turns)
        ]
        for _, index in sorted(moments):
            contenders[index].take_turn()

    def tell(self) -> bool:
        """Whether the results were the same, and every process passed."""
        print(f"{self.job} on {self.device}, {self.turns * self.steps_in_a_turn} steps")
        are_same = self._tell_first_check() if self.job == "first-check" else self._tell_times()
        sys.stdout.flush()
        with ThreadPoolExecutor(len(self.contenders)) as pool:
            statuses = list(pool.map(Contender.end, self.contenders.values()))
        for kernel in json.loads(self.report.read_text())["kernels"]:
            print(f"  {kernel['kernel']}: {kernel['verification']}")
        print(f"  budget {self.budget:.3g}% of the elapsed time; exit statuses {statuses}", flush=True)
        return are_same and not any(statuses)

    def _tell_first_check(self) -> bool:
        for name, each in self.contenders.items():
            forward, backward, peak = each.results[0]
            print(f"  {name:10} forward {forward:.3f} s, backward {backward:.3f} s, peak {peak:.0f} MiB")
        return True

    def _tell_times(self) -> bool:
        verified = self.contenders["verified"].results
        seconds = {name: each.seconds_for(self.turns) for name, each in self.contenders.items()}
        bare = statistics.mean([seconds[name] for name in seconds if name != "verified"] or seconds.values())
        are_same = {
            name: each.results == verified[: len(each.results)] for name, each in self.contenders.items()
        }
        for name, each in self.contenders.items():
            print(
                f"  {name:10} {seconds[name]:8.3f} s {seconds[name] / bare - 1:+7.2%}  "
                f"from {each.turns} turns: the first {each.seconds[0]:.3f} s, "
                f"the median {statistics.median(each.seconds):.4f} s; "
                f"{'the same' if are_same[name] else 'OTHER'} results"
            )
        print(f"  results from {verified[0]} to {verified[-1]}")
        return all(are_same.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--budget", type=float, default=2)
    parser.add_argument(
        "--bare-share", type=float, default=1, help="run this share of the turns bare, and scale the time up"
    )
    parser.add_argument("--no-bare", action="store_true", help="only look for false alarms")
    parser.add_argument("--together", action="store_true", help="only compare the results, and not the times")
    parser.add_argument("--python", default=sys.executable, help="the one that runs the job")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes by this, as for a CPU")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for finetune")
    parser.add_argument(
        "--variant", default="plain", choices=["plain", "padded", "float16", "dropout"], help="of finetune"
    )
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        work(options)
        return
    with tempfile.TemporaryDirectory() as folder:
        comparisons = [Comparison(job, options, Path(folder, f"{job}.json")) for job in options.jobs]
        for comparison in comparisons:
            comparison.wait_until_loaded()
        outcomes = []
        for comparison in comparisons:
            comparison.run()
            outcomes.append(comparison.tell())
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
