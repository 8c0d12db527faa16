"""The fitted forms of the reductions, and `load_model`, which loads any learner's model."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from curvecast.core.arrays import Float32Array, FloatArray
from curvecast.core.learner_specs import get_learner_spec, translate_import_errors
from curvecast.models.constructed_columns import COLUMNS_FILE, ConstructedColumns, ConstructedModel
from curvecast.models.projection import SvdProjection
from curvecast.models.protocol import (
    Artifacts,
    ClassifierMixin,
    Model,
    TransformedModel,
    add_prefix,
    pack_arrays,
    select_by_prefix,
    unpack_arrays,
)

_TRANSFORM_FILE = "log_transform.npz"


def load_model(learner: str, params: Mapping[str, Any], artifacts: Artifacts) -> Model:
    """Load a model of `learner` from `artifacts`, with the reductions that `params` names."""
    if _TRANSFORM_FILE in artifacts:
        transform, factor = LogTransform.from_bytes(artifacts[_TRANSFORM_FILE])
        model = load_model(learner, params, select_by_prefix("log/", artifacts))
        return LogTargetModel(transform, model, lambda: factor)
    if COLUMNS_FILE in artifacts:
        model = load_model(
            learner, params, select_by_prefix(ConstructedModel.MODEL_PREFIX, artifacts)
        )
        return ConstructedModel(ConstructedColumns.from_artifacts(artifacts), model)
    if params.get("svd_components") is not None:
        projection = SvdProjection.from_artifacts(
            select_by_prefix(ProjectedModel.TRANSFORMER_PREFIX, artifacts)
        )
        params = {**params, "svd_components": None}
        model = load_model(
            learner, params, select_by_prefix(ProjectedModel.MODEL_PREFIX, artifacts)
        )
        return ProjectedModel(projection, model)
    if "one_vs_rest" in params and TypeAdapter(bool).validate_python(params["one_vs_rest"]):
        labels = range(max(len({name.partition("/")[0] for name in artifacts}), 1))
        parts = (select_by_prefix(f"{label}/", artifacts) for label in labels)
        return OneVsRestModel(tuple(load_model(learner, {}, part) for part in parts))
    with translate_import_errors(learner):
        loader: Callable[[Artifacts], Model] = resolve_name(get_learner_spec(learner).loader)
    return loader(artifacts)


@dataclass(frozen=True)
class OneVsRestModel(ClassifierMixin):
    """One binary model for each class, with normalized probabilities."""

    models: tuple[Model, ...]

    @property
    def iteration(self) -> int:
        return max(model.iteration for model in self.models)

    def predict(self, features: Float32Array, threads: int = 1) -> FloatArray:
        positives = [model.predict(features, threads)[:, 1] for model in self.models]
        scores = np.column_stack(positives) + 1e-12  # Every model may predict 0.
        return scores / scores.sum(axis=1, keepdims=True)

    def to_artifacts(self) -> dict[str, bytes]:
        artifacts: dict[str, bytes] = {}
        for label, model in enumerate(self.models):
            artifacts |= add_prefix(f"{label}/", model.to_artifacts())
        return artifacts


class ProjectedModel(TransformedModel[SvdProjection]):
    TRANSFORMER_PREFIX, MODEL_PREFIX = "svd/", "on/"


@dataclass(frozen=True)
class LogTransform:
    """Maps a z-score z of the target to (log(z - `origin`) - `mean`) / `std`."""

    origin: float
    mean: float
    std: float
    max_log: float
    """Predicted logarithms are clipped to this, since their errors grow exponentially."""

    def exponentiate(self, outputs: FloatArray) -> FloatArray:
        """Return z - `origin` for the `outputs` of a model of the transformed target."""
        return np.exp(np.minimum(outputs * self.std + self.mean, self.max_log))

    def to_bytes(self, factor: float) -> bytes:
        return pack_arrays(transform=astuple(self), factor=factor)

    @classmethod
    def from_bytes(cls, content: bytes) -> tuple[LogTransform, float]:
        arrays = unpack_arrays(content)
        return cls(*arrays["transform"].tolist()), float(arrays["factor"])


@dataclass(frozen=True)
class LogTargetModel:
    """A regression `model` that was trained on the output of `transform`."""

    transform: LogTransform
    model: Model
    fit_factor: Callable[[], float]
    """Corrects the bias of the inverse. It costs a prediction, which most steps never need."""

    @property
    def iteration(self) -> int:
        return self.model.iteration

    def predict(self, features: Float32Array, threads: int = 1) -> FloatArray:
        shifted = self.transform.exponentiate(self.model.predict(features, threads))
        return self._factor * shifted + self.transform.origin

    def to_artifacts(self) -> dict[str, bytes]:
        transform = {_TRANSFORM_FILE: self.transform.to_bytes(self._factor)}
        return transform | add_prefix("log/", self.model.to_artifacts())

    @cached_property
    def _factor(self) -> float:
        return self.fit_factor()
