"""Follow docs/tutorial.md as written, in one shell, with the real PyTorch from the index."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
_END = "the command ended with"


class Shell:
    def __init__(self, process):
        self._process = process

    def run(self, command):
        self._process.stdin.write(f'{{ {command}\n}} </dev/null\necho "\n{_END} $?"\n')
        self._process.stdin.flush()
        lines = []
        while not (line := self._process.stdout.readline()).startswith(_END):
            assert line, f"the shell ended in `{command}`:\n{''.join(lines)}"
            lines.append(line)
        return int(line.removeprefix(_END)), "".join(lines)


def follow_console(shell, block):
    """A command fails if, and only if, its comment says so. Each line that is shown must be printed."""
    for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
        command, *shown = step.splitlines()
        status, output = shell.run(command)
        print(f"$ {command}\n{output}")
        assert (status != 0) == command.endswith("# fails"), command
        for line in shown:
            pattern = ".*".join(map(re.escape, " ".join(line.split()).split("...")))
            assert re.search(pattern, " ".join(output.split())), f"`{command}` did not print: {line}"


def follow_diff(shell, block):
    header, *lines = block.splitlines(keepends=True)
    file = Path(shell.run("pwd")[1].strip(), header.removeprefix("--- ").strip())
    before, after = ("".join(line[1:] for line in lines if line[0] in kept) for kept in (" -", " +"))
    assert file.read_text().count(before) == 1, file.read_text()
    file.write_text(file.read_text().replace(before, after))


def test_the_tutorial_works_as_written(tmp_path):
    for folder in ("qa", "examples/tutorial"):
        ignored = shutil.ignore_patterns("__pycache__", ".nox", ".venv")
        shutil.copytree(CHECKOUT / folder, tmp_path / "clone" / folder, ignore=ignored)
    ours = ("ATTN_QA_", "PYTHON", "PYTEST_", "NOX_", "GITHUB_", "VIRTUAL_ENV")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    variables |= {name: value for name, value in os.environ.items() if name.startswith("ATTN_QA_TREE_")}
    variables["PATH"] = os.pathsep.join([str(Path(sys._base_executable).parent), os.defpath])
    for role in ("AUTHOR", "COMMITTER"):
        variables |= {f"GIT_{role}_NAME": "test", f"GIT_{role}_EMAIL": "test@example.invalid"}
    page = (CHECKOUT / "docs/tutorial.md").read_text()
    blocks = re.findall(r"^```(\w+)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    assert {kind for kind, _ in blocks} == {"console", "diff"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["bash"], cwd=tmp_path / "clone", env=variables, text=True, **pipes) as process:
        for kind, block in blocks:
            (follow_console if kind == "console" else follow_diff)(Shell(process), block)
