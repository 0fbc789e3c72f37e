"""Attention that we know of and cannot read. Where answers are checked, its use counts as unverified."""

from .family import Family, Library, entries

_FLASHINFER_WRAPPERS = "BatchPrefillWithPagedKVCacheWrapper.run BatchPrefillWithRaggedKVCacheWrapper.run"
_SAGE_KERNELS = """
    sageattn sageattn_varlen sageattn_qk_int8_pv_fp16_triton sageattn_qk_int8_pv_fp16_cuda
    sageattn_qk_int8_pv_fp8_cuda sageattn_qk_int8_pv_fp8_cuda_sm90
"""
_VLLM_OPERATIONS = ("vllm.attention.ops", "vllm.v1.attention.ops")

_ENTRY_POINTS = {
    "FlexAttention": ("torch._higher_order_ops.flex_attention:FlexAttentionHOP.__call__",),
    "PyTorch's fused multi-head attention": entries(
        "aten::", "_native_multi_head_attention _transformer_encoder_layer_fwd"
    ),
    "TransformerEngine's fused attention": (
        "transformer_engine.pytorch.cpp_extensions.fused_attn:fused_attn_fwd",
    ),
    "FlashInfer": (
        *entries("flashinfer.prefill:", f"single_prefill_with_kv_cache {_FLASHINFER_WRAPPERS}"),
        "flashinfer.prefill:trtllm_batch_context_with_kv_cache",
        "flashinfer.decode:single_decode_with_kv_cache",
        "flashinfer.decode:BatchDecodeWithPagedKVCacheWrapper.run",
        "flashinfer.decode:trtllm_batch_decode_with_kv_cache",
    ),
    "SageAttention": entries("sageattention.core:", _SAGE_KERNELS),
    "vLLM's attention": (
        *("_vllm_fa2_C::varlen_fwd", "_vllm_fa3_C::fwd"),
        *(f"{package}.triton_unified_attention:unified_attention" for package in _VLLM_OPERATIONS),
    ),
    "SGLang's FlashAttention": ("sgl_kernel::fwd",),
}

FAMILY = Family(
    libraries=[Library(name, name, forward) for name, forward in _ENTRY_POINTS.items()], watched=False
)
