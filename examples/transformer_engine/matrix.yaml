# TransformerEngine 2.17's attention tests, owned as its L0, L1 and L3 jobs own them.
version: 1

architectures:
  sm80_up: {capability: ">=8.0", runner: none}
  sm90: {capability: "==9.0", runner: none}
  blackwell: {capability: ">=10.0", runner: none}

# TransformerEngine's binding to torch is published only as an sdist.
x-binding: &binding
  name: transformer-engine-torch
  version: 2.17.0
  build_variables:
    NVTE_PYTORCH_FORCE_BUILD: "TRUE" # Or it fetches a wheel that nobody locked.
    NVTE_BUILD_USE_NVIDIA_WHEELS: 1 # The lock's headers, so the machine needs no cuDNN or NCCL.
    NVTE_NO_LOCAL_VERSION: 1 # Its version must equal the other two packages'.
x-environment: &environment
  # torch asks for cuDNN 9.19, on which the fused attention of these wheels fails.
  overrides: [nvidia-cudnn-cu13==9.24.0.43]
  # Or the checkout's transformer_engine/ would hide the installed one.
  variables: {PYTHONSAFEPATH: 1}

# A venv for each generation, in place of swapping packages inside one.
environments:
  fa2:
    <<: *environment
    generation: fa2
    external: [*binding, {name: flash-attn, version: 2.8.3}]
  fa3:
    <<: *environment
    generation: fa3
    external: [*binding, {name: flash-attn-3, version: 3.0.0, index: "https://download.pytorch.org/whl/cu130"}]
  fa4:
    <<: *environment
    generation: fa4
    external: [*binding]
    exclude: [nvidia-cutlass-dsl-libs-cu12] # CUDA 13 never loads it.
    groups: [[flash-attn-4, nvidia-cutlass-dsl, quack-kernels]]

x-attention: &attention tests/pytorch/attention/test_attention.py
x-context-parallel: &context_parallel tests/pytorch/attention/test_attention_with_cp.py
# The FP8 tests load a checkpoint that they pickled themselves.
x-pickle: &pickle {NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE: 1}
x-deterministic: &deterministic {NVTE_ALLOW_NONDETERMINISTIC_ALGO: 0}
x-suite: &suite
  directions: [forward, backward]
  timeout: 14400
x-verified: &verified
  level: L3
  architectures: [sm90]
  directions: [forward, backward]
  witness: [te]
  verify: true
  variables:
    NVTE_TORCH_COMPILE: 0
    # Twelve workers share the cores and the GPU's memory.
    OMP_NUM_THREADS: 1
    PYTORCH_ALLOC_CONF: expandable_segments:True

