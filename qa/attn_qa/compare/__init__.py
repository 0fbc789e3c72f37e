"""Replaying a recording in several environments, and judging one against another."""
