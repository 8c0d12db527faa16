"""The results of `train` and `search`."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field

from curvecast.learners.curve import TrialStatus
from curvecast.metrics.assessment import Assessment
from curvecast.metrics.metric import Metric
from curvecast.models.blend import BlendSpec
from curvecast.schemas.tables import DatasetSummary
from curvecast.selector.forecast_table import CurvePoint


@dataclass(frozen=True)
class FactorEffect:
    """The effect of one factor on one response of a factorial experiment."""

    effect: float
    """Half the mean change from the factor's low level to its high level."""
    share: float
    """Fraction of the total variation, with each interaction split evenly among its factors."""
    significant: bool | None
    """Whether the effect's 95% interval excludes zero. None with a single repeat."""


@dataclass(frozen=True)
class Factor:
    """A hyper-parameter's two levels, and its effects on score and training time."""

    name: str
    low: object
    high: object
    score: FactorEffect
    seconds: FactorEffect


class TrialSummary(BaseModel):
    """One trial of a race, with its measured and forecast curves."""

    number: int
    learner: str
    params: dict[str, Any]
    tuned: bool = Field(description="A variation of an earlier trial, so it has no forecast.")
    started_at: float = Field(description="Seconds since the race started.")
    ending: TrialStatus
    error: str | None
    weight: float = Field(description="The trial's weight in the blend.")
    curve: list[CurvePoint] = Field(
        description="Validation scores, which selected the blend, and training time over all folds."
    )
    forecast: list[CurvePoint]


class ColumnImportance(BaseModel):
    """The permutation importance of one column."""

    column: str
    loss_increase: float = Field(
        description="Increase when it is shuffled in the held-out log loss or, in regression, in "
        "the squared error over the target's variance."
    )


class TrainingReport(BaseModel):
    """How a model was trained, and its validation scores."""

    dataset: DatasetSummary
    classes: list[str] = Field(description="The labels, in the order of the confusion matrix.")
    learner: str = Field(description="`blend`, unless the request named a learner.")
    params: dict[str, Any] = Field(description="With `seed`, rebuilds a single learner's model.")
    recipe: BlendSpec | None = Field(default=None, description="With `seed`, rebuilds a blend.")
    seed: int
    cores: int
    time_limit: float | None
    finished: bool = Field(description="False if a single learner timed out, or on an interrupt.")
    refitted: bool = Field(
        default=False, description="A single learner was scored, then fitted on all the rows."
    )
    settled: bool = Field(default=False, description="The race converged before its time limit.")
    metric: Metric
    validation_score: float | None = Field(
        description="The score on held-out rows that were not used to fit or select the model."
    )
    estimated_by: str
    unused_rows: int = Field(
        default=0,
        description="Neither fitted nor scored in the estimate, with groups and an order.",
    )
    assessment: Assessment | None
    importance: list[ColumnImportance] = Field(description="For as many columns as time allowed.")
    tried: list[TrialSummary] = []
    fit_seconds: float = Field(description="Wall time from the loaded table to the model.")
    memory_mb: float
    selector_version: int | None = None
    warnings: list[str]


class SearchReport(BaseModel):
    """The best candidate of a search."""

    dataset: DatasetSummary
    method: str
    metric: Metric
    learner: str
    params: dict[str, Any] = Field(description="For `train`, including any selected columns.")
    columns: list[str] = Field(description="The selected columns.")
    search_score: float = Field(description="The score on the searched rows, which is optimistic.")
    hidden_score: float | None = Field(
        description="The score on test rows that the search never saw. Null until the search ends."
    )
    evaluated: int = Field(description="The number of candidates evaluated.")
    converged: bool = Field(description="The method finished before the time limit.")
    factors: list[Factor] = Field(description="Each hyper-parameter's effects, from `factorial`.")
    code: str = Field(description="A shell command that trains this model.")
    warnings: list[str]
