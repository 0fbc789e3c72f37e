"""A first matrix, and later its locks, from the reports of `attn-qa run --json`."""
