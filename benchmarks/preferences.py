"""Make the preferences that ship with attn from the results of `attn bench`."""

import argparse
from pathlib import Path

from attn.bench import tune
from attn.bench.records import Results
from attn.selection import rankings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--folder", type=Path, default=rankings.SHIPPED, help="default: attn/data")
    args = parser.parse_args()
    try:
        runs = [rankings.read(path, Results) for path in args.results]
        path = args.folder / f"sm{runs[0].machine.sm}.json"
        tune.store(path, tune.preferences(runs))
    except (ValueError, OSError) as error:
        parser.error(str(error))
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
