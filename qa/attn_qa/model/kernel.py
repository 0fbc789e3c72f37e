"""Kernel families: what to watch in order to know that one ran. A matrix can add its own."""

from typing import Literal, Self

from pydantic import Field, model_validator

from attn_qa.model import fields as f
from attn_qa.model.record import Named


class KernelFamily(Named):
    """The entry points of one kernel, by direction."""

    forward: f.Distinct[f.EntryPoint] = Field(
        default=(), description='Functions or Triton kernels ("pkg._C:fwd"), or torch operators ("pkg::fwd").'
    )
    backward: f.Distinct[f.EntryPoint] = Field(default=(), description="The same for the backward pass.")
    distributions: f.Distinct[f.Package] = Field(
        default=(), description="If given, a call counts only when one of these installed its module."
    )
    arguments: Literal["fa2", "fa3", "fa4", "cudnn", "aten"] | None = Field(
        default=None, description="Whose arguments its entry points take, so that answers can be verified."
    )

    @model_validator(mode="after")
    def _has_an_entry_point(self) -> Self:
        if not self.forward and not self.backward:
            raise ValueError("expected an entry point under `forward` or `backward`")
        return self


def _entries(owners: str, functions: str) -> tuple[str, ...]:
    return tuple(owner + function for owner in owners.split() for function in functions.split())


def _family(name: str, **fields: object) -> KernelFamily:
    return KernelFamily.model_construct(name=name, **fields)  # type: ignore[arg-type]


# The Hugging Face `kernels` package registers each build's operators under a name that ends in its hash.
_FA2 = "flash_attn_2_cuda: _flash_attn_*:: _flash_attn2_*::"
_FA3 = "flash_attn_3_cuda: flash_attn_3:: _flash_attn3_*:: _vllm_flash_attn3_*::"
_SDPA = "aten::_scaled_dot_product_"

BUILT_IN = {
    family.name: family
    for family in (
        _family(
            "fa2",
            forward=_entries(_FA2, "fwd varlen_fwd fwd_kvcache"),
            backward=_entries(_FA2, "bwd varlen_bwd"),
            distributions=("flash-attn",),
            arguments="fa2",
        ),
        _family(
            "fa3",
            forward=_entries(_FA3, "fwd"),
            backward=_entries(_FA3, "bwd"),
            distributions=("flash-attn-3", "flashattn-hopper"),
            arguments="fa3",
        ),
        _family(
            "fa4",
            forward=("flash_attn.cute.interface:_flash_attn_fwd",),
            backward=("flash_attn.cute.interface:_flash_attn_bwd",),
            distributions=("flash-attn-4", "flash-attn-cute"),
            arguments="fa4",
        ),
        # The frontend's entry points give a graph its attention node. The call is that graph's `execute`.
        _family(
            "cudnn",
            forward=(
                *_entries("cudnn:pygraph.", "sdpa sdpa_fp8 sdpa_mxfp8 scaled_dot_product_flash_attention"),
                f"{_SDPA}cudnn_attention",
                "aten::_cudnn_attention_forward",
            ),
            backward=(
                *_entries("cudnn:pygraph.", "sdpa_backward sdpa_fp8_backward sdpa_mxfp8_backward"),
                "cudnn:pygraph.scaled_dot_product_flash_attention_backward",
                f"{_SDPA}cudnn_attention_backward",
                "aten::_cudnn_attention_backward",
            ),
            distributions=("nvidia-cudnn-frontend", "torch"),
            arguments="cudnn",
        ),
        _family(
            "flash",
            forward=(
                *_entries(_SDPA, "flash_attention flash_attention_for_cpu"),
                "aten::_flash_attention_forward",
            ),
            backward=(
                *_entries(_SDPA, "flash_attention_backward flash_attention_for_cpu_backward"),
                "aten::_flash_attention_backward",
            ),
            distributions=("torch",),
            arguments="aten",
        ),
        _family(
            "efficient",
            forward=(f"{_SDPA}efficient_attention", "aten::_efficient_attention_forward"),
            backward=(f"{_SDPA}efficient_attention_backward", "aten::_efficient_attention_backward"),
            distributions=("torch",),
            arguments="aten",
        ),
        # Its backward is autograd's own, and has no entry point.
        _family("math", forward=(f"{_SDPA}attention_math",), distributions=("torch",), arguments="aten"),
    )
}

_FLASHINFER_WRAPPERS = "BatchPrefillWithPagedKVCacheWrapper.run BatchPrefillWithRaggedKVCacheWrapper.run"
_SAGE_KERNELS = """
    sageattn sageattn_varlen sageattn_qk_int8_pv_fp16_triton sageattn_qk_int8_pv_fp16_cuda
    sageattn_qk_int8_pv_fp8_cuda sageattn_qk_int8_pv_fp8_cuda_sm90
"""
_VLLM_OPERATIONS = ("vllm.attention.ops", "vllm.v1.attention.ops")

UNWATCHABLE = {
    name: _family(name, forward=entries)
    for name, entries in {
        "FlexAttention": ("torch._higher_order_ops.flex_attention:FlexAttentionHOP.__call__",),
        "PyTorch's fused multi-head attention": _entries(
            "aten::", "_native_multi_head_attention _transformer_encoder_layer_fwd"
        ),
        "TransformerEngine's fused attention": (
            "transformer_engine.pytorch.cpp_extensions.fused_attn:fused_attn_fwd",
        ),
        "FlashInfer": (
            *_entries("flashinfer.prefill:", f"single_prefill_with_kv_cache {_FLASHINFER_WRAPPERS}"),
            "flashinfer.prefill:trtllm_batch_context_with_kv_cache",
            "flashinfer.decode:single_decode_with_kv_cache",
            "flashinfer.decode:BatchDecodeWithPagedKVCacheWrapper.run",
            "flashinfer.decode:trtllm_batch_decode_with_kv_cache",
        ),
        "SageAttention": _entries("sageattention.core:", _SAGE_KERNELS),
        "vLLM's attention": (
            *("_vllm_fa2_C::varlen_fwd", "_vllm_fa3_C::fwd"),
            *(f"{package}.triton_unified_attention:unified_attention" for package in _VLLM_OPERATIONS),
        ),
        "SGLang's FlashAttention": ("sgl_kernel::fwd",),
    }.items()
}
"""Attention that we know of and cannot read. Where answers are checked, its use counts as unverified."""

GENERATIONS = {package: name for name in ("fa2", "fa3", "fa4") for package in BUILT_IN[name].distributions}
"""The FlashAttention generation of each distribution."""
PYTORCH_ONLY = frozenset(name for name, family in BUILT_IN.items() if family.arguments == "aten")
"""Tests use these as references, on any device. A suite is held to one only if it names it."""
