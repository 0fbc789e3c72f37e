"""Limits on what a matrix multiplies. They are worked out from counts, before anything is expanded."""

import math
from collections.abc import Iterator

from attn_qa.model.matrix import Matrix
from attn_qa.model.violation import Location, Violation

MOST_SHARDS = 256
MOST_COMBINATIONS = 256
MOST_EXCEPTIONS = 100
MOST_VENVS = 500
MOST_JOBS = 2500
MOST_RUNS = 2500
MOST_GPUS = 1024
MOST_SECONDS = 7 * 24 * 3600
MOST_JOB_SETTINGS = 5_000_000


def violations(matrix: Matrix) -> Iterator[Violation]:
    """Only the first, since each count is cheap only if those before it are within their limits."""
    for location, count, what, limit in _counts(matrix):
        if count > limit:
            found = f"{count:,}" if count < 10**18 else "countless"
            yield location, f"found {found} {what}; the limit is {limit:,}"
            return


def _counts(matrix: Matrix) -> Iterator[tuple[Location, int, str, int]]:
    combinations = {}
    for name, environment in matrix.environments.items():
        combinations[name] = math.prod(map(len, environment.vary.values()))
        yield ("environments", name, "vary"), combinations[name], "combinations", MOST_COMBINATIONS
        yield ("environments", name, "vary_except"), len(environment.vary_except), "entries", MOST_EXCEPTIONS
    yield ("environments",), sum(combinations.values()), "environments and variants in all", MOST_VENVS
    variants = {name: len(environment.variants) for name, environment in matrix.environments.items()}
    settings = {name: len(each.model_dump_json()) for name, each in matrix.architectures.items()}
    jobs = runs = characters = 0
    for name, suite in matrix.suites.items():
        yield ("suites", name, "shards"), suite.shards, "shards", MOST_SHARDS
        yield ("suites", name, "gpus"), suite.gpus, "GPUs", MOST_GPUS
        yield ("suites", name, "timeout"), suite.timeout, "seconds", MOST_SECONDS
        on_each = suite.shards * max(variants.get(environment) or 1 for environment in suite.environment)
        jobs += on_each * len(suite.architectures)
        characters += on_each * sum(settings.get(architecture, 0) for architecture in suite.architectures)
        runs += (len(suite.steps) or 1) * len(suite.environment)
    yield ("suites",), jobs, "jobs in all, one for each architecture, variant and shard", MOST_JOBS
    yield ("suites",), runs, "steps in all, counting each once for each environment of its suite", MOST_RUNS
    yield ("architectures",), characters, "characters of settings, repeated for each job", MOST_JOB_SETTINGS
