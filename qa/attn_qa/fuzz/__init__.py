"""`attn-qa fuzz`: draw calls, try them in workers, and shrink those that go wrong."""
