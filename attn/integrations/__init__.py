"""attn inside other libraries. Each is imported only when its integration is registered."""

from attn.integrations import transformers

__all__ = ["transformers"]
