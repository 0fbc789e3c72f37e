"""Causal attention over documents that are packed into one tensor."""
