"""Checking that a Python holds what it should."""
