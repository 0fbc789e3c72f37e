"""`attention` as a layer."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attn.api import attention, check_settings
from attn.spec.operands import FORMATS
from attn.spec.options import check_choice, check_options

if TYPE_CHECKING:
    from attn.parallel import ContextParallel


class DotProductAttention(torch.nn.Module):
    """Holds the arguments of `attention` that a layer keeps. Dropout applies only in training mode.

    `forward` takes any argument of `attention`, and one given there overrides the layer's own.
    """

    def __init__(
        self,
        *,
        qkv_format: str = "bshd",
        causal: bool = False,
        window_size: Sequence[int | None] | None = None,
        softmax_scale: float | None = None,
        dropout_p: float = 0.0,
        softcap: float | None = None,
        deterministic: bool = False,
        backend: str | None = None,
        cp: ContextParallel | None = None,
    ) -> None:
        super().__init__()
        check_choice("qkv_format", qkv_format, FORMATS)
        check_options(causal, window_size, softmax_scale, dropout_p, softcap, deterministic=deterministic)
        check_settings("head_major", backend)
        self.qkv_format = qkv_format
        self.causal = causal
        self.window_size = None if window_size is None else tuple(window_size)
        self.softmax_scale = softmax_scale
        self.dropout_p = dropout_p
        self.softcap = softcap
        self.deterministic = deterministic
        self.backend = backend
        self.cp = cp

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, num_splits: int | None = None, **arguments: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        arguments = {**self._settings(), **arguments}
        if not self.training:
            arguments["dropout_p"] = 0.0
        return attention(q, k, v, num_splits=num_splits, **arguments)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._settings().items() if value)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _KEPT}


_KEPT = tuple(inspect.signature(DotProductAttention).parameters)
