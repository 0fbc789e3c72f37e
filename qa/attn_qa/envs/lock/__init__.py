"""Making locks, reading them, and telling when one is stale."""
