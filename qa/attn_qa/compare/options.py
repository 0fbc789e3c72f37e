"""The options that `attn-qa compare` and `attn-qa canary --workload` share."""

import argparse
from collections.abc import Callable
from pathlib import Path

from attn_qa.compare import workload
from attn_qa.compare.records import Settings, Workload


def configure(parser: argparse.ArgumentParser) -> None:
    group, default = parser.add_argument_group("replaying"), Settings()
    group.add_argument("--device", choices=("cuda", "cpu"), help="default: that of the recording")
    for flag, least, most, value, metavar, text in (
        ("--sample", 1, 10_000, workload.SAMPLE_SIZE, "N", "replay at most this many distinct calls"),
        ("--rounds", 9, 1000, default.rounds, "N", "each environment's turns at each call"),
        ("--timeout", 1, 86_400, int(default.timeout), "SECONDS", "take a call that needs longer for hung"),
        (
            "--time-margin",
            0,
            1_000_000,
            100 * default.time_margin,
            "PERCENT",
            "how much slower is no regression",
        ),
        (
            "--error-margin",
            0,
            1_000_000,
            100 * default.error_margin,
            "PERCENT",
            "how much larger an error may grow",
        ),
    ):
        convert = _between(least, most, type(value))
        group.add_argument(
            flag, type=convert, default=value, metavar=metavar, help=f"{text} (default: {value:g})"
        )


def read(path: Path, args: argparse.Namespace) -> tuple[Workload, Settings]:
    settings = Settings(args.rounds, args.timeout, args.time_margin / 100, args.error_margin / 100)
    return workload.sample(workload.read(path), args.sample, args.device), settings


def _between(least: int, most: int, kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(
                f"got {text}; expected a number from {least} up to the limit of {most:,}"
            )
        return value

    return number
