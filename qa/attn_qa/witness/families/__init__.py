"""The kernel families. Each file holds one: its entry points, how to read a call, and how to make one.

A file is found by being here. attn-qa imports them all without torch, so they take it from `lazy`.
"""

import importlib
import pkgutil

from .family import Family

_NAMES = sorted(module.name for module in pkgutil.iter_modules(__path__) if module.name != "family")
FAMILIES: dict[str, Family] = {name: importlib.import_module(f"{__name__}.{name}").FAMILY for name in _NAMES}
SUBJECTS = {kernel: each for family in FAMILIES.values() for kernel, each in family.subjects.items()}
"""The kernels that `attn-qa fuzz` can search."""
