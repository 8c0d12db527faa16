"""Binning, row weights and random draws, shared by the tree learners and SFO."""
