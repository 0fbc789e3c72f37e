"""Save a script and tensors that repeat a fault with nothing but the kernel's library."""

from __future__ import annotations

import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..reading.layout import last_offset
from .judge import Row

_MOST_ROWS = 32
_SCRIPT = '''\
"""Repeats one call to {entry}, and exits with status 1 while its answer is wrong.

call.pt holds the arguments, and some rows of the answer as computed in float64. A row's error is its
Euclidean distance from that. Its bound is twice plain attention's error in the same dtype, plus a floor.
"""

{notes}

import pathlib
import sys

import torch

{load}

saved = torch.load(pathlib.Path(__file__).with_name("call.pt"), weights_only=True)


def restore(value):
    if not isinstance(value, dict):
        return value
    tensor = value["memory"].to(value["device"]).as_strided(value["shape"], value["stride"])
    return tensor.requires_grad_(value["requires_grad"])


args = [restore(value) for value in saved["args"]]
kwargs = {{name: restore(value) for name, value in saved["kwargs"].items()}}
with torch.no_grad():
    result = kernel(*args, **kwargs)

wrong = 0
for row in saved["rows"]:
    holder = {{"result": result, "args": args, "kwargs": kwargs}}[row["holder"]]
    actual = holder[row["key"]][row["index"]].double().cpu().flatten()[: len(row["exact"])]
    error = (actual - row["exact"]).norm().item()
    if row["sees_no_key"] and actual.isinf().all():
        error = 0.0
    wrong += not error <= row["bound"]
    print(f"{{row['name']}}{{list(row['index'])}}: error {{error:.3g}}, bound {{row['bound']:.3g}}")
print(f"{{wrong}} of {{len(saved['rows'])}} rows are wrong")
sys.exit(1 if wrong else 0)
'''


def save(
    folder: str,
    entry: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    result: Any,
    views: dict[str, Tensor],
    rows: list[Row],
    notes: list[str],
) -> Path:
    """`views` are the tensors that `rows` index."""
    holders: dict[str, dict[Any, Any]] = {
        "result": dict(enumerate(result or ())),
        "args": dict(enumerate(args)),
        "kwargs": kwargs,
    }
    call = {
        "version": 1,
        "args": [_stored(value) for value in args],
        "kwargs": {name: _stored(value) for name, value in kwargs.items()},
        "rows": [_located(row, views[row.name], holders) for row in rows[:_MOST_ROWS]],
    }
    device = views[rows[0].name].device
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    notes = [f"Seen with torch {torch.__version__} on {machine}:", *notes]
    Path(folder).mkdir(parents=True, exist_ok=True)
    home = Path(tempfile.mkdtemp(prefix=re.sub(r"\W+", "-", entry).strip("-") + "-", dir=folder))
    script = _SCRIPT.format(entry=entry, notes="\n".join(f"# {note}" for note in notes), load=_loader(entry))
    try:
        torch.save(call, home / "call.pt")
        (home / "repeat.py").write_text(script, encoding="utf-8")
    except BaseException:
        shutil.rmtree(home)  # Half a reproducer is of no use, and may have filled the disk.
        raise
    return home / "repeat.py"


def _stored(value: Any) -> Any:
    """Tensors keep their strides, since faults depend on them. Generators and tuning objects are left out."""
    if isinstance(value, Tensor):
        length = last_offset(value) + 1 if value.numel() else 0
        memory = value.detach().as_strided((length,), (1,)).to("cpu", copy=True)
        return {
            "memory": memory,
            "shape": [*value.shape],
            "stride": value.stride(),
            "device": value.device.type,
            "requires_grad": value.requires_grad,
        }
    if type(value) in (list, tuple) and all(isinstance(item, int) for item in value):
        return value
    return value if isinstance(value, int | float) else None


def _located(row: Row, view: Tensor, holders: dict[str, dict[Any, Any]]) -> dict[str, Any]:
    """Where the row is in the library's own layout."""
    holder, key, tensor = next(
        (holder, key, x)
        for holder, values in holders.items()
        for key, x in values.items()
        if isinstance(x, Tensor) and x.numel() and x.data_ptr() == view.data_ptr()
    )
    offset = sum(index * stride for index, stride in zip(row.place, view.stride(), strict=False))
    index = [0] * tensor.dim()
    for axis in sorted(range(tensor.dim()), key=tensor.stride, reverse=True):
        if tensor.shape[axis] > 1:
            index[axis], offset = divmod(offset, tensor.stride(axis))
    return {
        "name": row.name,
        "holder": holder,
        "key": key,
        "index": tuple(index if row.name in ("lse", "dsinks") else index[:-1]),
        "exact": row.exact.clone(),
        "bound": row.bound,
        "sees_no_key": row.sees_no_key,
    }


def _loader(entry: str) -> str:
    if "::" not in entry:
        module, _, function = entry.partition(":")
        return f"import {module}\n\nkernel = {module}.{function}"
    namespace, _, operator = entry.partition("::")
    return f"{_registration(namespace, entry)}kernel = torch.ops.{namespace}.{operator}"


def _registration(namespace: str, entry: str) -> str:
    """A line that makes the operator exist."""
    if namespace == "aten":
        return ""
    if f"{namespace}._C" in sys.modules:
        return f"import {namespace}._C\n\n"
    # A build from the Hugging Face `kernels` package is a library named after its namespace.
    files = [getattr(module, "__dict__", {}).get("__file__") or "" for module in list(sys.modules.values())]
    for file in (*files, *torch.ops.loaded_libraries):
        if Path(file).name.startswith(f"{namespace}.") and file.endswith(".so"):
            return f"torch.ops.load_library({file!r})\n"
    if source := re.search(r"debug: registered at (.+\.py):\d+", torch._C._dispatch_dump(entry)):
        return f"import runpy\n\nlibrary = runpy.run_path({source[1]!r})\n"
    return f"# Import the library that registers {namespace} here.\n"
