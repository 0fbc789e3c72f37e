"""Why the gate runs: from its flags, and on GitHub from the runner's variables."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from pydantic import BaseModel, TypeAdapter, ValidationError

from attn_qa import files, repository
from attn_qa.ci.github.pools import pools
from attn_qa.ci.github.triggers import EVENTS
from attn_qa.ci.github.workflow import MATRIX_JOB, NEEDS_VARIABLE, TIER_VARIABLE, check_id
from attn_qa.errors import QaError
from attn_qa.gate.event import Event
from attn_qa.matrix import Matrix, Trigger, choices


class _Named(BaseModel):
    name: str


class _Repository(BaseModel):
    full_name: str


class _Branch(BaseModel):
    sha: str
    repo: _Repository | None = None  # None once a fork is deleted.


class _PullRequest(BaseModel):
    head: _Branch
    base: _Branch
    labels: list[_Named] = []
    draft: bool = False


class _Payload(BaseModel):
    pull_request: _PullRequest


class _Need(BaseModel):
    result: str


def read_event(
    matrix: Matrix, *, trigger: Trigger | None, labels: Sequence[str], base: str | None, commit: str | None
) -> Event:
    """GitHub's event is read only when no trigger is given."""
    from_fork = is_draft = False
    if trigger is None and (name := os.environ.get("GITHUB_EVENT_NAME")):
        trigger = _trigger(name, os.environ.get(TIER_VARIABLE))
        if name == "pull_request":
            request = _pull_request()
            labels = [*labels, *(label.name for label in request.labels)]
            base = base or _base(matrix, request)
            from_fork = request.head.repo != request.base.repo
            is_draft = request.draft
    folded = frozenset(label.casefold() for label in labels)
    trigger = trigger or "pull_request"
    if trigger == "pull_request" and matrix.ci.run_label.casefold() in folded:
        trigger = "label"
    return Event(
        trigger=trigger,
        commit=_commit(matrix, commit),
        labels=folded,
        base=base,
        from_fork=from_fork,
        is_draft=is_draft,
        job_results=_job_results(),
        other_jobs=(MATRIX_JOB, *map(check_id, matrix.ci.checks)),
        pools={job.id: pool.id for pool in pools(matrix) for job in pool.jobs},
    )


def _trigger(name: str, tier: str | None) -> Trigger:
    """`tier` is what the caller of a reusable workflow asked for. A pull request's labels choose its own."""
    if name == "pull_request_target":
        raise QaError("pull_request_target checks out the base, not the pull request; expected pull_request")
    if tier and name != "pull_request":
        tiers: dict[str, Trigger] = {each: each for each in get_args(Trigger)}
        if tier not in tiers:
            raise QaError(f"the workflow's input `tier` is {tier}; {choices(tier, tiers)}")
        return tiers[tier]
    for trigger, event in EVENTS.items():
        if event == name:
            return trigger
    known = ", ".join(EVENTS.values())
    raise QaError(f"GitHub's event is {name}; expected one of {known}, or the input `tier`, or --event")


def _pull_request() -> _PullRequest:
    path = os.environ.get("GITHUB_EVENT_PATH")
    if not path:
        raise QaError("GITHUB_EVENT_PATH is not set, so the pull request's labels and base are unknown")
    try:
        return _Payload.model_validate_json(files.read(Path(path), "an event")).pull_request
    except ValidationError as error:
        raise QaError(f"{path}: not a pull request event: {_first(error)}") from None


def _base(matrix: Matrix, request: _PullRequest) -> str:
    """The event's base can be older than the one that GitHub merged the branch into."""
    match repository.parents(matrix):
        case [base, request.head.sha]:
            return base
    return request.base.sha


def _commit(matrix: Matrix, given: str | None) -> str:
    try:
        return repository.commit(matrix, given or "HEAD")
    except QaError as error:
        if given:  # Results can be judged away from a clone that has their commit.
            return given
        raise QaError(f"{error}\nName the commit that was tested with --commit") from None


def _job_results() -> dict[str, str] | None:
    if (text := os.environ.get(NEEDS_VARIABLE)) is None:
        return None
    try:
        return {job: need.result for job, need in TypeAdapter(dict[str, _Need]).validate_json(text).items()}
    except ValidationError as error:
        raise QaError(f"{NEEDS_VARIABLE} is not GitHub's `needs` as JSON: {_first(error)}") from None


def _first(error: ValidationError) -> str:
    first = error.errors()[0]
    return ": ".join([*map(str, first["loc"]), first["msg"]])
