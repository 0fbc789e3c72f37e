"""Give a call's arguments one set of names, whichever library and release it went to."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Sequence
from typing import Any

from ..lazy import torch
from .errors import Unverifiable

_SPELLINGS = {
    "q": "query",
    "k": "key kcache k_cache",
    "v": "value vcache v_cache",
    "dout": "grad_out",
    "lse": "softmax_lse logsumexp",
    "scale": "softmax_scale",
    "causal": "is_causal",
    "dropout_p": "p_dropout",
    "bias": "attn_bias attn_mask",
    "sinks": "learnable_sink s_aux",
    "cu_seqlens_q": "cum_seq_q",
    "cu_seqlens_k": "cum_seq_k",
    "max_seqlen_q": "max_q",
    "max_seqlen_k": "max_k",
    "seqused_q": "sequed_q",
    "seqused_k": "sequed_k seqlens_k seqlen_k",
    "page_table": "block_table",
    "kv_batch_idx": "cache_batch_idx",
    "rotary_interleaved": "is_rotary_interleaved",
    "gen": "unused_generator_compat",
}
_NAMES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}

_PLUMBING = """
    return_lse return_softmax return_debug_mask zero_tensors deterministic gen rng_state unused philox_seed
    philox_offset num_splits pack_gqa sm_margin scheduler_metadata disable_scheduler_metadata min_seqlen_k
    seqlen_k_per_split config _arch tile_mn mma_pv_is_rs intra_wg_overlap num_threads m_block_size
    n_block_size num_stages_Q num_stages_dO SdP_swapAB dKV_swapAB dQ_swapAB AtomLayoutMSdP AtomLayoutNdKV
    AtomLayoutMdQ V_in_regs compute_log_sumexp grad_input_mask bias_requires_grad num_splits_key
    shared_storage_dqdkdv
"""
LEAVE_THE_ANSWER_ALONE = frozenset(_PLUMBING.split())


class Arguments:
    """Values by name, defaults included. A name that the function lacks reads as None."""

    def __init__(self, values: dict[str, Any], defaults: dict[str, Any]) -> None:
        self._values, self._defaults = values, defaults

    def __getitem__(self, name: str) -> Any:
        value = self._values.get(name, self._defaults.get(name))
        return value.detach() if isinstance(value, torch.Tensor) else value

    def given(self) -> dict[str, Any]:
        """The arguments that are not at their defaults."""
        return {
            name: value
            for name, value in self._values.items()
            if value is not None and (isinstance(value, torch.Tensor) or value != self._defaults.get(name))
        }

    def without(self, name: str) -> Arguments:
        return Arguments({key: value for key, value in self._values.items() if key != name}, self._defaults)

    def require_known(self, known: Collection[str]) -> None:
        if self["dropout_p"]:
            raise Unverifiable("dropout")
        if isinstance(self["v"], torch.Tensor) and self["v"].element_size() == 1:
            raise Unverifiable("FP8")
        for name in self.given():
            if name not in known:
                raise Unverifiable(f"the argument {name}")

    def __str__(self) -> str:
        return ", ".join(f"{name}={_describe(value)}" for name, value in self.given().items())


class Signature:
    def __init__(self, function: Any, positions: Sequence[str]) -> None:
        """Compiled extensions do not name their parameters, so a release is known by their number.

        Each of `positions` lists them in order. `name@N` is present in the releases that have at least N.
        """
        self._by_position = () if hasattr(function, "_schema") else positions
        self._declared = _declared(function)

    def names(self, count: int, keywords: Collection[str]) -> list[str]:
        """Of `count` positional arguments, and then of the keywords."""
        for template in () if keywords else self._by_position:
            parts = [word.partition("@") for word in template.split()]
            names = [name for name, _, since in parts if count >= int(since or 0)]
            if len(names) == count:
                return names
        if count > len(self._declared):
            raise Unverifiable("an unknown signature")
        return [self._rename(name) for name in (*list(self._declared)[:count], *keywords)]

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        values = dict(zip(self.names(len(args), kwargs), (*args, *kwargs.values()), strict=True))
        if not all(isinstance(values.get(name), torch.Tensor) for name in "qkv"):
            raise Unverifiable("a call without q, k and v")
        return Arguments(values, {self._rename(name): value for name, value in self._declared.items()})

    def _rename(self, name: str) -> str:
        name = name.rstrip("_")
        if name in ("k", "v") and ("kcache" in self._declared or "k_cache" in self._declared):
            return f"{name}_new"
        return _NAMES.get(name, name)


def _declared(function: Any) -> dict[str, Any]:
    """Each parameter's default, or None if it has none."""
    if hasattr(function, "_schema"):
        return {argument.name: argument.default_value for argument in function._schema.arguments}
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}
    return {
        each.name: None if each.default is each.empty else each.default
        for each in parameters
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        strides = "" if value.is_contiguous() else f" strides {value.stride()}"
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"
    return repr(value) if isinstance(value, int | float) else type(value).__name__
