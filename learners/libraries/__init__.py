"""Anytime learners that established libraries train."""