suites:
  # L0 keeps the one mature generation; the newer ones belong to L3.
  l0_fa2:
    <<: *suite
    level: L0
    environment: fa2
    architectures: [sm80_up]
    steps:
      - {tests: [*attention], variables: *pickle}
      - {tests: [*attention], variables: {<<: [*pickle, *deterministic]}}
      - tests:
          - tests/pytorch/attention/test_cu_seqlens_cache.py
          - tests/pytorch/attention/test_flex_attention.py
          - tests/pytorch/attention/test_kv_cache.py
          - tests/pytorch/attention/test_linear_mxfp8_attention.py

  # L1 owns context parallelism, which never meets FA4.
  l1_context_parallel:
    <<: *suite
    level: L1
    environment: fa2
    architectures: [sm80_up]
    context_parallel: true
    gpus: 4
    steps:
      - {tests: [*context_parallel]}
      - {tests: [*context_parallel], variables: *deterministic}
      - tests: [tests/pytorch/attention/test_cp_utils.py, tests/pytorch/attention/test_cu_seqlens_cache.py]

  # Two short suites for Hopper, with each kernel's answers verified.
  l3_fa3:
    <<: *verified
    environment: fa3
    tests:
      # Sinks take 9 GB each. They come first, so that they share two workers.
      - tests/pytorch/attention/test_attention.py::test_dpa_softmax[softmax_1_1-model_configs0-dtype0]
      - tests/pytorch/attention/test_attention.py::test_dpa_softmax[softmax_2_2-model_configs0-dtype0]
      - tests/pytorch/attention/test_attention.py::test_dpa_softmax[softmax_4_2-model_configs0-dtype0]
      - tests/pytorch/attention/test_attention.py::test_dpa_softmax_thd[softmax_2_1-model_configs0-dtype0]
      - tests/pytorch/attention/test_attention.py::test_dpa_softmax_thd[softmax_3_2-model_configs0-dtype0]
      - tests/pytorch/attention/test_attention.py::test_dpa_softmax_thd[softmax_5_2-model_configs0-dtype0]
      # ALiBi, a window, biases of each shape, and fused attention in float16.
      - tests/pytorch/attention/test_attention.py::test_dpa_bias[bias_3_4-model_configs0-dtype0]
      - tests/pytorch/attention/test_attention.py::test_dpa_bias[bias_3_5-model_configs0-dtype0]
      - tests/pytorch/attention/test_attention.py::test_dpa_softmax[softmax_4_0-model_configs0-dtype0]
      - tests/pytorch/attention/test_attention.py::test_dpa_bias[bias_1_1-model_configs0-dtype0]
      - tests/pytorch/attention/test_attention.py::test_dpa_bias[bias_3_1-model_configs0-dtype0]
      - tests/pytorch/attention/test_attention.py::test_dpa_bias_shapes[bias_1_0-model_configs0-dtype0]
      - tests/pytorch/attention/test_attention.py::test_dpa_bias_shapes[bias_1_2-model_configs0-dtype0]
      - tests/pytorch/attention/test_attention.py::test_dpa_bias_shapes[bias_1_3-model_configs0-dtype0]
      - tests/pytorch/attention/test_attention.py::test_dpa_bias_shapes[bias_1_4-model_configs0-dtype0]
      - tests/pytorch/attention/test_attention.py::test_dpa_bias_shapes[bias_1_6-model_configs0-dtype0]
      - tests/pytorch/attention/test_attention.py::test_dpa_mla[mla_2_1-model_configs0-dtype0]
      - tests/pytorch/attention/test_attention.py::test_dpa_max_logit[thd_thd_thd-max_logit_2-model_configs0-dtype0]
      - tests/pytorch/attention/test_attention.py::test_dpa_qkv_layout_thd
      - tests/pytorch/attention/test_attention.py::test_dpa_mask
      - tests/pytorch/attention/test_attention.py::test_dpa_qkv_layout
    args:
      - --numprocesses=12
      - -k
      # Without heads of 256, and without biases that are large or that only one backend takes.
      - >-
        not (mask_6_1 or mask_7_1 or mask_8_1 or mask_9_1 or mask_10_1
        or (not layout_thd and (layout_2_ or layout_0_3 or layout_1_1 or layout_1_3)))
    allowed_skips:
      - deselected by -k
      - Less than two backends to compare
      - No need to test this layout for cross attention
      - qkv_layout not applicable for MQA/GQA
    min_passed: 140
    min_calling: 109
  l3_fa4_sm90:
    <<: *verified
    environment: fa4
    tests:
      - tests/pytorch/attention/test_attention.py::test_dpa_fa4_mla
      - tests/pytorch/attention/test_attention.py::test_dpa_fa4_base
      - tests/pytorch/attention/test_attention.py::test_dpa_fa4_sliding_window
      - tests/pytorch/attention/test_attention.py::test_dpa_fa4_varlen
      - tests/pytorch/attention/test_attention.py::test_dpa_fa4_mask
    # On SM90, TransformerEngine gives `num_splits` to FA3 alone. Nor does FA4's backward compile there for
    # keys and values of 64 and 128 (mla_2), or of 128 and 96 (mla_4).
    args: [--numprocesses=12, -k, not (fa4_splits or fa4_mla_2 or fa4_mla_4)]
    allowed_skips: [deselected by -k not (fa4_splits or fa4_mla_2 or fa4_mla_4)]
    min_passed: 30
    min_calling: 30

  # In L3 each architecture owns one newer generation.
  l3_fa3_all:
    <<: *suite
    level: L3
    environment: fa3
    architectures: [sm90]
    tests: [*attention]
    variables: &l3 {<<: *pickle, NVTE_TORCH_COMPILE: 0}
  l3_fa3_context_parallel:
    <<: *suite
    level: L3
    environment: fa3
    architectures: [sm90]
    context_parallel: true
    gpus: 4
    tests: [*context_parallel]
    variables: *l3
  l3_fa4:
    <<: *suite
    level: L3
    environment: fa4
    architectures: [blackwell]
    tests: [*attention]
    variables: *l3

# A new attention test fails `attn-qa check` until a suite owns it.
test_folders: [tests/pytorch/attention]
pass_variables: [CUDNN_HOME]
