"""Does `attn-qa compare --against` tell a kernel that is 10% slower from noise?

python benchmarks/compare_margin.py calls.json -e fa3

It judges an environment against itself several times, and then with its kernels slowed. Each side has
processes of its own. It fails unless the first all pass and the last is a regression.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from attn_qa import envs
from attn_qa.compare import measure, options, targets, verdict, worker
from attn_qa.matrix import load

_FOLDER = str(Path(__file__).resolve().parent)
_SLOW_DOWN = f"sys.path.append({_FOLDER!r}); import slowing; slowing.slow_down(os.environ['SLOWED'])"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("-e", "--environment", required=True, metavar="NAME")
    parser.add_argument("--matrix", type=Path, default=Path("matrix.yaml"))
    parser.add_argument("--repeats", type=int, default=5)
    options.configure(parser)
    args = parser.parse_args()
    workload, settings = options.read(args.recording, args)
    host = targets.Host.find(workload.device)
    matrix, name = targets.candidates(load(args.matrix))[args.environment]
    worker.SERVER = f"import os, sys\nif 'SLOWED' in os.environ: {_SLOW_DOWN}\n{worker.SERVER}"
    statuses = []
    with (
        envs.prepare(matrix, name, capability=host.capability) as venv,
        measure.replayer(workload, settings, envs.home(matrix) / "compare") as replayer,
    ):
        baseline = targets.target(matrix, name, venv, host)
        slowed = replace(
            baseline, label="slowed", variables={**baseline.variables, "SLOWED": baseline.generation}
        )
        for target in [*[replace(baseline, label="alike")] * args.repeats, slowed]:
            sides = target, baseline
            found = verdict.confirmed(replayer, sides, replayer.replay(sides, settings.rounds))
            print(f"{target.label} on {host}: {found.status}: {'; '.join(found.reasons)}", flush=True)
            statuses.append(
                found.status if target is not slowed or found.reasons[0].startswith("time") else "broken"
            )
    return statuses != [*["passed"] * args.repeats, "regressed"]


if __name__ == "__main__":
    sys.exit(main())
