"""Context parallelism: one attention over sequences whose tokens are spread across ranks."""

from attn.parallel.context import ContextParallel

__all__ = ["ContextParallel"]
