"""Put the witness where a Python will find it, and tell it what to watch."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from attn_qa import witness
from attn_qa.model.kernel import BUILT_IN, KernelFamily
from attn_qa.witness.events import RUN_VARIABLE, SETTINGS_FILE

PACKAGE = "attn_qa_plugin"
_PTH = f"import os; {RUN_VARIABLE!r} in os.environ and __import__({PACKAGE!r}).start()\n"


def install_in_venv(site_packages: Path) -> None:
    _copy(site_packages, {f"{PACKAGE}.pth": _PTH.encode()})


def install_on_path(folder: Path) -> None:
    """For a Python that is not ours to write to. `folder` goes first on its PYTHONPATH."""
    _copy(folder, {"sitecustomize.py": (Path(witness.__path__[0]) / "sitecustomize.py").read_bytes()})


def _copy(folder: Path, starter: dict[str, bytes]) -> None:
    source = Path(witness.__path__[0])
    files = {f"{PACKAGE}/{path.relative_to(source)}": path.read_bytes() for path in source.rglob("*.py")}
    for name, content in (files | starter).items():
        target = folder / name
        if not target.exists() or target.read_bytes() != content:
            # Another suite may be running in this venv, so no file is ever half written.
            target.parent.mkdir(parents=True, exist_ok=True)
            partial = folder / PACKAGE / f"{os.getpid()}.partial"
            partial.write_bytes(content)
            partial.replace(target)


def describe_kernels(families: Mapping[str, KernelFamily], of_pytorch: Collection[str]) -> dict[str, Any]:
    """PyTorch's own operators are watched only for the families in `of_pytorch`."""
    described = {}
    for name, family in families.items():
        skipped = "aten::" if name in BUILT_IN and name not in of_pytorch else ()
        entries = {
            direction: [entry for entry in getattr(family, direction) if not entry.startswith(skipped)]
            for direction in ("forward", "backward")
        }
        if any(entries.values()):
            facts = {"distributions": family.distributions, "arguments": family.arguments}
            described[name] = {**entries, **facts, "built_in": name in BUILT_IN}
    return described


def begin(folder: Path, settings: Mapping[str, object]) -> dict[str, str]:
    """Returns the variable that makes a process report into `folder`."""
    (folder / SETTINGS_FILE).write_text(json.dumps(settings), encoding="utf-8")
    return {RUN_VARIABLE: str(folder)}
