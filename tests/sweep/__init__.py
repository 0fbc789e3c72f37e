"""Tiny random models of every Transformers type, against eager: docs/guides/transformers.md."""
