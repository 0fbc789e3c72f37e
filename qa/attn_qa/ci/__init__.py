"""What is particular to one CI system."""
