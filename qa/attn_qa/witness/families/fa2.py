"""FlashAttention 2."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ..fuzzing import flash_attention as writing
from ..fuzzing.case import CACHES, Case
from ..fuzzing.subject import Source, Subject
from ..reading import flash_attention
from ..replay import flash_attention as public
from .family import Family, Library, entries

if TYPE_CHECKING:
    from ..replay.inputs import Inputs
    from ..replay.kernel import Kernel

# The Hugging Face `kernels` package registers each build's operators under a name that ends in its hash.
_OWNERS = "flash_attn_2_cuda: _flash_attn_*:: _flash_attn2_*::"
_POSITIONS = {
    "fwd": [
        "q k v out alibi_slopes@12 dropout_p scale causal window_size_left window_size_right softcap@13 "
        "return_softmax gen"
    ],
    "varlen_fwd": [
        "q k v out cu_seqlens_q cu_seqlens_k seqused_k leftpad_k@21 page_table@19 alibi_slopes@18 "
        "max_seqlen_q max_seqlen_k dropout_p scale zero_tensors causal window_size_left window_size_right "
        "softcap@20 return_softmax gen num_splits@22"
    ],
    "bwd": [
        "dout q k v out lse dq dk dv alibi_slopes@18 dropout_p scale causal window_size_left "
        "window_size_right softcap@19 deterministic@18 gen rng_state"
    ],
    "varlen_bwd": [
        "dout q k v out lse dq dk dv cu_seqlens_q cu_seqlens_k alibi_slopes@23 max_seqlen_q max_seqlen_k "
        "dropout_p scale zero_tensors causal window_size_left window_size_right softcap@24 "
        "deterministic@23 gen rng_state"
    ],
    "fwd_kvcache": [
        "q k v k_new v_new seqused_k rotary_cos rotary_sin kv_batch_idx leftpad_k@20 page_table@18 "
        "alibi_slopes@17 out scale causal window_size_left window_size_right softcap@19 rotary_interleaved "
        "num_splits"
    ],
}


def _make(library: Any, inputs: Inputs) -> Kernel:
    function, lengths = public.entry(inputs)
    if inputs.layout == "cache" and inputs.offsets_q is not None and inputs.page_table is not None:
        function, lengths = public.packed_entry(inputs, cu_seqlens_k=inputs.offsets(inputs.keys))
    return public.bind("fa2", library, function, lengths | public.options(inputs), inputs)


def _write(case: Case) -> Source:
    slopes: dict[str, object] = {"alibi_slopes": "slopes" if case.alibi else None}
    if case.layout in CACHES:
        return writing.source(
            case, "flash_attn_with_kvcache", writing.cache_lengths(case, "block_table") | slopes
        )
    if case.layout == "dense":
        return writing.source(case, "flash_attn_func", slopes)
    return writing.source(case, "flash_attn_varlen_func", writing.packed_lengths(case) | slopes)


_SUBJECT = Subject(
    imports="from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache",
    write=_write,
    takes={
        "dense": f"{writing.FEATURES} {writing.TRAINING} alibi dropout",
        "packed": f"{writing.FEATURES} {writing.TRAINING} alibi dropout",
        "cache": f"{writing.FEATURES} alibi num_splits appended left_padding shuffled",
        "paged": f"{writing.FEATURES} alibi num_splits appended",
    },
)

FAMILY = Family(
    libraries=[
        Library(
            "FA2, and its builds on the Hub",
            "fa2",
            forward=entries(_OWNERS, "fwd varlen_fwd fwd_kvcache"),
            backward=entries(_OWNERS, "bwd varlen_bwd"),
            distributions=("flash-attn",),
            verified="From 2.3 on: dense, packed and cached, with every option.",
            tried="2.8.3, cut down; the Hub's only as a stand-in",
        ),
        Library(
            "vLLM's FA2",
            "fa2",
            forward=entries("_vllm_fa2_C::", "varlen_fwd fwd_kvcache"),
            distributions=("vllm",),
            verified="As FA2.",
            tried="Only the schema of vLLM 0.21",
        ),
    ],
    read=lambda function, call: flash_attention.read_as_fa2(call),
    positions=_POSITIONS,
    generation="fa2",
    load=lambda: importlib.import_module("flash_attn"),
    make=_make,
    subjects={"fa2": _SUBJECT},
)
