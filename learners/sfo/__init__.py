"""Logistic regression by single feature optimisation, with rows distributed over MPI ranks."""
