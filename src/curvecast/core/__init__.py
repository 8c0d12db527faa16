"""Errors, settings, limits, deadlines, files, child processes and the learner specs."""
