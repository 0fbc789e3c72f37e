"""The records and rules that the runner and the gate share. Nothing here does any input or output."""
