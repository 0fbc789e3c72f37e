"""What the kernel families share in order to read a call. It can be imported where there is no torch."""
