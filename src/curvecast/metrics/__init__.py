"""Metrics, their losses, and calibration."""
