"""On a GPU: the time from index arrays to table columns, determinism, and agreement with a CPU."""
