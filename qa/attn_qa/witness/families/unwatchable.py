"""Attention that we know of and cannot read. Where answers are checked, its use counts as unverified."""

from .family import Family, Library, entries

_SAGE_KERNELS = """
    sageattn sageattn_varlen sageattn_qk_int8_pv_fp16_triton sageattn_qk_int8_pv_fp16_cuda
    sageattn_qk_int8_pv_fp8_cuda sageattn_qk_int8_pv_fp8_cuda_sm90
"""
_VLLM_KERNELS = """
    triton_unified_attention:unified_attention triton_decode_attention:decode_attention_fwd
    triton_prefill_attention:context_attention_fwd prefix_prefill:context_attention_fwd
    chunked_prefill_paged_decode:chunked_prefill_paged_decode
"""
_SGLANG_KERNELS = """
    decode_attention:decode_attention_fwd extend_attention:extend_attention_fwd
    prefill_attention:context_attention_fwd
"""
_ENTRY_POINTS = {
    "SageAttention": entries("sageattention.core:", _SAGE_KERNELS),
    "vLLM's Triton attention": entries("vllm.attention.ops. vllm.v1.attention.ops.", _VLLM_KERNELS),
    "vLLM's sparse attention": entries("_vllm_fa2_C::", "fwd_sparse varlen_fwd_sparse"),
    "SGLang's Triton attention": entries("sglang.srt.layers.attention.triton_ops.", _SGLANG_KERNELS),
    "FlashInfer's MLA, TensorRT-LLM, sparse and custom attention": (
        *entries(
            "flashinfer.prefill:", "trtllm_batch_context_with_kv_cache trtllm_ragged_attention_deepseek"
        ),
        *entries("flashinfer.prefill:", "fmha_varlen fmha_v2_prefill_deepseek trtllm_fmha_v2_prefill"),
        *entries("flashinfer.decode:", "trtllm_batch_decode_with_kv_cache xqa_batch_decode_with_kv_cache"),
        "flashinfer.decode:BatchDecodeMlaWithPagedKVCacheWrapper.run",
        *entries("flashinfer.mla: flashinfer.mla._core:", "BatchMLAPagedAttentionWrapper.run"),
        *entries(
            "flashinfer.mla._core:",
            "trtllm_batch_decode_with_kv_cache_mla xqa_batch_decode_with_kv_cache_mla",
        ),
        *entries(
            "flashinfer.sparse:", "BlockSparseAttentionWrapper.run VariableBlockSparseAttentionWrapper.run"
        ),
        *entries("flashinfer.pod:", "PODWithPagedKVCacheWrapper.run BatchPODWithPagedKVCacheWrapper.run"),
        "flashinfer.prefill:single_prefill_with_kv_cache_with_jit_module",
        "flashinfer.decode:single_decode_with_kv_cache_with_jit_module",
        "flashinfer.attention:BatchAttention.run",
    ),
    "PyTorch's attention for other accelerators": entries(
        "aten::_scaled_dot_product_", "attention_math_for_mps fused_attention_overrideable"
    ),
}

FAMILY = Family(
    libraries=[Library(name, name, forward) for name, forward in _ENTRY_POINTS.items()], watched=False
)
