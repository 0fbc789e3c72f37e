"""Give a call's arguments one set of names, whichever library and release it went to."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any

from torch import Tensor

from .verdict import Unverifiable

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

# Compiled extensions do not name their parameters, so a release is known by their number. `name@N` is
# present in the releases that have at least N.
_POSITIONS = {
    ("fa2", "fwd"): [
        "q k v out alibi_slopes@12 dropout_p scale causal window_size_left window_size_right softcap@13 "
        "return_softmax gen"
    ],
    ("fa2", "varlen_fwd"): [
        "q k v out cu_seqlens_q cu_seqlens_k seqused_k leftpad_k@21 page_table@19 alibi_slopes@18 "
        "max_seqlen_q max_seqlen_k dropout_p scale zero_tensors causal window_size_left window_size_right "
        "softcap@20 return_softmax gen num_splits@22"
    ],
    ("fa2", "bwd"): [
        "dout q k v out lse dq dk dv alibi_slopes@18 dropout_p scale causal window_size_left "
        "window_size_right softcap@19 deterministic@18 gen rng_state"
    ],
    ("fa2", "varlen_bwd"): [
        "dout q k v out lse dq dk dv cu_seqlens_q cu_seqlens_k alibi_slopes@23 max_seqlen_q max_seqlen_k "
        "dropout_p scale zero_tensors causal window_size_left window_size_right softcap@24 "
        "deterministic@23 gen rng_state"
    ],
    ("fa2", "fwd_kvcache"): [
        "q k v k_new v_new seqused_k rotary_cos rotary_sin kv_batch_idx leftpad_k@20 page_table@18 "
        "alibi_slopes@17 out scale causal window_size_left window_size_right softcap@19 rotary_interleaved "
        "num_splits"
    ],
    ("fa3", "fwd"): [
        "q k v k_new v_new q_v out cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q seqused_k "
        "max_seqlen_q max_seqlen_k page_table kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary "
        "q_descale k_descale v_descale scale causal window_size_left window_size_right attention_chunk@34 "
        "softcap rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin",
        "q k v out scale q_descale k_descale v_descale causal window_size_left window_size_right pack_gqa",
        "q k v out scale causal",
    ],
    ("fa3", "bwd"): [
        "dout q k v out lse dq dk dv cu_seqlens_q cu_seqlens_k seqused_q seqused_k max_seqlen_q "
        "max_seqlen_k scale causal window_size_left window_size_right softcap deterministic sm_margin",
        "dout q k v out lse dq dk dv scale causal window_size_left@14 window_size_right@14 deterministic@12",
    ],
    ("fa3", "varlen_fwd"): [
        "q k v out cu_seqlens_q cu_seqlens_k seqused_q@14 seqused_k@14 max_seqlen_q max_seqlen_k scale "
        "causal window_size_left@14 window_size_right@14"
    ],
    ("fa3", "varlen_bwd"): [
        "dout q k v out lse dq dk dv cu_seqlens_q cu_seqlens_k seqused_q@20 seqused_k@20 max_seqlen_q "
        "max_seqlen_k scale causal window_size_left@20 window_size_right@20 deterministic@16"
    ],
}


class Arguments:
    """Values by name, defaults included. A name that the function lacks reads as None."""

    def __init__(self, values: dict[str, Any], defaults: dict[str, Any]) -> None:
        self._values, self._defaults = values, defaults

    def __getitem__(self, name: str) -> Any:
        value = self._values.get(name, self._defaults.get(name))
        return value.detach() if isinstance(value, Tensor) else value

    def given(self) -> dict[str, Any]:
        """The arguments that are not at their defaults."""
        return {
            name: value
            for name, value in self._values.items()
            if value is not None and (isinstance(value, Tensor) or value != self._defaults.get(name))
        }

    def without(self, name: str) -> Arguments:
        return Arguments({key: value for key, value in self._values.items() if key != name}, self._defaults)

    def require_known(self, known: Collection[str]) -> None:
        if self["dropout_p"]:
            raise Unverifiable("dropout")
        if isinstance(self["v"], Tensor) and self["v"].element_size() == 1:
            raise Unverifiable("FP8")
        for name in self.given():
            if name not in known:
                raise Unverifiable(f"the argument {name}")

    def __str__(self) -> str:
        return ", ".join(f"{name}={_describe(value)}" for name, value in self.given().items())


class Signature:
    def __init__(self, convention: str, name: str, function: Any) -> None:
        self._by_position = [] if hasattr(function, "_schema") else _POSITIONS.get((convention, name), [])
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
        if not all(isinstance(values.get(name), Tensor) for name in "qkv"):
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
    if isinstance(value, Tensor):
        strides = "" if value.is_contiguous() else f" strides {value.stride()}"
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"
    return repr(value) if isinstance(value, int | float) else type(value).__name__
