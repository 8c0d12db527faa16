"""A weighted ensemble of calibrated models, and the spec that rebuilds it deterministically.

The field names of the pydantic classes are keys in recipes and model files.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from curvecast.core.arrays import Float32Array, FloatArray
from curvecast.core.learner_specs import LearnerName
from curvecast.core.limits import MAX_COUNT, MAX_MAGNITUDE, MIN_POSITIVE, Cores
from curvecast.metrics.calibration import Calibration
from curvecast.models.protocol import (
    Artifacts,
    ClassifierMixin,
    Model,
    add_prefix,
    select_by_prefix,
)
from curvecast.models.reductions import load_model
from curvecast.tabular.task import Task

BLEND = "blend"
"""The learner name of a blend in model files and reports."""
_Factor = Annotated[float, Field(ge=MIN_POSITIVE, le=MAX_MAGNITUDE)]
_ZScore = Annotated[float, Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
_Offset = Annotated[_ZScore, Field(exclude_if=operator.not_, description="Added in regression.")]


class _StrictModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ValidationSpec(_StrictModel):
    """How the validation rows were split off. The seed determines which rows they are."""

    folds: int = Field(ge=1, le=20, description="Number of folds; 1 for a single holdout.")
    held_share: float = Field(gt=0, lt=1, description="Fraction of the rows in each fold.")


class BlendMember(_StrictModel):
    """One learner of a blend, with what is needed to train it again."""

    learner: LearnerName
    params: dict[str, Any]
    seed: int = Field(ge=0, lt=2**31)
    threads: Cores
    iterations: list[Annotated[int, Field(ge=0, le=MAX_COUNT)]] = Field(
        min_length=1, max_length=20, description="The iteration of the model of each fold."
    )
    on_all_rows: bool = Field(default=False, description="Refitted with the validation rows.")
    power: _Factor = Field(description="Inverse temperature of its probabilities, or a slope.")
    offset: _Offset = 0
    weight: _Factor


class BlendSpec(_StrictModel):
    """The members of a blend, their calibration and the decision weights."""

    folding: ValidationSpec
    members: list[BlendMember] = Field(min_length=1, max_length=50)
    power: _Factor = Field(
        description="Inverse temperature of the members' weighted mean, or a slope."
    )
    offset: _Offset = 0
    bounds: tuple[_ZScore, _ZScore] | None = Field(
        default=None,
        exclude_if=lambda bounds: bounds is None,
        description="In regression, the z-scores to which each member's predictions are clipped.",
    )
    favour: list[Annotated[float, Field(gt=0, le=MAX_MAGNITUDE)]] = Field(
        description="Decision weight of each class, applied before the argmax. Empty for none."
    )
    positive_class: str | None = Field(
        default=None,
        exclude_if=lambda label: label is None,
        description="Of two classes. Absent in a recipe from 0.1.0, where it is the last in sorted "
        "order.",
    )

    @property
    def task(self) -> Task:
        return Task.CLASSIFICATION if self.bounds is None else Task.REGRESSION

    def get_calibration(self, member: BlendMember | None = None) -> Calibration:
        """Return the calibration of `member`, or that of the members' weighted mean."""
        source = member or self
        return Calibration(source.power, source.offset, self.bounds)


def join_member_artifacts(by_member: Sequence[Sequence[Artifacts]]) -> dict[str, bytes]:
    """Merge `by_member`, indexed by member and then fold, under `member/fold/` prefixes."""
    joined: dict[str, bytes] = {}
    for member, by_fold in enumerate(by_member):
        for fold, artifacts in enumerate(by_fold):
            joined |= add_prefix(f"{member}/{fold}/", artifacts)
    return joined


@dataclass(frozen=True)
class Blend(ClassifierMixin):
    """A fitted blend."""

    spec: BlendSpec
    models: Sequence[Sequence[Model]]
    """Indexed by member, then by fold."""
    iteration: int = 1

    @classmethod
    def load(cls, spec: BlendSpec, artifacts: Artifacts, max_folds: int = 100) -> Blend:
        """Load the first `max_folds` models of each member of `spec` from `artifacts`."""
        models = []
        for index, member in enumerate(spec.members):
            folds = range(min(len(member.iterations), max_folds))
            by_fold = [select_by_prefix(f"{index}/{fold}/", artifacts) for fold in folds]
            models.append([load_model(member.learner, member.params, files) for files in by_fold])
        return cls(spec, models)

    def predict(self, features: Float32Array, threads: int = 1) -> FloatArray:
        mean = sum(
            member.weight
            / len(models)
            * self.spec.get_calibration(member).apply(model.predict(features, threads))
            for member, models in zip(self.spec.members, self.models, strict=True)
            for model in models
        )
        calibrated = self.spec.get_calibration().apply(np.asarray(mean))
        return np.ascontiguousarray(calibrated, np.float64)

    def to_artifacts(self) -> dict[str, bytes]:
        by_member = [[model.to_artifacts() for model in models] for models in self.models]
        return join_member_artifacts(by_member)
