"""FlashAttention 3."""

from __future__ import annotations

import importlib
import importlib.util
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..fuzzing import flash_attention as writing
from ..fuzzing.case import CACHES, Case
from ..fuzzing.subject import HALVES, Source, Subject
from ..reading import flash_attention
from ..reading.arguments import Arguments
from ..reading.errors import Unverifiable
from ..reading.layout import integers
from ..reading.problem import Problem
from ..reading.scalar_function import ScalarFunction
from ..replay import flash_attention as public
from .family import Family, Library, entries

if TYPE_CHECKING:
    from ..replay.inputs import Inputs
    from ..replay.kernel import Kernel

_OWNERS = "flash_attn_3_cuda: flash_attn_3:: _flash_attn3_*:: _vllm_flash_attn3_*::"
_SHARDING = ("cp_world_size", "cp_rank", "cp_tot_seqused_k")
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


def _read(function: str, call: Arguments) -> Problem:
    problem = flash_attention.read_as_fa3(call.without(*_SHARDING))
    return (
        problem
        if call["cp_world_size"] == 1 or problem.right is problem.left is None
        else _sharded(problem, call)
    )


def _sharded(problem: Problem, call: Arguments) -> Problem:
    """vLLM deals a sequence's keys to its ranks in turn. The causal mask is that of the whole sequence."""
    if problem.left is not None or problem.right or call["cp_tot_seqused_k"] is None:
        raise Unverifiable("keys that ranks share, with a window or no total length")
    shifts = integers(call["cp_tot_seqused_k"]) - problem.queries.lengths

    def sees(sequence: Any, head: Any, query: Any, key: Any) -> Any:
        return key * call["cp_world_size"] + call["cp_rank"] <= query + shifts[sequence]

    return replace(problem, right=None, mask_mod=ScalarFunction(sees, "cpu"))


def _load() -> Any:
    module = "flash_attn_interface"
    return importlib.import_module(module if importlib.util.find_spec(module) else f"flash_attn_3.{module}")


def _make(library: Any, inputs: Inputs) -> Kernel:
    function, lengths = public.entry(inputs)
    return public.bind("fa3", library, function, lengths | public.options(inputs), inputs)


def _write(case: Case) -> Source:
    keywords: dict[str, object] = {"attention_chunk": case.chunk or None}
    keywords |= dict.fromkeys(flash_attention.DESCALES, "descales" if case.is_fp8 else None)
    if case.layout in CACHES:
        keywords = writing.cache_lengths(case, "page_table") | keywords
        return writing.source(case, "fa3.flash_attn_with_kvcache", keywords)
    keywords["return_attn_probs"] = case.lse or None
    if case.layout == "dense":
        return writing.source(case, "fa3.flash_attn_func", keywords)
    return writing.source(case, "fa3.flash_attn_varlen_func", writing.packed_lengths(case) | keywords)


_FEATURES = f"{writing.FEATURES} unequal chunk lse num_splits"
_SUBJECT = Subject(
    imports="try:\n    import flash_attn_interface as fa3\nexcept ModuleNotFoundError:\n"
    "    import flash_attn_3.flash_attn_interface as fa3",
    write=_write,
    takes={
        **dict.fromkeys(("dense", "packed", "padded"), f"{_FEATURES} {writing.TRAINING}"),
        "cache": f"{_FEATURES} ragged_queries appended left_padding shuffled",
        "paged": f"{_FEATURES} ragged_queries appended",
    },
    dtypes=(*HALVES, "float8_e4m3fn"),
    settings={"pack_gqa": (True, False), "sm_margin": (8, 100)},
)

FAMILY = Family(
    libraries=[
        Library(
            "FA3, and its builds on the Hub",
            "fa3",
            forward=entries(_OWNERS, "fwd"),
            backward=entries(_OWNERS, "bwd"),
            distributions=("flash-attn-3", "flashattn-hopper"),
            verified="Dense, packed and cached, and FP8 forward with its scales. Not `qv`.",
            tried="3.0.0, cut down, without FP8; the Hub's only as a stand-in",
        ),
        Library(
            "vLLM's FA3",
            "fa3",
            forward=("_vllm_fa3_C::fwd",),
            distributions=("vllm",),
            verified="As FA3, with sinks, and with keys that ranks share under context parallelism.",
            tried="The wheel of vLLM 0.21, FP8 included",
        ),
        Library(
            "SGLang's FA3",
            "fa3",
            forward=("sgl_kernel::fwd",),
            distributions=("sglang-kernel", "sgl-kernel"),
            verified="As FA3, with sinks. Not `sparse_mask_fine`.",
            tried="Only the schema of sglang-kernel 0.4.10",
        ),
    ],
    read=_read,
    defaults={"cp_world_size": 1, "cp_rank": 0, "only_qv": False},
    words=dict.fromkeys(_SHARDING, "shared keys"),
    positions=_POSITIONS,
    generation="fa3",
    load=_load,
    make=_make,
    subjects={"fa3": _SUBJECT},
)
