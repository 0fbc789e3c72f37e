"""Tell the masker what a matrix says of secrets."""

import os
from typing import Any

from attn_qa import masking
from attn_qa.model.matrix import Matrix


def learn_written(data: Any) -> None:
    """Any mapping in the file may be one of variables, and any list a command."""
    if isinstance(data, dict):
        masking.learn_variables({key: str(item) for key, item in data.items() if type(item) in (str, int)})
        data = [item for item in data.values() if isinstance(item, dict | list)]
    if isinstance(data, list):
        masking.learn_command([str(item) for item in data if type(item) in (str, int)])
        for item in data:
            learn_written(item)


def learn_declared(matrix: Matrix) -> None:
    """The gate compares results with the matrix's names and allowed reasons, so those stay readable."""
    names = [*matrix.suites, *matrix.architectures, *matrix.environments, *matrix.families]
    allowed = [
        text
        for suite in matrix.suites.values()
        for field in type(suite).model_fields
        if field.startswith("allowed_")
        for text in getattr(suite, field)
    ]
    masking.learn((os.environ.get(name, "") for name in matrix.ci.secrets), public=names + allowed)
