"""The selection methods. The command line imports this module, so it has no heavy imports."""

from enum import StrEnum


class SelectionMethod(StrEnum):
    """How a selector orders the candidates."""

    CURVES = "curves"
    """By the forecast score."""
    FRANKLIN_ONE = "franklin_one"
    """One classifier, whose label is the learner with the highest lower bound of `combo`."""
    FRANKLIN_EACH = "franklin_each"
    """One classifier per learner, which predicts whether it ties with the best."""
    NAKAMURA = "nakamura"
    """The best learner on the nearest table, by meta-features that a genetic search selected."""


DEFAULT_METHOD = SelectionMethod.CURVES
