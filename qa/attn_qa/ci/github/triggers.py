"""Which of GitHub's events start the workflow, and each of its jobs."""

import re

from attn_qa.ci.github.syntax import Mapping, expression
from attn_qa.errors import QaError
from attn_qa.matrix import Matrix, Trigger
from attn_qa.model.job import jobs

EVENTS: dict[Trigger, str] = {
    "pull_request": "pull_request",
    "merge_queue": "merge_group",
    "push": "push",
    "nightly": "schedule",
    "manual": "workflow_dispatch",
}
_PULL_REQUEST_ACTIONS = ("opened", "synchronize", "reopened", "ready_for_review", "labeled", "unlabeled")
_OWN_BRANCH = "github.event.pull_request.head.repo.full_name == github.repository"
_NO_PULL_REQUEST = "github.event_name != 'pull_request'"


def is_reusable(matrix: Matrix) -> bool:
    return matrix.ci.workflow == "reusable"


def _runs_on_push(matrix: Matrix) -> bool:
    return any("push" in job.when for job in jobs(matrix))


def events(matrix: Matrix) -> Mapping:
    """The workflow's `on`."""
    if is_reusable(matrix):
        about = "The tier to run, outside a pull request. Default: the event's own."
        call: Mapping = {"inputs": {"tier": {"description": about, "type": "string", "default": ""}}}
        # GitHub hands its own token on by itself, and refuses a secret of that name.
        if names := [name for name in matrix.ci.secrets if name.upper() != "GITHUB_TOKEN"]:
            call["secrets"] = {name: {"required": False} for name in names}
        return {"workflow_call": call}
    return {
        # Labels change the plan and the verdict. No `paths`: a filtered-out check stays pending.
        "pull_request": {"types": list(_PULL_REQUEST_ACTIONS)},
        "merge_group": {},
        **({"push": {"branches": list(matrix.ci.push_branches)}} if _runs_on_push(matrix) else {}),
        "schedule": [{"cron": matrix.ci.nightly}],
        "workflow_dispatch": {},
    }


def concurrency() -> Mapping:
    """Only a new commit cancels a run. A cancelled run on the same commit would leave it a failed check."""
    return {
        "group": "${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}",
        "cancel-in-progress": expression("github.event.action == 'synchronize'"),
    }


def not_a_forks_schedule() -> str:
    """A fork inherits the schedule, but seldom the runners. It can ask for its nightly run by a variable."""
    return "(github.event_name != 'schedule' || !github.event.repository.fork || vars.ATTN_QA_NIGHTLY)"


def may_use_own_runners(matrix: Matrix) -> str:
    """Here and not in the plan, so that only a change to the workflow itself can lift it."""
    if re.search(r"\$\{\{|\}\}", matrix.ci.run_label):  # A condition that is misread as text is always true.
        raise QaError(f"ci.run_label is {matrix.ci.run_label}; expected a label without `${{{{` or `}}}}`")
    label = "'" + matrix.ci.run_label.replace("'", "''") + "'"
    # Adding the label approves one commit of a fork. A label left from before a push does not.
    approved = f"github.event.action == 'labeled' && github.event.label.name == {label}"
    return f"!github.event.pull_request.draft && ({_NO_PULL_REQUEST} || {_OWN_BRANCH} || ({approved}))"


def secret(name: str) -> str:
    """Empty for a fork's pull request, even in a repository that is set to send secrets to those."""
    return expression(f"({_NO_PULL_REQUEST} || {_OWN_BRANCH}) && secrets.{name} || ''")
