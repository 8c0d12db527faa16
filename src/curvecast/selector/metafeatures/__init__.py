"""Meta-features: the numeric description of a table that is the selector's input."""

META_FEATURES_VERSION = 2
"""Increment when the same rows give different keys or values, to invalidate the stored ones."""
