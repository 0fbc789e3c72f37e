"""Running a suite on the newest packages, and finding the one that breaks it."""
