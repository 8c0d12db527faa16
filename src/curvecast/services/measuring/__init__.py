"""Measure learning curves on real tables, and save them in the store."""
