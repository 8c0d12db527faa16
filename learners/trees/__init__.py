"""Histogram tree learners that distribute their rows over MPI ranks."""
