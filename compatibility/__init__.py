"""Which releases of FlashAttention 4, the CUTLASS DSL and quack work together, from real installs."""
