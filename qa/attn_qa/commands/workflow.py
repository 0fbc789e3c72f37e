"""attn-qa workflow: write the GitHub Actions workflow."""

import argparse
import os
from pathlib import Path

from attn_qa import files, repository
from attn_qa.ci.github import own_wheel, workflow
from attn_qa.errors import QaError
from attn_qa.matrix import Matrix, load
from attn_qa.report import generated

WORKFLOW = files.Kind(
    "a file from `attn-qa workflow`", lambda content: workflow.HEADER.strip().encode() in content
)


def configure(parser: argparse.ArgumentParser) -> None:
    generated.add_check_option(parser)


def run(args: argparse.Namespace) -> int:
    return 0 if generate(load(args.matrix), check=args.check) else 1


def generate(matrix: Matrix, *, check: bool) -> bool:
    """Return whether every file is now up to date."""
    root, folder = repository.locate(matrix)
    main = generated.Document.read(workflow.workflow_path(root, folder), WORKFLOW)
    if not (wanted := workflow.files(matrix, root, folder, main.text)):
        if workflow.HEADER in main.text:
            raise QaError(f"ci.workflow is none, but {main.path} would still run; remove it")
        print("ci.workflow is none, so there is no workflow to write")
        return True
    if not _is_ours(main):
        raise QaError(f"{main.path} was not written by attn-qa and would be lost; rename or remove it")
    texts = {generated.Document.read(path, WORKFLOW): text for path, text in wanted.items()}
    current = [
        generated.update(document, text, command="workflow", check=check)
        for document, text in texts.items()
        if _is_ours(document)
    ]
    current += [_update_wheel(path, wheel, check) for path, wheel in own_wheel.wanted(matrix).items()]
    return all(current)


def _update_wheel(path: Path, wheel: bytes, check: bool) -> bool:
    name = os.path.relpath(path)
    if own_wheel.is_current(path):
        print(f"{name} is up to date")
    elif check:
        print(f"{name} is missing, or is another attn-qa than this: run `attn-qa workflow`")
        return False
    else:
        files.write(path, wheel, own_wheel.KIND)
        print(f"wrote {name}. Commit it: the matrix has no ci.install, so jobs install attn-qa from it.")
    return True


def _is_ours(document: generated.Document) -> bool:
    return not document.text or workflow.HEADER in document.text
