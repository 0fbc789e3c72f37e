"""Check the hardware, launch a suite and judge it."""
