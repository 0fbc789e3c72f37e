"""What `attn-qa init` learns about a repository, and the files that it writes from that."""
