"""attn's own kernel, for one query in each sequence."""
