# yaml-language-server: $schema=qa/matrix.schema.json
# docs/reference/matrix.md describes every field. After a change, `nox -s lint` names the files to regenerate.
version: 1

architectures:
  cpu: {}
  sm80: {capability: ">=8.0", runner: [self-hosted, gpu]}
  h100: {capability: "==9.0", runner: [self-hosted, h100]}
  # This project has no Blackwell machine, so these jobs show as not covered.
  b200: {capability: ">=10.0,<=10.3,!=10.1", runner: none} # B200, GB200, B300 and GB300.
  sm110: {capability: ">=10.1,<12,!=10.3", runner: none} # The rest of their family: Thor is 11.0, or 10.1.
  sm120: {capability: "==12.*", runner: none} # RTX 50, RTX PRO and GB10, with other kernels and limits.

environments:
  cpu:
    generation: none
    project: editable
    borrow: [numpy, matplotlib, transformers]
  torch: # The oldest release that attn supports, the newest, and two between.
    generation: none
    project: editable
    vary: {torch: ["2.9.1", "2.10.0", "2.13.0", "2.16.0"]}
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
    external: # Its lock has no hash for this wheel yet, so its suites permit `unhashed_wheel`.
      - {name: flash-attn-3, version: 3.0.0, index: "https://download.pytorch.org/whl/cu130"}
    borrow: [numpy, matplotlib, ninja]
  fa4: &fa4
    generation: fa4
    project: editable
    variables: {NVTE_FLASH_ATTN_V2: 0, NVTE_FLASH_ATTN_V3: 0, NVTE_FLASH_ATTN_V4: 1}
    exclude: [nvidia-cutlass-dsl-libs-cu12] # CUDA 13 never loads it.
    borrow: [numpy, matplotlib]
    groups: [[flash-attn-4, nvidia-cutlass-dsl, quack-kernels]]
  fa4_rehearsal: *fa4 # With PyYAML, to read this file.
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
  # Tests read the pages that are taken out again. `lint` checks the generated ones.
  ignore_paths: [docs, "*.md", LICENSE, "!docs/reference/matrix.md", "!docs/tutorial.md", "!README.md"]

# What a suite's tests reach. Its own tests, record, environment and kernel pins always count: docs/guides/ci.md.
x-paths:
  - &one_gpu [attn, "!attn/bench", "!attn/doctor", "!attn/integrations", "!attn/parallel", qa/attn_qa/witness]
  - &fa3_adapter [attn/backends/flash, "!attn/backends/flash/fa[24]*", attn/backends/guards.py, qa/attn_qa/witness/families/fa3.py]
  - &fa4_adapter [attn/backends/flash, "!attn/backends/flash/fa[23]*", attn/backends/guards.py, qa/attn_qa/witness/families/fa4.py]

# A GPU suite's floors are what its least capable GPU and a cut-down build reach. l3_rehearsal checks them.
x-kernels: &kernels
  tests: [tests/attention/backends/kernels, tests/attention/backends/gpu, tests/attention/compat/kernels]
  args: [-n, 8]
  directions: [forward, backward]
  verify: true
  allowed_skips: [expected refusal, not in this build]

# One process, since a test takes up to 30 GB. The tests judge attn's results: a kernel's own may need mending.
x-large: &large
  tests: [tests/attention/backends/large]
  architectures: [h100]
  directions: [forward, backward]
  allowed_skips: [expected refusal]
  when: [label, merge_queue, nightly, manual]

# No fault is allowed: attn must be right, or decline.
x-fuzz: &fuzz
  fuzz: 300
  witness: [attn]
  when: [nightly, manual]

x-context-parallel: &context_parallel
  paths: [attn/parallel]
  tests: [tests/attention/parallel/kernels]
  min_passed: 82
  min_calling: 61
  context_parallel: true
  gpus: 4
  directions: [forward, backward]
  verify: true
  concessions: [shared_gpu]

