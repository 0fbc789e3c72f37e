"""The script that runs in the examined interpreter: probe.py ANSWER_FILE SECONDS QUESTION [ARGUMENT].

That interpreter may be any Python from 3.9 on, without attn, so this needs the standard library alone.
"""

from __future__ import annotations

import base64
import csv
import faulthandler
import hashlib
import importlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import sys
from collections import defaultdict
from types import ModuleType
from typing import Any

KERNEL_PACKAGES = ("flash-attn", "flashattn-hopper", "nvidia-cutlass-dsl", "quack-kernels")
FA4_STACK = ("flash-attn-4", "nvidia-cutlass-dsl", "quack-kernels", "apache-tvm-ffi", "torch-c-dlpack-ext")
AUDITED = KERNEL_PACKAGES + FA4_STACK
GPU_MAJORS = {"fa2": range(8, 13), "fa3": range(8, 10), "fa4": range(8, 13)}


def inventory() -> dict[str, Any]:
    """Installed distributions, their damaged files, and the files that several claim. Imports none."""
    distributions: dict[str, Any] = {}
    claims: dict[str, dict[str, str]] = defaultdict(dict)
    for distribution in importlib.metadata.distributions():
        metadata: Any = distribution.metadata  # its stubs have no .get before Python 3.12
        if not metadata.get("Name"):  # what an interrupted install leaves
            continue
        name = re.sub(r"[-_.]+", "-", metadata["Name"]).lower()
        if name in distributions:  # hidden by one earlier on the path
            continue
        root = str(distribution.locate_file(""))
        # Not .files, which from Python 3.12 on leaves out those that are missing.
        rows = [row for row in csv.reader((distribution.read_text("RECORD") or "").splitlines()) if row]
        rows = [row for row in rows if len(row) == 3 and row[1] and not row[0].endswith(".pyc")]
        damage = defaultdict(list)
        for path, digest, size in rows:
            location = os.path.normpath(os.path.join(root, path))
            claims[location][name] = digest
            is_script = path.startswith("../")  # images often copy site-packages alone
            if name.startswith(AUDITED) and not is_script and (kind := _damage(name, location, digest, size)):
                damage[kind].append(location)
        distributions[name] = {
            "name": name,
            "version": metadata.get("Version") or "unknown",
            "origin": _origin(distribution),
            "has_utils": any(re.match(r"utils(/|\.py$)", row[0]) for row in rows),
            **damage,
        }
    shared = defaultdict(list)
    for location, owners in claims.items():
        if len(owners) > 1:
            shared[tuple(sorted(owners)), len(set(owners.values())) == 1].append(location)
    return {
        "python_version": platform.python_version(),
        "distributions": distributions,
        "shared": [
            {"owners": owners, "identical": identical, "files": sorted(files)}
            for (owners, identical), files in shared.items()
        ],
    }


def _damage(name: str, location: str, digest: str, size: str) -> str | None:
    if not os.path.isfile(location):
        return "missing"
    # FA2's and FA3's gigabyte of kernels is judged by its size.
    if not (location.endswith(".py") or name.startswith(FA4_STACK)):
        return "changed" if size and os.path.getsize(location) != int(size) else None
    algorithm, _, expected = digest.partition("=")
    found = hashlib.new(algorithm)
    with open(location, "rb") as file:
        while block := file.read(2**20):
            found.update(block)
    spellings = (base64.urlsafe_b64encode(found.digest()).decode().rstrip("="), found.hexdigest())
    return None if expected.rstrip("=") in spellings else "changed"


def _origin(distribution: importlib.metadata.Distribution) -> str | None:
    """The wheel, folder or commit that it was installed from, if not from an index."""
    try:
        record = json.loads(distribution.read_text("direct_url.json") or "{}")
    except ValueError:  # cut short by an interrupted install
        return None
    url: str | None = record.get("url")
    if vcs := record.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"{url}#subdirectory={record['subdirectory']}" if "subdirectory" in record else url


def torch_facts() -> dict[str, Any]:
    import torch

    facts: dict[str, Any] = {"version": str(torch.__version__), "cuda": torch.version.cuda}
    facts.update(gpus=[], cuda_error=None)
    try:
        torch.cuda.init()
        gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return {**facts, "gpus": [{"name": gpu.name, "capability": (gpu.major, gpu.minor)} for gpu in gpus]}
    except Exception as error:
        return {**facts, "cuda_error": _describe(error)}


def imports(generation: str) -> dict[str, Any]:
    _interface(generation)
    try:
        from attn.backends import BACKENDS
    except Exception:  # attn is optional here
        return {"declined": None}
    return {"declined": BACKENDS[generation].status.reason}


def launches(generation: str) -> dict[str, Any]:
    """One small forward on the first GPU, checked against float32 attention."""
    import torch

    function, errors = _interface(generation).flash_attn_func, []
    for dim in (128, 64):  # a cut-down build may hold only one
        q, k, v = (torch.randn(1, 256, 2, dim).to(torch.bfloat16) for _ in range(3))
        try:
            out = function(q.cuda(), k.cuda(), v.cuda(), causal=True)
            out = (out if isinstance(out, torch.Tensor) else out[0]).cpu()
        except Exception as error:
            if "out of memory" in str(error):  # a busy GPU says nothing about the install
                return {"launched": False}
            errors.append(error)
            continue
        q, k, v = (x.float().transpose(1, 2) for x in (q, k, v))
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        difference = (out - expected.transpose(1, 2)).abs().max().item()
        if not difference < 0.05:
            raise ArithmeticError(f"the output differs from plain attention's by {difference:.3g}")
        return {"launched": True}
    raise errors[0]


def _interface(generation: str) -> ModuleType:
    import torch  # noqa: F401  # the extensions link against its libraries

    if generation != "fa3":
        return importlib.import_module(
            "flash_attn.flash_attn_interface" if generation == "fa2" else "flash_attn.cute.interface"
        )
    nested = "flash_attn_3.flash_attn_interface"
    is_nested = importlib.util.find_spec("flash_attn_3") and importlib.util.find_spec(nested)
    return importlib.import_module(nested if is_nested else "flash_attn_interface")


def utils_location(after_importing: str = "") -> dict[str, Any]:
    """Where an installed top-level `utils` comes from. It is found, not imported."""
    if after_importing:
        importlib.import_module(after_importing)
    spec = importlib.util.find_spec("utils")
    return {"path": spec and spec.origin}


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def main(answer_file: str, seconds: str, question: str, *arguments: str) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(float(seconds), exit=True)  # also ends a probe whose doctor was killed
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(os.path.realpath(__file__))]
    try:
        answer = {"facts": globals()[question](*arguments)}
    except BaseException as error:
        answer = {"error": _describe(error)}
    with open(answer_file, "w", encoding="utf-8") as file:
        json.dump(answer, file)
    os._exit(0)  # a library's threads and exit handlers may hang too


if __name__ == "__main__":
    main(*sys.argv[1:])
