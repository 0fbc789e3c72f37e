"""Install one stack after another into a scratch venv, and probe each."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from uv import find_uv_bin

from attn_qa import files
from compatibility.table import Cell, Stack

TORCH = "torch==2.11.0"
_PROBE = Path(__file__).with_name("probe.py")
_PROBE_TIMEOUT = 1200
_DESCRIBE = (
    "import platform; from importlib.metadata import version as v; "
    "print(f\"Python {platform.python_version()}, torch {v('torch')}, apache-tvm-ffi {v('apache-tvm-ffi')}\")"
)


def measure(stacks: Sequence[Stack]) -> Iterator[Cell]:
    with tempfile.TemporaryDirectory(prefix="fa4-compatibility-") as name:
        folder = Path(name)
        python = folder / "venv" / "bin" / "python"
        _uv("venv", f"--python={sys.executable}", folder / "venv")
        for stack in stacks:
            # As overrides, the pins beat what the three declare of each other. --exact removes the last
            # stack's libraries, and leaves torch and its bytecode in place.
            pins = folder / "pins.txt"
            files.write(
                pins, "".join(f"{name}=={version}\n" for name, version in stack.versions.items()), files.OWN
            )
            _uv(
                *("pip", "install", f"--python={python}", "--exact", f"--overrides={pins}"),
                *(f"--requirements={pins}", TORCH),
            )
            yield _probe(stack, python, folder / "outcome.jsonl")


def _probe(stack: Stack, python: Path, outcome: Path) -> Cell:
    files.delete(outcome, files.OWN)
    try:
        output = subprocess.run(
            [python, "-I", _PROBE, outcome],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_PROBE_TIMEOUT,
        ).stdout
    except subprocess.TimeoutExpired:  # a busy machine looks the same, so this is no measurement
        raise SystemExit(f"error: no answer in {_PROBE_TIMEOUT} s with {stack}") from None
    if not outcome.exists():
        raise SystemExit(
            f"error: the probe did not reach FA4 with {stack}:\n{output.decode(errors='replace')}"
        )
    tools = subprocess.run([python, "-I", "-c", _DESCRIBE], capture_output=True, text=True, check=True).stdout
    last = outcome.read_text(encoding="utf-8").splitlines()[-1]
    return Cell(stack=stack, measured_with=tools.strip(), **json.loads(last))


def _uv(*arguments: str | Path) -> None:
    if subprocess.run([find_uv_bin(), "--quiet", *arguments]).returncode:
        raise SystemExit(
            "error: an install failed, which says nothing about the stack. Its cell is unchanged."
        )
