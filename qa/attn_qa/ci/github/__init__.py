"""GitHub Actions: its workflow, its events and its annotations. No other code knows GitHub."""
