"""attn as an attention implementation of Hugging Face Transformers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from packaging.version import Version

from attn.integrations.transformers import mask_arguments, own_attention
from attn.integrations.transformers.layer import attend
from attn.integrations.transformers.mask import describe_mask
from attn.integrations.transformers.paged import attend_paged
from attn.integrations.transformers.settings import NAME, PAGED_NAME, SETTINGS
from attn.integrations.transformers.shards import shard_batch

if TYPE_CHECKING:
    from attn.parallel import ContextParallel

__all__ = ["register", "shard_batch"]

_OLDEST = Version("5.4")  # earlier ones describe a mask's queries in another way


def register(*, cp: ContextParallel | None = None, ignore: Iterable[str] = ()) -> None:
    """Make `attn_implementation="attn"` available to every model. A later call replaces these arguments.

    With `cp`, such models take their batches from `shard_batch`, and attend across the ranks.
    `ignore` names keywords of a model's call that have no bearing on attention: unknown ones are refused.
    """
    import transformers
    from transformers import masking_utils

    from attn.parallel import ContextParallel

    if Version(transformers.__version__) < _OLDEST:
        raise ImportError(f"attn needs transformers {_OLDEST} or later, got {transformers.__version__}")
    if cp is not None and not isinstance(cp, ContextParallel):
        raise TypeError(f"cp must be an attn.ContextParallel, got {type(cp).__name__}")
    if isinstance(ignore, str):
        raise TypeError(f"ignore must be a list of keywords, got {ignore!r}")
    SETTINGS.cp, SETTINGS.ignored = cp, frozenset(ignore)
    transformers.AttentionInterface.register(NAME, attend)
    transformers.AttentionInterface.register(PAGED_NAME, attend_paged)
    transformers.AttentionMaskInterface.register(NAME, describe_mask)
    own_attention.watch(transformers.PreTrainedModel)
    mask_arguments.watch(masking_utils)
