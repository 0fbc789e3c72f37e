"""Plain `attn-qa init`: a first matrix from what a project declares."""
