"""Tiny random models of every Transformers type, against eager: docs/transformers.md."""
