"""The request models: budgets, and the specifications of measuring, search and training jobs."""

import math
from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, FiniteFloat, field_validator, model_validator

from curvecast.core.learner_specs import LearnerName, check_learner_name
from curvecast.core.limits import Cores, Duration, Megabytes, PilotTime, Seed
from curvecast.core.machine import count_usable_cores
from curvecast.metrics.metric import Metric
from curvecast.models.blend import BlendSpec
from curvecast.selector.ranking import ResourceLimits
from curvecast.tabular.dataset import TEST_FRACTION

N_SEARCH_FOLDS = 4
"""The number of cross-validation folds in a search."""
COLUMNS_PARAM = "columns"
"""The key in `params` that lists the only columns to train on."""
DEFAULT_RACE_SECONDS = 60
PILOT_TIME_FIELD = Field(
    default=None,
    description="Roughly the seconds for pilot runs on the table. 0 answers from the store alone. "
    "Default: 0.4 to 2, by the table's size.",
)


class Budget(BaseModel, frozen=True):
    """The resource limits and the metric of a forecast."""

    cores: Cores = Field(examples=[2])
    time_limit: Duration = Field(examples=["30s"], description="Seconds, or a string like 5m.")
    memory: Megabytes | None = Field(
        default=None, description="Megabytes, or a string like 4G. Default: no limit."
    )
    metric: Metric | None = Field(
        default=None,
        description="Default: roc_auc for two classes, log_loss for more, rmse for a number.",
    )
    pilot_time: PilotTime | None = PILOT_TIME_FIELD

    @property
    def resource_limits(self) -> ResourceLimits:
        return ResourceLimits(self.cores, self.time_limit, self.memory or math.inf, refit=True)


class PlanBudget(Budget, frozen=True):
    """The maximum budget that a plan considers."""

    target_score: FiniteFloat | None = Field(default=None, description="A score to reach.")


class CandidateSpec(BaseModel, frozen=True, extra="forbid"):
    """A learner with its hyper-parameters."""

    learner: LearnerName
    params: dict[str, Any] = Field(default_factory=dict)
    baseline: str | None = Field(
        default=None,
        pattern=r"^[a-z_]{1,40}$",
        description="The baseline that selected this candidate. The selector is not trained on it.",
    )


