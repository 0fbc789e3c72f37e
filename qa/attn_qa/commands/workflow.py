"""attn-qa workflow: write the GitHub Actions workflow."""

import argparse

from attn_qa import files, repository
from attn_qa.ci.github import workflow
from attn_qa.errors import QaError
from attn_qa.matrix import load
from attn_qa.process import say
from attn_qa.report import generated

WORKFLOW = files.Kind(
    "a file from `attn-qa workflow`", lambda content: workflow.HEADER.strip().encode() in content
)


def configure(parser: argparse.ArgumentParser) -> None:
    generated.add_check_option(parser)


def run(args: argparse.Namespace) -> int:
    matrix = load(args.matrix)
    root, folder = repository.locate(matrix)
    if not (wanted := workflow.files(matrix, root, folder)):
        left = generated.Document.read(workflow.workflow_path(root, folder), WORKFLOW)
        if workflow.HEADER in left.text:
            raise QaError(f"ci.workflow is none, but {left.path} would still run; remove it")
        print("ci.workflow is none, so there is no workflow to write")
        return 0
    texts = {generated.Document.read(path, WORKFLOW): text for path, text in wanted.items()}
    if not _is_ours(main := next(iter(texts))):
        raise QaError(f"{main.path} was not written by attn-qa and would be lost; rename or remove it")
    texts = {document: text for document, text in texts.items() if _is_ours(document)}
    if not matrix.ci.install:
        say(workflow.NO_INSTALL)
    current = [generated.update(*entry, command="workflow", check=args.check) for entry in texts.items()]
    return 0 if all(current) else 1


def _is_ours(document: generated.Document) -> bool:
    return not document.text or workflow.HEADER in document.text
