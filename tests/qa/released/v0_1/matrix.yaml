# yaml-language-server: $schema=qa/matrix.schema.json
# docs/matrix.md describes every field. After a change, `nox -s lint` names the files to regenerate.
version: 1

architectures:
  cpu: {}
  sm80: {capability: ">=8.0", runner: [self-hosted, gpu]}
  h100: {capability: "==9.0", runner: [self-hosted, h100]}
  # This project has no Blackwell machine, so these jobs show as not covered.
  b200: {capability: ">=10.0", runner: none}

environments:
  cpu:
    generation: none
    project: editable
    borrow: [numpy, matplotlib, transformers]
  fa2:
    generation: fa2
    project: editable
    variables: {NVTE_FLASH_ATTN_V2: 1, NVTE_FLASH_ATTN_V3: 0, NVTE_FLASH_ATTN_V4: 0}
    external:
      - {name: flash-attn, version: 2.8.3.post2}
    borrow: [numpy, matplotlib, ninja]
  fa3:
    generation: fa3
    project: editable
    variables: {NVTE_FLASH_ATTN_V2: 0, NVTE_FLASH_ATTN_V3: 1, NVTE_FLASH_ATTN_V4: 0}
    external:
      - {name: flash-attn-3, version: 3.0.0, index: "https://download.pytorch.org/whl/cu130"}
    borrow: [numpy, matplotlib, ninja]
  fa4: &fa4
    generation: fa4
    project: editable
    variables: {NVTE_FLASH_ATTN_V2: 0, NVTE_FLASH_ATTN_V3: 0, NVTE_FLASH_ATTN_V4: 1}
    exclude: [nvidia-cutlass-dsl-libs-cu12] # CUDA 13 never loads it.
    borrow: [numpy, matplotlib]
    groups: [[flash-attn-4, nvidia-cutlass-dsl, quack-kernels]]
  # For l3_fa4_guards: a good stack with installers beside it, and three that are broken on purpose.
  fa4_valid: *fa4
  fa4_old_dsl:
    <<: *fa4
    overrides: [nvidia-cutlass-dsl==4.5.3, quack-kernels==0.5.0]
  fa4_new_dsl: *fa4
  fa4_no_dsl_libs:
    <<: *fa4
    exclude: [nvidia-cutlass-dsl-libs-cu12, nvidia-cutlass-dsl-libs-cu13]
  # attn-qa itself and the linters, with no torch.
  qa:
    generation: none
    project: editable
    project_path: qa

levels:
  L0: {generations: [none, fa2]}
  L1: {generations: [none, fa2, fa3]}
  L3: {generations: [fa3, fa4], fa4_with_cp: true}

test_folders: [tests]
pass_variables: [HF_*, UV_*, PIP_*] # Some tests download a model, or install packages.

ci:
  install: [./qa]
  checks: [lint]

x-kernels: &kernels
  tests: [tests/attention/kernels, tests/attention/gpu]
  min_passed: 100
  args: [-n, 8]
  directions: [forward, backward]
  allowed_skips: [not in this build]

x-context-parallel: &context_parallel
  tests: [tests/context_parallel/kernels]
  min_passed: 77
  context_parallel: true
  gpus: 4
  directions: [forward, backward]
  concessions: [shared_gpu]

suites:
  l0_cpu:
    level: L0
    environment: cpu
    architectures: [cpu]
    tests: [tests/attention/logic, tests/attention/kernels, tests/bench, tests/witness]
    min_passed: 560
    variables: {ATTN_TEST_BACKENDS: "sdpa,math", CUDA_VISIBLE_DEVICES: ""}
  l0_transformers: # Apart from l0_cpu, since it downloads a model.
    level: L0
    environment: cpu
    architectures: [cpu]
    tests: [tests/integrations]
    min_passed: 70
    variables: {CUDA_VISIBLE_DEVICES: ""}
  l0_qa:
    level: L0
    environment: qa
    architectures: [cpu]
    tests: [tests/qa]
    min_passed: 450
    args: [-n, 2, --confcutdir=tests/qa]
    allowed_skips: [cannot mount a small disk] # The full-disk test needs user namespaces.
  l0_fa2:
    <<: *kernels
    level: L0
    environment: fa2
    architectures: [sm80, b200]
    variables: {ATTN_TEST_BACKENDS: "fa2,cudnn,sdpa,math", ATTN_TEST_DEVICE: cuda}
    witness: [cudnn]
    allowed_skips: [not in this build, cuDNN has no packed graph on this GPU]

  l1_cpu_cp:
    level: L1
    environment: cpu
    architectures: [cpu]
    tests: [tests/context_parallel]
    min_passed: 445
    context_parallel: true
    variables: {ATTN_TEST_BACKENDS: "sdpa,math", CUDA_VISIBLE_DEVICES: ""}
  l1_fa2_cp:
    <<: *context_parallel
    level: L1
    environment: fa2
    architectures: [sm80]
    variables: {ATTN_TEST_BACKENDS: fa2, ATTN_TEST_DEVICE: cuda}
  l1_fa3_cp:
    <<: *context_parallel
    level: L1
    environment: fa3
    architectures: [h100]
    variables: {ATTN_TEST_BACKENDS: fa3, ATTN_TEST_DEVICE: cuda}

  l3_fa3:
    <<: *kernels
    level: L3
    environment: fa3
    architectures: [h100]
    variables: {ATTN_TEST_BACKENDS: fa3, ATTN_TEST_DEVICE: cuda}
  l3_fa3_cp:
    <<: *context_parallel
    tests: [tests/context_parallel/kernels, tests/context_parallel/wide]
    min_passed: 184
    level: L3
    environment: fa3
    architectures: [h100]
    variables: {ATTN_TEST_BACKENDS: fa3, ATTN_TEST_DEVICE: cuda}
  l3_fa4: &l3_fa4
    <<: *kernels
    level: L3
    environment: fa4
    architectures: [b200]
    variables: {ATTN_TEST_BACKENDS: fa4, ATTN_TEST_DEVICE: cuda}
  l3_fa4_sm90:
    <<: *l3_fa4
    architectures: [h100]
  l3_fa4_cp:
    <<: *context_parallel
    level: L3
    environment: fa4
    architectures: [h100]
    variables: {ATTN_TEST_BACKENDS: fa4, ATTN_TEST_DEVICE: cuda}
  l3_fa4_guards:
    level: L3
    environment: [fa4_valid, fa4_old_dsl, fa4_new_dsl, fa4_no_dsl_libs]
    architectures: [cpu]
    steps:
      - environment: fa4_valid
        tests:
          - tests/guards/test_rules.py
          - tests/guards/test_compatibility.py
          - tests/guards/stacks/test_fa4_valid.py
          - tests/guards/doctor
        args: [-n, 2, --dist, loadfile]
      - {environment: fa4_old_dsl, tests: [tests/guards/stacks/test_fa4_old_dsl.py]}
      - {environment: fa4_new_dsl, tests: [tests/guards/stacks/test_fa4_new_dsl.py]}
      - {environment: fa4_no_dsl_libs, tests: [tests/guards/stacks/test_fa4_no_dsl_libs.py]}
    min_passed: 75
    variables: {CUDA_VISIBLE_DEVICES: ""}
    launches_nothing: true
  l3_fa4_compile:
    level: L3
    environment: fa4
    architectures: [cpu]
    tests: [tests/compile]
    min_passed: 14
    args: [-n, 2]
    variables: {CUDA_VISIBLE_DEVICES: ""}
    launches_nothing: true
    canary: true
