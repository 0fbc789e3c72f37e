"""The guard's table of known-bad FA4 stacks, loaded past its package, whose import would bring in torch."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attn.backends.flash import fa4_rules
else:
    _spec = importlib.util.spec_from_file_location(
        "attn.backends.flash.fa4_rules", Path(__file__).parents[1] / "backends" / "flash" / "fa4_rules.py"
    )
    fa4_rules = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(fa4_rules)

__all__ = ["fa4_rules"]
