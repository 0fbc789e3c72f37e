"""What one Python file imports, marks and skips, read from its syntax tree."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Literal

from attn_qa.matrix import Generation

# The first that matches counts: FA4 lives inside FA2's package name.
_KERNEL_MODULES: dict[str, Generation] = {
    "flash_attn.cute": "fa4",
    "flash_attn_3": "fa3",
    "flash_attn_interface": "fa3",
    "flash_attn": "fa2",
}
HUB_KERNEL = re.compile(
    r"(?P<repository>[\w.-]+/[\w.-]*?flash-att(?:n|ention)-?(?P<number>[234])?)(?:@(?P<revision>\S+))?"
)
_NUMBERED: dict[str, Generation] = {"2": "fa2", "3": "fa3", "4": "fa4"}
_TELLING_LENGTH = 16
# Which positional argument holds the reason.
_REASON_AT = dict.fromkeys(("skip", "skipTest", "SkipTest", "xfail"), 0)
_REASON_AT |= {"skipif": 1, "skipIf": 1, "skipUnless": 1, "importorskip": 2}

# A file cannot load without an import at its top. One in a function is needed if the function is called.
Need = Literal["loading", "calling", "optional"]


@dataclass(frozen=True)
class Module:
    path: PurePosixPath
    text: str

    @cached_property
    def tree(self) -> ast.Module:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(self.text)
        except (SyntaxError, ValueError, RecursionError):
            # A template, generated data or another Python's syntax. If it is a test, pytest will say so.
            return ast.Module([], [])

    @cached_property
    def imports(self) -> tuple[tuple[str, Need], ...]:
        found: list[tuple[str, Need]] = []
        waiting: list[tuple[ast.AST, Need]] = [(self.tree, "loading")]
        while waiting:
            node, need = waiting.pop()
            if isinstance(node, ast.Import):
                found += [(alias.name, need) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                package = [
                    *(self.path.parts[: -node.level] if node.level else ()),
                    *filter(None, [node.module]),
                ]
                found += [(".".join([*package, alias.name]), need) for alias in node.names]
            elif isinstance(node, ast.Try | ast.If | ast.With):
                need = "optional"
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and need == "loading":
                need = "calling"
            waiting += [
                (child, need) for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)
            ]
        for name, call in self._calls("importorskip", "import_module"):
            if call.args and (module := _constant(call.args[0])):
                whole_file = (
                    name == "importorskip" and not self.text.splitlines()[call.lineno - 1][:1].isspace()
                )
                found.append((module, "loading" if whole_file and generation_of(module) else "optional"))
        return tuple(found)

    @cached_property
    def hub_kernels(self) -> dict[str, str | None]:
        """The FlashAttention builds that it loads with `kernels`, each with the revision that it names."""
        if not re.search(r"get_(locked_)?kernel|load_kernel|attn_implementation", self.text):
            return {}
        matches = map(HUB_KERNEL.fullmatch, sorted(set(map(_constant, ast.walk(self.tree)))))
        found = {match["repository"]: match["revision"] for match in matches if match}
        for _, call in self._calls("get_kernel"):
            given = dict(zip(("repo_id", "revision"), call.args, strict=False))
            given |= {str(each.arg): each.value for each in call.keywords}
            repository = self._text_of(given["repo_id"]) if "repo_id" in given else ""
            if repository in found and "revision" in given:
                found[repository] = self._text_of(given["revision"]) or None
            elif repository in found and "version" in given:  # The Hub keeps each on a branch.
                found[repository] = f"v{ast.unparse(given['version'])}"
        return found

    @cached_property
    def generations(self) -> frozenset[Generation]:
        """Those that it imports, loads from the Hub, or has PyTorch or Transformers switch on."""
        found = [generation_of(name) for name, _ in self.imports]
        found += [hub_generation(repository) for repository in self.hub_kernels]
        if "activate_flash_attention_impl" in self.text:
            found += map(_NUMBERED.get, re.findall(r"""["']FA([34])["']""", self.text))
        chosen = r"""attn_implementation["']?\s*[=:]\s*["']flash_attention_([234])"""
        return frozenset(filter(None, [*found, *map(_NUMBERED.get, re.findall(chosen, self.text))]))

    @cached_property
    def definitions(self) -> dict[str, frozenset[str]]:
        """The words in each top-level assignment and function: a decorator may stand for a mark."""
        found = {}
        for node in self.tree.body if re.search("pytest|unittest", self.text) else ():
            if isinstance(node, ast.FunctionDef):
                found[node.name] = words_in([node])
            elif isinstance(node, ast.Assign):
                found |= {
                    each.id: words_in([node.value]) for each in node.targets if isinstance(each, ast.Name)
                }
        return found

    @cached_property
    def skips(self) -> tuple[str, ...]:
        """For each way in which it skips a test, text that the reason is sure to contain."""
        return tuple(filter(None, self._skips())) if re.search("pytest|unittest", self.text) else ()

    def _skips(self) -> Iterator[str]:
        for name, call in self._calls(*_REASON_AT):
            is_mark = "mark" in words_in([call.func])
            named = [each.value for each in call.keywords if each.arg in ("reason", "msg")]
            given = named or call.args[_REASON_AT[name] + (name == "xfail" and is_mark) :][:1]
            if name == "importorskip" and not given and call.args:
                yield f"could not import {self._text_of(call.args[0])!r}"
            elif name == "xfail" and (not given or _constant(given[0])):
                yield f"xfail: {_constant(given[0]) if given else ''}".strip().partition("\n")[0]
            elif given:
                yield self._text_of(given[0])
        for name in re.findall(r"mark\.(skip|xfail)\b(?!\((?!\)))", self.text):
            yield "unconditional skip" if name == "skip" else "xfail:"

    def _text_of(self, node: ast.expr) -> str:
        """The first telling piece of constant text in a string, an f-string or a top-level name for one."""
        match node:
            case ast.Name(name):
                assigned = (each for each in self.tree.body if isinstance(each, ast.Assign))
                parts = [each.value for each in assigned if ast.unparse(each.targets[0]) == name]
            case ast.JoinedStr(values):
                parts = values
            case ast.BinOp(left, ast.Add(), right):
                parts = [left, right]
            case _:
                parts = [node]
        texts = [line.strip() for part in parts for line in _constant(part).splitlines()]
        return max(texts, key=lambda text: min(len(text), _TELLING_LENGTH), default="")

    def _calls(self, *names: str) -> Iterator[tuple[str, ast.Call]]:
        for node in self._all_calls if any(f"{name}(" in self.text for name in names) else ():
            name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            if name in names:
                yield name, node

    @cached_property
    def _all_calls(self) -> list[ast.Call]:
        return [node for node in ast.walk(self.tree) if isinstance(node, ast.Call)]


def words_in(nodes: Iterable[ast.AST]) -> frozenset[str]:
    """Names and attributes. A pytest mark is spelled `mark.NAME`."""
    found = set()
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Name):
            found.add(node.id)
        elif isinstance(node, ast.Attribute):
            owner = getattr(node.value, "attr", None) or getattr(node.value, "id", None)
            found.add(f"mark.{node.attr}" if owner == "mark" else node.attr)
    return frozenset(found)


def generation_of(module: str) -> Generation | None:
    return next((its for name, its in _KERNEL_MODULES.items() if f"{module}.".startswith(f"{name}.")), None)


def hub_generation(repository: str) -> Generation:
    match = HUB_KERNEL.fullmatch(repository)
    return _NUMBERED[(match and match["number"]) or "2"]


def _constant(node: ast.AST) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
