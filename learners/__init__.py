"""Anytime learners, their registry, and the trial loop that steps them."""