suites:
  l0_cpu:
    level: L0
    environment: cpu
    architectures: [cpu]
    tests:
      - tests/attention/api
      - tests/attention/backends/host
      - tests/attention/backends/kernels
      - tests/attention/bench
      - tests/attention/compat
      - tests/attention/execution
      - tests/attention/selection
      - tests/attention/spec
      - tests/qa/witness/families
      - tests/qa/witness/fuzzing
      - tests/qa/witness/jobs
      - tests/qa/witness/replay
      - tests/qa/witness/verify
    min_passed: 1700
    args: [-n, 2, --dist, loadfile, --no-loadscope-reorder] # Or the files of few, long tests would come last.
    allowed_skips: [expected refusal]
    variables: {ATTN_TEST_BACKENDS: "sdpa,math", CUDA_VISIBLE_DEVICES: "", OMP_NUM_THREADS: 1}
  l0_transformers: # Apart from l0_cpu, since it downloads a model.
    level: L0
    environment: cpu
    architectures: [cpu]
    tests: [tests/attention/integrations/transformers/models]
    paths: [attn, pyproject.toml, envs/cpu.txt] # The lock, for Transformers' version.
    min_passed: 148
    variables: {CUDA_VISIBLE_DEVICES: ""}
  l0_decoding_interpreted: # attn's own kernel, in Triton's interpreter.
    level: L0
    environment: cpu
    architectures: [cpu]
    tests: [tests/attention/backends/decoding/kernels]
    paths: *one_gpu
    min_passed: 127
    args: [-n, 2]
    variables: {TRITON_INTERPRET: 1, CUDA_VISIBLE_DEVICES: "", OMP_NUM_THREADS: 1}
  l0_decoding:
    level: L0
    environment: cpu
    architectures: [sm80, b200]
    tests: [tests/attention/backends/decoding/kernels, tests/attention/backends/decoding/gpu/test_on_gpu.py]
    paths: *one_gpu
    args: [-n, 8]
    witness: [decoding]
    verify: true
    variables: {ATTN_TEST_DEVICE: cuda}
    min_passed: 175
    min_calling: 161
  l0_decoding_assertions: # They give the kernel lengths that do not fit, which the verifier calls wrong.
    level: L0
    environment: cpu
    architectures: [sm80, b200]
    tests: [tests/attention/backends/decoding/gpu/test_assertions.py]
    paths: *one_gpu
    args: [-n, 8]
    witness: [decoding]
    variables: {ATTN_TEST_DEVICE: cuda}
    min_passed: 18
    min_calling: 8
  l0_flex: # The verifier against real compiled kernels.
    level: L0
    environment: cpu
    architectures: [sm80, b200]
    tests: [tests/qa/witness/flex]
    paths: [qa/attn_qa/witness/families/flex.py, qa/attn_qa/witness/compiled.py]
    args: [-n, 8]
    witness: [flex]
    directions: [forward, backward]
    verify: true
    min_passed: 30
    min_calling: 30
    when: [label, nightly, manual]
  l0_witness_gpu: # Whole jobs under `attn-qa run --verify`: late faults, memory and CUDA graphs.
    level: L0
    environment: cpu
    architectures: [sm80, b200]
    tests: [tests/qa/witness/gpu]
    paths: [qa/attn_qa/witness/verify/**, qa/attn_qa/witness/graphs.py, qa/attn_qa/witness/checking.py]
    args: [-n, 6]
    min_passed: 18
    when: [label, nightly, manual]
  l0_qa:
    level: L0
    environment: qa
    architectures: [cpu]
    tests:
      - tests/qa/adopt
      - tests/qa/ci/github
      - tests/qa/compare
      - tests/qa/envs
      - tests/qa/files
      - tests/qa/fuzz
      - tests/qa/gate
      - tests/qa/masking
      - tests/qa/matrix
      - tests/qa/released
      - tests/qa/report
      - tests/qa/run
      - tests/qa/watch
    min_passed: 1490
    args: [-n, 2, --confcutdir=tests/qa]
    allowed_skips: [cannot mount a small disk] # The full-disk test needs user namespaces.
  l0_fa2:
    <<: *kernels
    level: L0
    environment: fa2
    architectures: [sm80, b200]
    variables: {ATTN_TEST_BACKENDS: "fa2,cudnn,sdpa,math", ATTN_TEST_DEVICE: cuda}
    paths: *one_gpu
    witness: [cudnn]
    min_passed: 788
    min_calling: 182

  l1_cpu_cp:
    level: L1
    environment: cpu
    architectures: [cpu]
    tests: [tests/attention/parallel]
    paths: [attn, qa/attn_qa/witness, pyproject.toml, benchmarks/cp_*, examples/train_context_parallel.py]
    min_passed: 546
    context_parallel: true
    variables: {ATTN_TEST_BACKENDS: "sdpa,math", CUDA_VISIBLE_DEVICES: ""}
  l1_transformers_sweep: # A tiny model of every type against eager: docs/reference/transformers-models.md.
    level: L1
    environment: cpu
    architectures: [cpu]
    tests: [tests/attention/integrations/transformers/sweep, tests/attention/integrations/transformers/parallel]
    min_passed: 520
    allowed_skips: [the sweep cannot run this type]
    variables: {CUDA_VISIBLE_DEVICES: "", HF_HUB_OFFLINE: 1, OMP_NUM_THREADS: 1}
    when: [nightly, manual]
  l1_torch_releases:
    level: L1
    environment: torch
    architectures: [cpu]
    tests:
      - tests/attention/api
      - tests/attention/backends/host
      - tests/attention/backends/kernels
      - tests/attention/compat
      - tests/attention/execution
      - tests/attention/selection
      - tests/attention/spec
      - tests/attention/parallel/kernels
      - tests/qa/witness/families/test_aten.py
      - tests/qa/witness/families/test_flex.py
    min_passed: 1260
    context_parallel: true
    allowed_skips: [expected refusal]
    variables: {ATTN_TEST_BACKENDS: "sdpa,math", CUDA_VISIBLE_DEVICES: ""}
    when: [nightly, manual]
  l1_witness_compiled: # Inductor compiles C++ for these.
    level: L1
    environment: cpu
    architectures: [cpu]
    tests: [tests/qa/witness/compiled]
    min_passed: 3
    variables: {CUDA_VISIBLE_DEVICES: ""}
    when: [nightly, manual]
  l1_qa_slow: # The canary's searches, and the generated workflow under act.
    level: L1
    environment: qa
    architectures: [cpu]
    tests: [tests/qa/canary, tests/qa/ci/act]
    min_passed: 22
    args: [-n, 2, --confcutdir=tests/qa]
    when: [nightly, manual]
  l1_tutorial: # It installs PyTorch twice, as a new user would.
    level: L1
    environment: qa
    architectures: [cpu]
    tests: [tests/tutorial]
    paths: [docs/tutorial.md, examples/tutorial]
    when: [nightly, manual]
  l1_fa2_large:
    <<: *large
    level: L1
    environment: fa2
    variables: {ATTN_TEST_BACKENDS: "fa2,cudnn,sdpa", ATTN_TEST_DEVICE: cuda}
    min_passed: 43
    min_calling: 14
  l1_fuzz: # attn with no FlashAttention.
    <<: *fuzz
    level: L1
    environment: cpu
    architectures: [cpu, h100]
  l1_fa2_fuzz:
    <<: *fuzz
    level: L1
    environment: fa2
    architectures: [sm80]
  l1_fa2_cp:
    <<: *context_parallel
    level: L1
    environment: fa2
    architectures: [sm80]
    paths: [attn, "!attn/bench", "!attn/doctor", "!attn/integrations", qa/attn_qa/witness]
    variables: {ATTN_TEST_BACKENDS: fa2, ATTN_TEST_DEVICE: cuda}
    min_passed: 75
    min_calling: 54
    allowed_skips: [not in this build]
  l1_fa3_cp:
    <<: *context_parallel
    level: L1
    environment: fa3
    architectures: [h100]
    paths: [attn/parallel, attn/backends/flash]
    variables: {ATTN_TEST_BACKENDS: fa3, ATTN_TEST_DEVICE: cuda}
    concessions: [shared_gpu, unhashed_wheel]

  l3_fa3:
    <<: *kernels
    level: L3
    environment: fa3
    architectures: [h100]
    variables: {ATTN_TEST_BACKENDS: fa3, ATTN_TEST_DEVICE: cuda}
    paths: *fa3_adapter
    min_passed: 201
    min_calling: 183
    concessions: [unhashed_wheel]
  l3_fa3_large:
    <<: *large
    level: L3
    environment: fa3
    variables: {ATTN_TEST_BACKENDS: fa3, ATTN_TEST_DEVICE: cuda}
    min_passed: 15
    min_calling: 14
    concessions: [unhashed_wheel]
  l3_fa3_fuzz:
    <<: *fuzz
    level: L3
    environment: fa3
    architectures: [h100]
    concessions: [unhashed_wheel]
  l3_fa3_cp:
    <<: *context_parallel
    tests: [tests/attention/parallel/kernels, tests/attention/parallel/wide]
    min_passed: 199
    min_calling: 178
    level: L3
    environment: fa3
    architectures: [h100]
    variables: {ATTN_TEST_BACKENDS: fa3, ATTN_TEST_DEVICE: cuda}
    concessions: [shared_gpu, unhashed_wheel]
  l3_fa4: &l3_fa4
    <<: *kernels
    level: L3
    environment: fa4
    architectures: [b200, sm110, sm120]
    variables: {ATTN_TEST_BACKENDS: fa4, ATTN_TEST_DEVICE: cuda}
    paths: *fa4_adapter
    min_passed: 197
    min_calling: 179
    allowed_skips: [expected refusal]
  l3_fa4_sm90:
    <<: *l3_fa4
    architectures: [h100]
    min_passed: 206
    min_calling: 188
  l3_fa4_large:
    <<: *large
    level: L3
    environment: fa4
    architectures: [h100, b200]
    variables: {ATTN_TEST_BACKENDS: fa4, ATTN_TEST_DEVICE: cuda}
    min_passed: 15
    min_calling: 14
  l3_fa4_fuzz:
    <<: *fuzz
    level: L3
    environment: fa4
    architectures: [h100, b200]
  l3_fa4_cp:
    <<: *context_parallel
    level: L3
    environment: fa4
    architectures: [h100, b200]
    variables: {ATTN_TEST_BACKENDS: fa4, ATTN_TEST_DEVICE: cuda}
  l3_fa4_guards:
    level: L3
    environment: [fa4_valid, fa4_old_dsl, fa4_new_dsl, fa4_no_dsl_libs]
    architectures: [cpu]
    steps:
      - environment: fa4_valid
        tests:
          - tests/attention/backends/flash/test_rules.py
          - tests/attention/backends/flash/test_compatibility.py
          - tests/attention/backends/flash/stacks/test_fa4_valid.py
          - tests/attention/doctor/test_installing.py
          - tests/attention/doctor/test_staged_damage.py
        args: [-n, 2, --dist, loadfile]
      - {environment: fa4_old_dsl, tests: [tests/attention/backends/flash/stacks/test_fa4_old_dsl.py]}
      - {environment: fa4_new_dsl, tests: [tests/attention/backends/flash/stacks/test_fa4_new_dsl.py]}
      - {environment: fa4_no_dsl_libs, tests: [tests/attention/backends/flash/stacks/test_fa4_no_dsl_libs.py]}
    min_passed: 83
    variables: {CUDA_VISIBLE_DEVICES: ""}
    launches_nothing: true
  l3_fa4_damage: # The doctor on real installs that overwrote each other.
    level: L3
    environment: fa4_valid
    architectures: [cpu]
    tests: [tests/attention/doctor/test_real_damage.py]
    min_passed: 5
    variables: {CUDA_VISIBLE_DEVICES: ""}
    launches_nothing: true
    when: [nightly, manual]
  l3_fa4_compile:
    level: L3
    environment: fa4
    architectures: [cpu]
    tests: [tests/attention/backends/flash/compile/test_sm100.py]
    paths: *one_gpu
    min_passed: 15
    args: [-n, 2]
    variables: {CUDA_VISIBLE_DEVICES: ""}
    launches_nothing: true
    canary: true
  l3_fa4_compile_all: # Every kernel that the rehearsal shows FA4's suites to need on a B200.
    level: L3
    environment: fa4_rehearsal
    architectures: [cpu]
    tests: [tests/attention/backends/flash/compile/test_rehearsed.py]
    min_passed: 178
    variables: {CUDA_VISIBLE_DEVICES: "", OMP_NUM_THREADS: 1}
    launches_nothing: true
    timeout: 7200
    when: [nightly, manual]
  l3_rehearsal: # Every GPU suite above, as each GPU that it admits: docs/guides/rehearsal.md.
    level: L3
    environment: fa4_rehearsal
    architectures: [cpu]
    tests: [tests/rehearsal]
    min_passed: 50
    variables: {CUDA_VISIBLE_DEVICES: ""}
    launches_nothing: true
