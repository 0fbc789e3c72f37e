"""The settings of CI."""

from typing import Literal

from pydantic import Field, StrictBool

from attn_qa.model import fields as f
from attn_qa.model.record import Record


class Ci(Record):
    """Settings of the generated workflow and its gate."""

    run_label: f.Line = Field(
        default="run-l3", description="The pull request label that starts `label` suites."
    )
    coverage_label: f.Line = Field(
        default="coverage-approved", description="The label that approves lost coverage."
    )
    install: f.Distinct[f.Line] = Field(
        default=(), description="What a job installs, attn-qa first: paths, wheels or git URLs."
    )
    python: f.PythonVersion = Field(default="3.12", description="The Python that runs nox.")
    checks: f.Distinct[f.Name] = Field(
        default=(), description="Other nox targets that the gate requires: lint, say."
    )
    nightly: f.Cron = Field(default="17 3 * * *", description="When the nightly run starts, in UTC.")
    secrets: dict[f.VariableName, f.Some[f.Name]] = Field(
        default={}, description="Each secret, with the suites that get it. A fork's code gets none."
    )
    submodules: StrictBool = Field(default=False, description="Whether jobs check submodules out too.")
    push_branches: f.Some[f.Line] = Field(
        default=("main", "master"), description="The branches on which a push starts `push` suites."
    )
    workflow: Literal["standalone", "reusable", "none"] = Field(
        default="standalone",
        description="`reusable` for a workflow that your own calls, `none` for another CI system.",
    )
    ignore_paths: f.Globs = Field(
        default=(), description="A pull request that changes nothing else makes no suite due."
    )
