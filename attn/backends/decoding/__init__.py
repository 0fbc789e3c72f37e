"""attn's own kernel, for a few queries in each sequence."""
