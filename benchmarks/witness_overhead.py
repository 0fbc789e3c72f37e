"""What `attn-qa run --verify` adds to a job, and whether the job's results stay the same to the bit.

Run it on an idle GPU, with a Python that has torch, Transformers and attn-qa:

    python benchmarks/witness_overhead.py gpt2 long generate

Three processes load the same job. Then they run it one after another: bare, verified, and bare again to
show the noise. The clock starts before the first attention call, so every check, and all that it loads, is
timed. `first-check` times one configuration's first check instead.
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
TURNS = 20


def work(options: argparse.Namespace) -> None:
    """Prints a line when it is ready, waits for one, and prints each turn's seconds and all the results."""
    import torch
    import witness_jobs

    step = getattr(witness_jobs, options.jobs[0].replace("-", "_"))(options)
    print(json.dumps(torch.cuda.get_device_name() if options.device == "cuda" else "cpu"), flush=True)
    turns, steps = int(input()), max(1, options.steps // TURNS)
    seconds, results = [], []
    for _ in range(turns):
        began = time.perf_counter()
        results += torch.stack([step() for _ in range(steps)]).tolist()
        seconds.append(time.perf_counter() - began)
    print(json.dumps([seconds, results]), flush=True)


def answer(process: "subprocess.Popen[str]") -> Any:
    assert process.stdout is not None
    return json.loads(process.stdout.readline() or sys.exit(f"{process.args!r} ended early"))


def compare(job: str, options: argparse.Namespace, report: Path) -> bool:
    steps = options.steps or JOBS[job]
    command = [options.python, __file__, job, "--work", f"--steps={steps}"]
    command += [f"--{name}={getattr(options, name)}" for name in ("device", "model", "variant", "shrink")]
    budget = 0 if job == "first-check" else options.budget
    verify = [sys.executable, "-m", "attn_qa", "run", f"--budget={budget}", f"--json={report}", "--"]
    contenders = {"bare": [], "verified": verify, "bare again": []}
    if options.no_bare:
        contenders = {"verified": verify}
    variables = os.environ | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    processes = {
        name: subprocess.Popen(
            [*prefix, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables
        )
        for name, prefix in contenders.items()
    }
    (device,) = {answer(process) for process in processes.values()}
    turns = min(TURNS, steps)
    seconds: dict[str, float] = dict.fromkeys(processes, 0.0)
    results: dict[str, Any] = dict.fromkeys(processes)

    def run(name: str) -> None:
        own_turns = turns if name == "verified" else max(min(2, turns), round(turns * options.bare_share))
        print(own_turns, file=processes[name].stdin, flush=True)
        taken, results[name] = answer(processes[name])
        seconds[name] = sum(taken) + statistics.mean(taken[1:] or taken) * (turns - own_turns)
        print(f"{job}, {name}: {seconds[name]:.3f} s", file=sys.stderr)  # A run may be cut short.

    with ThreadPoolExecutor(len(processes) if options.together else 1) as pool:
        list(pool.map(run, processes))
    statuses = [(process.communicate(), process.returncode)[1] for process in processes.values()]
    verified = results["verified"]
    print(f"{job} on {device}, {steps} steps")
    if job == "first-check":
        for name, (first,) in results.items():
            print(f"  {name:10} forward {first[0]:.3f} s, backward {first[1]:.3f} s, peak {first[2]:.0f} MiB")
        return not any(statuses)
    bare = statistics.mean([seconds[name] for name in seconds if name != "verified"] or [seconds["verified"]])
    are_same = {name: each == verified[: len(each)] for name, each in results.items()}
    for name, status in zip(seconds, statuses, strict=True):
        print(
            f"  {name:10} {seconds[name]:8.3f} s {seconds[name] / bare - 1:+7.2%}  "
            f"{'the same' if are_same[name] else 'OTHER'} results, exit status {status}"
        )
    print(f"  results from {verified[0]} to {verified[-1]}")
    for kernel in json.loads(report.read_text())["kernels"]:
        print(f"  {kernel['kernel']}: {kernel['verification']}")
    return not any(statuses) and all(are_same.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--budget", type=float, default=2)
    parser.add_argument(
        "--bare-share", type=float, default=1, help="run this share of the steps bare, and scale the time up"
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
        outcomes = [compare(job, options, Path(folder, "report.json")) for job in options.jobs]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
