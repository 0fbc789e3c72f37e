"""The folder of wheels that serves a machine with no network."""
