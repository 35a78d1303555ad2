"""Where a rank computes: a GPU, a CPU that stands in for one, or shapes alone."""
