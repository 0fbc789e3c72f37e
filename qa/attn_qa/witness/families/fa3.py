"""FlashAttention 3."""

from __future__ import annotations

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from ..reading import flash_attention
from ..replay import flash_attention as public
from .family import Family, Library, entries

if TYPE_CHECKING:
    from ..replay.inputs import Inputs
    from ..replay.kernel import Kernel

_OWNERS = "flash_attn_3_cuda: flash_attn_3:: _flash_attn3_*:: _vllm_flash_attn3_*::"
_POSITIONS = {
    "fwd": [
        "q k v k_new v_new q_v out cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q seqused_k "
        "max_seqlen_q max_seqlen_k page_table kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary "
        "q_descale k_descale v_descale scale causal window_size_left window_size_right attention_chunk@34 "
        "softcap rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin",
        "q k v out scale q_descale k_descale v_descale causal window_size_left window_size_right pack_gqa",
        "q k v out scale causal",
    ],
    "bwd": [
        "dout q k v out lse dq dk dv cu_seqlens_q cu_seqlens_k seqused_q seqused_k max_seqlen_q "
        "max_seqlen_k scale causal window_size_left window_size_right softcap deterministic sm_margin",
        "dout q k v out lse dq dk dv scale causal window_size_left@14 window_size_right@14 deterministic@12",
    ],
    "varlen_fwd": [
        "q k v out cu_seqlens_q cu_seqlens_k seqused_q@14 seqused_k@14 max_seqlen_q max_seqlen_k scale "
        "causal window_size_left@14 window_size_right@14"
    ],
    "varlen_bwd": [
        "dout q k v out lse dq dk dv cu_seqlens_q cu_seqlens_k seqused_q@20 seqused_k@20 max_seqlen_q "
        "max_seqlen_k scale causal window_size_left@20 window_size_right@20 deterministic@16"
    ],
}


def _load() -> Any:
    module = "flash_attn_interface"
    return importlib.import_module(module if importlib.util.find_spec(module) else f"flash_attn_3.{module}")


def _make(library: Any, inputs: Inputs) -> Kernel:
    function, lengths = public.entry(inputs)
    return public.bind("fa3", library, function, lengths | public.options(inputs), inputs)


FAMILY = Family(
    libraries=[
        Library(
            "FA3",
            "fa3",
            forward=entries(_OWNERS, "fwd"),
            backward=entries(_OWNERS, "bwd"),
            distributions=("flash-attn-3", "flashattn-hopper"),
        ),
    ],
    read=lambda function, call: flash_attention.read(call),
    positions=_POSITIONS,
    generation="fa3",
    load=_load,
    make=_make,
)
