"""`nox -s SUITE`: run each of the suite's variants and shards, or the one that a variable names."""

import itertools
import os
from collections.abc import Sequence

from attn_qa import envs, process
from attn_qa.errors import QaError
from attn_qa.matrix import Matrix, Suite, choices
from attn_qa.model import passing
from attn_qa.model.job import JobKey, shards
from attn_qa.model.result import Status
from attn_qa.results import results_folder
from attn_qa.run import hardware, slots
from attn_qa.run.suite import run_suite, wanted_architectures


def run_jobs(matrix: Matrix, suite: Suite, extra_args: Sequence[str], ci_commit: str | None) -> Status:
    """Returns the first status that is not `passed`. No earlier result of these jobs is left on disk."""
    try:
        architectures = wanted_architectures(matrix, suite)
        variants = chosen_variants(matrix, suite)
        chosen_shards = _chosen("ATTN_QA_SHARD", suite, shards(suite))
    except QaError:
        _discard(matrix, suite, suite.architectures, matrix.variants(suite), shards(suite))
        raise
    if len(variants) * len(chosen_shards) > 1:  # The run may be cut short before each job has had its turn.
        placement = hardware.place(suite, architectures, hardware.detect_for(architectures))
        names = [each.name for each in ([placement.architecture] if placement else architectures)]
        _discard(matrix, suite, names, variants, chosen_shards)
    if extra_args and len(chosen_shards) > 1:  # They may choose fewer tests than there are shards.
        chosen_shards = (None,)
    statuses: list[Status] = []
    for variant in variants:
        results = [
            run_suite(
                matrix.for_variant(variant), suite, extra_args=extra_args, ci_commit=ci_commit, shard=shard
            )
            for shard in chosen_shards
        ]
        statuses += (result.status for result in results)
        if len(results) > 1 and all(result.status == "passed" for result in results):
            for reason in passing.whole_suite(matrix, suite, results):
                process.say(
                    f"{results[0].key._replace(shard=None).title}: failed over all its shards: {reason}"
                )
                statuses.append("failed")
    return next((status for status in statuses if status != "passed"), "passed")


def install_suite(matrix: Matrix, suite: Suite) -> None:
    """Build and audit its venvs, as for an image that is made where there is no GPU. Writes no result."""
    for variant, environment in itertools.product(chosen_variants(matrix, suite), suite.environment):
        with envs.prepare(matrix.for_variant(variant), environment) as venv:
            process.say(f"{venv.path.name} is ready. No test of {suite.name} was run.")


def chosen_variants(matrix: Matrix, suite: Suite) -> Sequence[str | None]:
    return _chosen("ATTN_QA_VARIANT", suite, matrix.variants(suite))


def _chosen(variable: str, suite: Suite, options: Sequence[str | None]) -> Sequence[str | None]:
    if not (value := os.environ.get(variable)):
        return options
    if value not in options:
        raise QaError(f"{variable} is {value}; for {suite.name}, {choices(value, filter(None, options))}")
    return (value,)


def _discard(
    matrix: Matrix,
    suite: Suite,
    architectures: Sequence[str],
    variants: Sequence[str | None],
    chosen_shards: Sequence[str | None],
) -> None:
    for key in itertools.product([suite.name], architectures, variants, chosen_shards):
        slots.discard(results_folder(matrix), JobKey(*key))
