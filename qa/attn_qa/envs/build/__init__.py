"""Building a venv from its lock, reusing it, and freeing it."""
