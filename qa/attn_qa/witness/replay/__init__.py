"""Run recorded calls on one environment's kernel, for `attn-qa compare`. It needs torch, and no attn."""
