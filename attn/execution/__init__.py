"""Running a call on the chosen backend, at any size and with any padding."""
