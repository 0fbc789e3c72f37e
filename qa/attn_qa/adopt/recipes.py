"""The commands that a project's CI, scripts, Makefile and Dockerfiles run."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any, Literal

import yaml

from attn_qa.adopt import shell
from attn_qa.adopt.notes import Notes
from attn_qa.adopt.tree import Tree, reading
from attn_qa.errors import QaError

Device = Literal["cpu", "gpu"]
Tier = Literal["pull_request", "nightly", "manual"]

# In a path: for hardware that FlashAttention's CUDA kernels do not run on.
OTHER_HARDWARE = re.compile(r"(?i)(?<![a-z])(amd(?!64)|rocm|ascend|npu|xla|tpu|xpu|hpu|mlu)(?![a-z])")
_HOSTED = re.compile(r"(ubuntu|macos|windows)-(latest|[\d.]+)(-arm)?")
_GPU = re.compile(r"gpu|cuda|nvidia|(\b|\dx)([abh][12]00|a10g?|a6000|l40?s?|t4|v100)\b", re.IGNORECASE)
_OLDEST = re.compile(r"(?i)(?<![a-z])(minimum|oldest|lowest|min[-_ ]?(versions?|deps|req|(py)?torch))")
_ON_CHANGE = {"pull_request", "pull_request_target", "merge_group", "push", "workflow_call"}
_EXPRESSION = re.compile(r"\$\{\{\s*([\w.-]+)\s*\}\}")
_MOST_ROWS = 256  # GitHub's own limit.
_DEEPEST_CALL = 3


@dataclass(frozen=True)
class Recipe:
    """One CI job, or one script that no job calls. Such a script has no tier."""

    source: str
    commands: tuple[shell.Command, ...]
    tier: Tier | None = None
    device: Device | None = None
    labels: tuple[str, ...] = ()
    secrets: frozenset[str] = frozenset()
    job: str = ""  # Its id and its name.

    @property
    def tests_oldest_versions(self) -> bool:
        """Its pins are then the project's lower bounds, and not what the project runs on."""
        return bool(_OLDEST.search(f"{self.source} {self.job}"))


def read_recipes(tree: Tree, notes: Notes) -> list[Recipe]:
    reader = _Reader(tree)
    recipes: list[Recipe] = []
    for path in sorted(tree.root.glob(".github/workflows/*.y*ml")):
        name = os.path.relpath(path, tree.root)
        try:
            with reading(name):
                recipes += reader.workflow(name)
        except QaError as error:
            notes.decided.append(f"Passed over a workflow: {error}")
    for file in tree.files:
        if file.suffix in (".sh", ".bash") and str(file) not in reader.called:
            recipes.append(Recipe(str(file), tuple(reader.script(tree.text(file), {}))))
        elif "dockerfile" in file.name.lower() and file.suffix not in (".py", ".md"):
            recipes.append(Recipe(str(file), tuple(shell.commands(_as_script(tree.text(file)), {}))))
    if tests := [name for name in reader.targets if "test" in name and f"make {name}" not in reader.called]:
        recipes.append(Recipe("Makefile", tuple(reader.script(f"make {' '.join(tests)}", {}))))
    return recipes


