"""One guarded attention call over FlashAttention 2, 3 and 4, cuDNN and PyTorch.

Names load on first use, so that `attn doctor` can examine a machine whose torch is broken.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attn import compat as compat
    from attn import integrations as integrations
    from attn import library as library
    from attn.api import attention as attention
    from attn.api import explain as explain
    from attn.api import status as status
    from attn.backends.base import Status as Status
    from attn.errors import BackendError as BackendError
    from attn.errors import FallbackWarning as FallbackWarning
    from attn.module import DotProductAttention as DotProductAttention
    from attn.parallel import ContextParallel as ContextParallel
    from attn.selection.choice import Explanation as Explanation
    from attn.spec.lengths import Packing as Packing

_HOMES = {
    "attention": "api",
    "explain": "api",
    "status": "api",
    "Status": "backends.base",
    "BackendError": "errors",
    "FallbackWarning": "errors",
    "DotProductAttention": "module",
    "Packing": "spec.lengths",
    "ContextParallel": "parallel",
    "Explanation": "selection.choice",
}
_SUBMODULES = ("compat", "integrations", "library")
__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"attn.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'attn' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"attn.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_SUBMODULES})