class MeasureSpec(BaseModel, frozen=True, extra="forbid"):
    """The learning curves to measure on a table."""

    cores: Cores = Field(default_factory=count_usable_cores, description="Cores for each run.")
    time_limit: Duration = Field(
        default=600, description="Wall time for the whole table: seconds, or a string like 5m."
    )
    run_limit: Duration | None = Field(
        default=None,
        description="Wall time for each run, scoring included. Default: `time_limit` divided "
        "among the runs, but at least a quarter of it.",
    )
    learners: tuple[str, ...] | None = Field(
        default=None,
        validation_alias=AliasChoices("learners", "learner"),
        description="Default: every candidate of the shipped store that loads on the worker.",
    )
    params: dict[str, Any] = Field(
        default_factory=dict, description="Hyper-parameters, if there is only one learner."
    )
    candidates: tuple[CandidateSpec, ...] = Field(
        default=(), max_length=200, description="More learners, each with its own `params`."
    )
    seed: Seed = Field(default=0, description="The seed of the first split.")
    splits: int = Field(default=1, ge=1, le=100, description="Number of splits, each with a seed.")
    other_cores: tuple[Cores, ...] = Field(
        default=(), max_length=16, description="Also time each run on these core counts."
    )
    from_checkpoints: bool = Field(
        default=False, description="Estimate those times from a few steps, not from full reruns."
    )
    races: tuple[Duration, ...] = Field(
        default=(),
        max_length=16,
        description="Also race for each of these time limits, and store the blend's test scores.",
    )
    keep_predictions: bool = Field(
        default=False, description="Store each run's predictions on up to 4,000 held-out rows."
    )
    again: bool = Field(
        default=False, description="Also repeat stored runs. The more informative result is stored."
    )
    beside_other_work: bool = Field(
        default=False,
        description="The machine is not idle, so `run_limit` and the stored times count CPU time. "
        "Needs `cores` of 1.",
    )

    @property
    def all_candidates(self) -> list[CandidateSpec]:
        """The `learners`, each with `params`, followed by the `candidates`."""
        named = [CandidateSpec(learner=name, params=self.params) for name in self.learners or ()]
        return [*named, *self.candidates]

    @property
    def core_counts(self) -> list[int]:
        """`cores`, followed by the distinct `other_cores`."""
        return list(dict.fromkeys((self.cores, *self.other_cores)))

    @field_validator("learners", mode="before")
    @classmethod
    def _wrap_single_name(cls, names: object) -> object:
        return (names,) if isinstance(names, str) else names

    @field_validator("learners")
    @classmethod
    def _check_learner_names(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return names and tuple(dict.fromkeys(map(check_learner_name, names)))

    @model_validator(mode="after")
    def _check_field_combinations(self) -> Self:
        if self.learners == () and not self.races:
            raise ValueError("`learners` may be empty only with `races`")
        if self.params and len(self.learners or ()) != 1:
            raise ValueError("`params` needs exactly one learner")
        if self.beside_other_work and (self.core_counts != [1] or self.races):
            raise ValueError("`beside_other_work` needs `cores` of 1, no `other_cores`, no `races`")
        return self


class SearchSpec(BaseModel, frozen=True, extra="forbid"):
    """A search for hyper-parameters, a learner or columns."""

    method: Literal["factorial", "hill", "genetic", "scatter", "random"] = "genetic"
    cores: Cores = Field(default_factory=count_usable_cores)
    time_limit: Duration = Field(default=60, description="Seconds, or a string like 5m.")
    learner: LearnerName | None = Field(default=None, description="Default: the search selects.")
    params: dict[str, Any] = Field(
        default_factory=dict, description="Hyper-parameters of `learner` that are not searched."
    )
    metric: Metric | None = None
    seed: Seed = 0
    hidden_share: float = Field(
        default=TEST_FRACTION, gt=0, lt=1, description="The fraction of rows in the test set."
    )
    folds: int | None = Field(
        default=None,
        ge=1,
        le=N_SEARCH_FOLDS,
        description="How many of the four folds to score on. Default: fewer on larger tables.",
    )
    as_published: bool = Field(default=False, description="Run the method without our changes.")

    @model_validator(mode="after")
    def _check_params_have_learner(self) -> Self:
        if self.params and self.learner is None:
            raise ValueError("`params` needs a `learner`")
        return self


class TrainSpec(BaseModel, frozen=True, extra="forbid"):
    """A training job: a race, a single `learner`, or the rebuild of a `recipe`."""

    cores: Cores = Field(default_factory=count_usable_cores)
    time_limit: Duration | None = Field(
        default=None,
        description="Seconds, or a string like 5m. Default: 1m for a timed race, otherwise none.",
    )
    memory: Megabytes | None = Field(
        default=None, description="The limit for all concurrent fits. Default: most free memory."
    )
    learner: LearnerName | None = Field(default=None, description="Default: race and blend.")
    params: dict[str, Any] = Field(
        default_factory=dict, description="Hyper-parameters of `learner`."
    )
    refit: bool = Field(
        default=True, description="After scoring `learner`, fit it on all the rows if time allows."
    )
    recipe: BlendSpec | None = Field(default=None, description="Rebuild a report's blend.")
    metric: Metric | None = None
    seed: Seed = 0
    max_trials: int | None = Field(
        default=None,
        ge=1,
        le=100_000,
        description="Race at most this many candidates, without reading the clock, so that the "
        "model is the same every time. `time_limit` then only interrupts the race.",
    )
    learn: bool = Field(default=False, description="Add the race's curves to the meta-store.")

    @property
    def is_race(self) -> bool:
        """Whether the job is a race, and not a single learner or a rebuild."""
        return self.learner is None and self.recipe is None

    @property
    def effective_time_limit(self) -> float | None:
        """`time_limit`, or its default for a timed race. None means no limit."""
        is_timed_race = self.is_race and not self.max_trials
        return self.time_limit or (DEFAULT_RACE_SECONDS if is_timed_race else None)

    @property
    def learner_params(self) -> dict[str, Any]:
        """`params` without the column selection."""
        return {name: value for name, value in self.params.items() if name != COLUMNS_PARAM}

    @field_validator("params")
    @classmethod
    def _check_column_names(cls, params: dict[str, Any]) -> dict[str, Any]:
        names = params.get(COLUMNS_PARAM, [])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"{COLUMNS_PARAM!r} must be a list of column names")
        return params

    @model_validator(mode="after")
    def _check_field_combinations(self) -> Self:
        if self.learner_params and self.learner is None:
            raise ValueError("`params` needs a `learner`")
        if self.recipe and self.learner:
            raise ValueError("Give a `recipe` or a `learner`, and not both")
        if self.max_trials and not self.is_race:
            raise ValueError("`max_trials` needs a race, so omit `learner` and `recipe`")
        if self.learn and not self.is_race:
            raise ValueError("`learn` needs a race, so omit `learner` and `recipe`")
        return self
