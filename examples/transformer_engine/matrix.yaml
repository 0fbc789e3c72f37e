# TransformerEngine's attention tests, owned as its L0, L1 and L3 jobs own them.
version: 1

architectures:
  sm80_up: {capability: ">=8.0", runner: none}
  sm90: {capability: "==9.0", runner: none}
  blackwell: {capability: ">=10.0", runner: none}

# A venv for each generation, in place of swapping packages inside one.
environments:
  fa2:
    generation: fa2
    project: editable
    external: [{name: flash-attn, version: 2.8.3}]
    variables: {NVTE_FLASH_ATTN_V2: 1, NVTE_FLASH_ATTN_V3: 0, NVTE_FLASH_ATTN_V4: 0}
  fa3:
    generation: fa3
    project: editable
    external: [{name: flash-attn-3, version: 3.0.0, index: "https://download.pytorch.org/whl/cu130"}]
    variables: {NVTE_FLASH_ATTN_V2: 0, NVTE_FLASH_ATTN_V3: 1, NVTE_FLASH_ATTN_V4: 0}
  fa4:
    generation: fa4
    project: editable
    groups: [[flash-attn-4, nvidia-cutlass-dsl, quack-kernels]]
    variables: {NVTE_FLASH_ATTN_V2: 0, NVTE_FLASH_ATTN_V3: 0, NVTE_FLASH_ATTN_V4: 1}

x-attention: &attention tests/pytorch/attention/test_attention.py
x-context-parallel: &context_parallel tests/pytorch/attention/test_attention_with_cp.py
# The FP8 tests load a checkpoint that they pickled themselves.
x-pickle: &pickle {NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE: 1}
x-deterministic: &deterministic {NVTE_ALLOW_NONDETERMINISTIC_ALGO: 0}
x-suite: &suite
  directions: [forward, backward]
  timeout: 14400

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
          - tests/pytorch/attention/test_fused_mla_q_uproj.py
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

  # In L3 each architecture owns one newer generation.
  l3_fa3:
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

ci:
  submodules: true
