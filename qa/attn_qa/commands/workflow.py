"""attn-qa workflow: write the GitHub Actions workflow."""

import argparse

from attn_qa.errors import QaError
from attn_qa.gate import repository
from attn_qa.matrix import load
from attn_qa.process import say
from attn_qa.render import generated, workflow


def configure(parser: argparse.ArgumentParser) -> None:
    generated.add_check_option(parser)


def run(args: argparse.Namespace) -> int:
    matrix = load(args.matrix)
    root, folder = repository.locate(matrix)
    document = generated.Document.read(root / workflow.workflow_path(folder))
    if not _is_ours(document):
        raise QaError(f"{document.path} was not written by attn-qa and would be lost; rename or remove it")
    texts = {document: workflow.workflow(matrix, folder)}
    # These settings serve the whole repository, so a matrix in a subfolder leaves them alone.
    settings = generated.Document.read(root / ".github" / "actionlint.yaml")
    if _is_ours(settings) and not folder.parts and not settings.path.with_suffix(".yml").exists():
        texts[settings] = workflow.actionlint_settings(matrix)
    if not matrix.ci.install:
        say(workflow.NO_INSTALL)
    current = [generated.update(*entry, command="workflow", check=args.check) for entry in texts.items()]
    return 0 if all(current) else 1


def _is_ours(document: generated.Document) -> bool:
    return not document.text or workflow.HEADER in document.text