class _Reader:
    def __init__(self, tree: Tree) -> None:
        self.tree, self.called = tree, set[str]()
        makefile = re.sub(r"\$\((\w+)\)", r"${\1}", tree.text("Makefile").replace("\\\n", " "))
        self.make_variables = dict(re.findall(r"^(\w+)[ \t]*[:?]?=[ \t]*(.*)", makefile, re.MULTILINE))
        self.targets = dict(re.findall(r"^([\w.-]+)[ \t]*:(?!=).*((?:\n\t.*)+)", makefile, re.MULTILINE))

    def script(
        self, text: str, known: Mapping[str, str], folder: str = ".", depth: int = 0
    ) -> Iterator[shell.Command]:
        """With the commands of the scripts and make targets that it calls."""
        for command in shell.commands(text, known, folder):
            yield command
            if depth < _DEEPEST_CALL:
                for callee, variables in self._callees(command):
                    for inner in self.script(callee, {**known, **variables}, command.folder, depth + 1):
                        yield replace(inner, variables={**command.variables, **inner.variables})

    def _callees(self, command: shell.Command) -> Iterator[tuple[str, Mapping[str, str]]]:
        for word in command.words:
            path = os.path.normpath(f"{command.folder}/{word}")
            if command.words[0] == "make" and word in self.targets:
                self.called.add(f"make {word}")
                yield re.sub(r"\n\t[@-]*", "\n", self.targets[word]), self.make_variables
            elif word.endswith(".sh") and not path.startswith("..") and self.tree.has(path):
                self.called.add(path)
                yield self.tree.text(path), command.variables

    def workflow(self, name: str) -> Iterator[Recipe]:
        document = self._yaml(name)
        events = document.get("on", ())
        on_change = _ON_CHANGE.intersection([events] if isinstance(events, str) else events)
        for job_id, job in document.get("jobs", {}).items():
            strategy = job.get("strategy", {})
            for row in _rows(strategy.get("matrix") if isinstance(strategy, dict) else None):
                variables = _mapping(document.get("env")) | _mapping(job.get("env"))
                context = {"matrix": row, "env": variables}
                runs_on = job.get("runs-on", [])
                runs_on = runs_on.get("labels", []) if isinstance(runs_on, dict) else runs_on
                labels = [
                    _fill(each, context) for each in ([runs_on] if isinstance(runs_on, str) else runs_on)
                ]
                folder = job.get("defaults", {}).get("run", {}).get("working-directory", ".")
                yield Recipe(
                    name,
                    tuple(self._steps(job.get("steps", ()), context, folder)),
                    "pull_request" if on_change else "nightly",
                    _device(labels, job.get("container")),
                    tuple(labels),
                    frozenset(re.findall(r"'(\w+)': '\$\{\{\s*secrets\.", str([variables, job]))),
                    f"{job_id} {_fill(job.get('name', ''), context)}",
                )

    def _steps(self, steps: Sequence[Any], context: dict[str, Any], folder: str) -> Iterator[shell.Command]:
        for step in steps:
            if "run" in step:
                own = {key: _fill(value, context) for key, value in _mapping(step.get("env")).items()}
                known = {key: _fill(value, context) for key, value in context["env"].items()} | own
                place = _fill(step.get("working-directory", folder), context)
                for command in self.script(_fill(step["run"], context), known, place):
                    yield replace(command, variables={**known, **command.variables})
            elif step.get("uses", "").startswith("./") and "inputs" not in context:
                names = [str(PurePosixPath(step["uses"], f"action.{end}")) for end in ("yml", "yaml")]
                for action in map(self._yaml, filter(self.tree.has, names)):
                    inputs = {key: each.get("default", "") for key, each in action.get("inputs", {}).items()}
                    inputs |= {key: _fill(value, context) for key, value in step.get("with", {}).items()}
                    yield from self._steps(action["runs"].get("steps", ()), context | {"inputs": inputs}, ".")

    def _yaml(self, name: str) -> Any:
        try:
            return yaml.load(self.tree.text(name), Loader=yaml.CBaseLoader) or {}  # Every scalar stays text.
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from None


def _mapping(value: Any) -> dict[str, Any]:
    """GitHub takes an expression wherever it takes a mapping."""
    return value if isinstance(value, dict) else {}


def _rows(matrix: Any) -> list[dict[str, Any]]:
    lists = {key: values for key, values in _mapping(matrix).items() if isinstance(values, list)}
    included = [_mapping(row) for row in lists.pop("include", [])]
    lists.pop("exclude", None)
    products = itertools.islice(itertools.product(*lists.values()), _MOST_ROWS)
    rows = [dict(zip(lists, values, strict=True)) for values in products] or [{}]
    return [*(rows if lists or not included else ()), *(rows[0] | row for row in included)]


def _fill(text: Any, context: Mapping[str, Any]) -> str:
    def value(match: re.Match[str]) -> str:
        found: Any = context
        for key in match[1].split("."):
            found = _mapping(found).get(key)
        return found if isinstance(found, str) else match[0]

    return _EXPRESSION.sub(value, str(text))


def _device(labels: Sequence[str], container: Any) -> Device | None:
    if labels and all(map(_HOSTED.fullmatch, labels)):
        return "cpu"
    return "gpu" if any(map(_GPU.search, labels)) or "--gpus" in str(container) else None


def _as_script(dockerfile: str) -> str:
    script = re.sub(r"^(ARG|ENV)\s+", "", dockerfile, flags=re.MULTILINE)
    return re.sub(r"^RUN\s+(--\S+\s+)*", "cd /;", script, flags=re.MULTILINE)
