# A real break that needs no GPU. From this folder: attn-qa canary l3_import
version: 1

architectures:
  cpu: {}

environments:
  fa4:
    generation: fa4
    # flash-attn-4 4.0.0b11 declares `nvidia-cutlass-dsl>=4.4.2`, with no upper bound.
    hold: [flash-attn-4, torch]
    groups: [[flash-attn-4, nvidia-cutlass-dsl, quack-kernels]]

suites:
  l3_import:
    level: L3
    environment: fa4
    architectures: [cpu]
    tests: [tests]
    launches_nothing: true
