"""Where a job reports its curves and results."""
