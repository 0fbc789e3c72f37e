"""Copy the guard's known-bad FA4 stacks into attn-qa as data, or check that the copy is up to date."""

import argparse
import json
import runpy
import sys
from pathlib import Path

from attn_qa import files
from attn_qa.envs.lock.bad_stacks import RULES

GUARD = Path(__file__).parents[1] / "attn/backends/flash/fa4_rules.py"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    rules = [
        {"bad": rule.bad, "unless": rule.unless, "needs": rule.needs, "evidence": rule.evidence}
        for rule in runpy.run_path(str(GUARD))["RULES"]  # Importing it would bring in torch.
    ]
    text = json.dumps(rules, indent=1) + "\n"
    if not parser.parse_args().check:
        files.write(RULES, text, files.Kind("the list of bad stacks", files.holding(rb'"unless":')))
    elif RULES.read_text(encoding="utf-8") != text:
        print(f"{RULES.name} is out of date: run `python tools/bad_stacks.py`.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
