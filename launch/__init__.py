"""Internal: one job in, one result out."""
