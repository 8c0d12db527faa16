"""Pilot runs: short fits of a few complementary candidates, which correct the store's forecast."""

PILOTS_VERSION = 1
"""Increment when the same rows give different keys or values, to invalidate the stored ones."""
