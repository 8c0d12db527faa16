"""Training runs in ranks: child processes, launched over MPI, that can be killed at any step."""
