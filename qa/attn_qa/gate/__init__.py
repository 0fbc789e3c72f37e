"""The one required check: compare results with the plan, and the matrix with its base."""
