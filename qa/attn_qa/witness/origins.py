"""Where a kernel's code came from: the file, and the distribution that installed it."""

import glob
import os
import site
import sys
from collections.abc import Sequence
from io import FileIO
from json import loads
from typing import Any
from urllib.parse import unquote


def of_module(module: Any, distributions: Sequence[str]) -> dict[str, Any]:
    """`installed` is false for a copy on sys.path, even one that brings metadata of its own."""
    file = getattr(module, "__file__", None) or ""
    for folder in [*site.getsitepackages(), site.getusersitepackages(), *sys.path] if file else ():
        for name in distributions:
            for info in glob.glob(f"{glob.escape(folder or '.')}/{name.replace('-', '_')}-*.dist-info"):
                if _records(info, file) or _is_editable(info, file):
                    version = info.removesuffix(".dist-info").rpartition("-")[2]
                    installed = folder in (*site.getsitepackages(), site.getusersitepackages())
                    return {"file": file, "package": name, "version": version, "installed": installed}
    return {"file": file, "package": None, "version": None, "installed": False}


def of_namespace(namespace: str, distributions: Sequence[str]) -> dict[str, Any]:
    """torch does not know who registered an operator. Extensions are named after their namespace."""
    modules = dict(sys.modules)
    names = [f"{namespace}._C", *(name for name in modules if name.endswith(f".{namespace}")), namespace]
    # A build from `kernels` has a module `_ops`, whose `ops` is the namespace.
    names += (
        name
        for name, module in modules.items()
        if name.endswith("._ops") and getattr(getattr(module, "ops", None), "name", None) == namespace
    )
    return of_module(next((modules[name] for name in names if name in modules), None), distributions)


def _read(path: str) -> str:
    if not os.path.exists(path):
        return ""
    with FileIO(path) as file:
        return file.readall().decode(errors="replace")


def _records(info: str, file: str) -> bool:
    folder = os.path.realpath(os.path.dirname(file))  # The file itself may be a link into an image.
    entry = os.path.relpath(os.path.join(folder, os.path.basename(file)), os.path.realpath(f"{info}/.."))
    return f"\n{entry}," in "\n" + _read(f"{info}/RECORD")


def _is_editable(info: str, file: str) -> bool:
    source = loads(_read(f"{info}/direct_url.json") or "{}")
    if not source.get("dir_info", {}).get("editable"):
        return False
    folder = os.path.realpath(unquote(source["url"].removeprefix("file://")))
    return os.path.realpath(file).startswith(folder + os.sep)
