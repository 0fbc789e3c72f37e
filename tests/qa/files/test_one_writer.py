"""No source file writes or deletes a file but through `attn_qa.files`."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
CALLS = re.compile(
    r".*\.(write_text|write_bytes|touch|unlink|rename|savefig)|ElementTree.*\.write|(json|pickle)\.dump"
    r"|os\.(replace|remove|truncate)|shutil\.(copy|copy2|copyfile|copytree|move|rmtree)"
)
ALLOWED = {
    "qa/attn_qa/files/": "the one writer",
    "qa/attn_qa/witness/": "runs in the user's Python, and writes only into new folders",
    "qa/attn_qa/envs/build/external.py: made.rename": "moves a finished folder to a new name",
    "qa/attn_qa/envs/file_locks.py: path.open": "locks a file, and writes nothing",
    "qa/attn_qa/process/terminal.py: open": "/dev/null",
    "qa/attn_qa/process/tree.py: open": "a pipe",
    "benchmarks/runner.py: shutil.copytree": "into a new temporary folder",
    "compatibility/probe.py": "runs in a venv with no attn-qa",
    "tools/conda_tools.py: finished.touch": "an empty mark in a folder that it has just made",
}


def writes(source):
    for call in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)):
        name = ast.unparse(call.func)
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        modes = [each.value for each in given if isinstance(each, ast.Constant)]
        opens = re.fullmatch(r"(.*\.)?(open|FileIO)", name)
        if (
            CALLS.fullmatch(name)
            or (opens and any(re.fullmatch(r"[wax][bt+]*|rb?\+b?", str(mode)) for mode in modes))
            or (name.endswith(".replace") and len(call.args) == 1 and not call.keywords)
        ):
            yield name


@pytest.mark.parametrize("code", ["p.write_text(t)", "open(p, 'w')", "p.open(mode='ab')", "p.replace(q)"])
def test_another_way_to_write_is_seen(code):
    assert list(writes(code))


def test_every_file_is_written_and_deleted_in_one_place():
    found = [
        f"{path.relative_to(ROOT)}: {name}"
        for folder in ("qa/attn_qa", "tools", "benchmarks", "compatibility")
        for path in (ROOT / folder).rglob("*.py")
        for name in writes(path.read_bytes())
    ]
    assert [each for each in found if not each.startswith(tuple(ALLOWED))] == []
