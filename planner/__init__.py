"""Internal: what fits, and how fast, in NumPy."""
