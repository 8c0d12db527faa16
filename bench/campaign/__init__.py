"""The measurement campaign that produces the shipped snapshot."""

from pathlib import Path

PREDICTIONS_DIRECTORY = Path(__file__).parents[1] / "predictions"
