"""How a test file is run: by which command, or by pytest with which selection and variables."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from attn_qa.adopt.invocations import PytestRun, marker_device, torchrun
from attn_qa.adopt.project import Project
from attn_qa.adopt.recipes import Device
from attn_qa.adopt.testfile import TestFile

_IS_A_RANK = re.compile(r"init_process_group|init_device_mesh|[\"'](LOCAL_)?RANK[\"']")
_OF_A_LIBRARY = re.compile(
    r"(CUBLAS|HF|NCCL|NVIDIA|OMP|PYTORCH|TOKENIZERS|TORCH\w*|TRANSFORMERS|TRITON|VLLM|WANDB)_"
)
# By the runner, as secrets, or by the environment's generation.
_SET_ELSEWHERE = re.compile(
    r"CI|HOME|\w*(PATH|VISIBLE_DEVICES|TOKEN|KEY|SECRET)|GITHUB_\w+|\w*(FLASH\w*|FA)_?V?[234]"
)


@dataclass(frozen=True)
class Way:
    """Files that are run alike share one step."""

    markers: str = ""
    keywords: str = ""
    variables: tuple[tuple[str, str], ...] = ()
    command: tuple[str, ...] = ()
    ranks: int = 1


def commands(project: Project, test: TestFile) -> list[Way]:
    """Empty for a file that plain pytest runs."""
    launches = [
        each for each in project.launches if each.file == test.path and (each.ranks or not test.tests)
    ]
    by_pytest = test.tests and any(str(test.path) in run.selection.paths for run in project.runs)
    # A file that pytest runs by name, and torchrun too, starts its own ranks.
    launches = [each for each in launches if not by_pytest or "pytest" in each.words]
    if launches:
        return list(dict.fromkeys(Way(command=each.words, ranks=each.ranks or 1) for each in launches))
    is_a_rank = _IS_A_RANK.search(test.text) and not re.search("spawn|subprocess", test.text)
    if not test.is_program or (test.tests and (not is_a_rank or "pytest" in test.text)):
        return []
    if is_a_rank:
        return [Way(command=(*torchrun(2), str(test.path)), ranks=2)]
    return [Way(command=("python", str(test.path)))]


def by_pytest(project: Project, runs: Sequence[PytestRun], device: Device, gpu_markers: Sequence[str]) -> Way:
    """As `runs` do, which are the project's own. With `gpu_markers`, only the device's share of the tests."""
    runs = [run for run in runs if run.recipe.tier == "pull_request"] or runs
    default = project.settings.selection.markers
    expression = _any_of({run.selection.markers or default for run in runs} or {default})
    if marker_device(expression) != device:
        share = (
            " or ".join(gpu_markers)
            if device == "gpu"
            else " and ".join(f"not {each}" for each in gpu_markers)
        )
        expression = _all_of([share, *_apart_from_the_device(expression)])
    keywords = {run.selection.keywords for run in runs}
    shared = set.intersection(*(set(run.variables.items()) for run in runs)) if runs else set()
    variables = tuple(sorted(each for each in shared if _is_for_the_tests(project, *each)))
    return Way(expression, keywords.pop() if len(keywords) == 1 else "", variables)


def _any_of(expressions: set[str]) -> str:
    if "" in expressions or any(f"not {each}" in expressions for each in expressions):
        return ""
    return " or ".join(f"({each})" if len(expressions) > 1 else each for each in sorted(expressions))


def _all_of(expressions: Sequence[str]) -> str:
    given = list(filter(None, expressions))
    return " and ".join(f"({each})" if " or " in each and len(given) > 1 else each for each in given)


def _apart_from_the_device(expression: str) -> list[str]:
    """`not gpu and not slow` still says something about slow tests on a GPU."""
    terms = [expression] if re.search(r"\bor\b|\(", expression) else re.split(r"\s+and\s+", expression)
    return [term for term in terms if not marker_device(term)]


def _is_for_the_tests(project: Project, name: str, value: str) -> bool:
    is_read = _OF_A_LIBRARY.match(name) or name in project.sources.testing_text
    return (
        bool(is_read)
        and "$" not in value
        and not value.startswith("/")
        and not _SET_ELSEWHERE.fullmatch(name)
    )
