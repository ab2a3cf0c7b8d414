"""What every benchmark shares: workloads, servers, load, comparisons, ceilings and results."""
