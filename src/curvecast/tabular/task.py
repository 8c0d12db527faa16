"""The tasks. The command line imports this module, so it has no heavy imports."""

from enum import StrEnum


class Task(StrEnum):
    CLASSIFICATION = "classification"
    REGRESSION = "regression"
