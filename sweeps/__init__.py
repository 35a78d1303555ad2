"""Internal: which job to try next."""
