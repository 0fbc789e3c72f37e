"""Report which Python this is, and the files that it loaded. `attn-qa init --from` builds on them."""

import os
import sys
from io import FileIO

from . import events


def report() -> None:
    """pytest calls this too, since its workers may end without their exit handlers."""
    events.write(
        "python",
        executable=sys.executable,
        prefix=sys.prefix,
        version=".".join(map(str, sys.version_info[:3])),
        path=[os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)],
        modules=_modules(),
        libraries=_libraries(),
    )


def _modules() -> dict[str, str]:
    """The file of each. A library's top two levels are enough to tell which package it is."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name.partition(".")[0] in sys.stdlib_module_names:
            continue
        if name.count(".") < 2 or "-packages/" not in file:
            found[name] = os.path.abspath(file)
    return found


def _libraries() -> list[str]:
    """Packages such as cuDNN's are loaded, and never imported."""
    with FileIO("/proc/self/maps") as maps:
        lines = os.fsdecode(maps.readall()).splitlines()
    return sorted({line[line.index("/") :] for line in lines if "-packages/" in line and ".so" in line})
