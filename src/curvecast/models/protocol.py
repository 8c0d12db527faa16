"""The interface of every fitted model, and helpers for its artifacts (named files)."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Protocol

import numpy as np

from curvecast.core.arrays import Array, Float32Array, FloatArray

Artifacts = Mapping[str, bytes]


class Model(Protocol):
    """A fitted model. It is also a checkpoint from which its learner can resume."""

    @property
    def iteration(self) -> int:
        """The training progress, in the unit of the learner's `iteration_param`."""

    def predict(self, features: Float32Array, threads: int = 1) -> FloatArray:
        """Return the (n_rows, n_outputs) outputs for `features`, without communication.

        They are the class probabilities or, in regression, one z-score of the target.
        """

    def to_artifacts(self) -> dict[str, bytes]:
        """Serialize the model as named files, none of which is a pickle."""


class ClassifierMixin:
    """Gives a `Model` scikit-learn's name for its probabilities."""

    def predict_proba(self: Any, features: Float32Array, threads: int = 1) -> FloatArray:
        """Return `predict`. Raise `TypeError` if the model is a regressor."""
        if (outputs := self.predict(features, threads)).shape[1] == 1:
            raise TypeError("A regression model has no probabilities. Call `predict`.")
        return outputs


class FeatureTransformer(Protocol):
    def transform(self, features: Float32Array) -> Float32Array: ...

    def to_artifacts(self) -> dict[str, bytes]: ...


@dataclass(frozen=True)
class TransformedModel[T: FeatureTransformer](ClassifierMixin):
    """A `model` that was trained on the output of `transformer`."""

    TRANSFORMER_PREFIX: ClassVar[str]
    MODEL_PREFIX: ClassVar[str]
    transformer: T
    model: Model

    @property
    def iteration(self) -> int:
        return self.model.iteration

    def predict(self, features: Float32Array, threads: int = 1) -> FloatArray:
        return self.model.predict(self.transformer.transform(features), threads)

    def to_artifacts(self) -> dict[str, bytes]:
        transformer = add_prefix(self.TRANSFORMER_PREFIX, self.transformer.to_artifacts())
        return transformer | add_prefix(self.MODEL_PREFIX, self.model.to_artifacts())


def add_prefix(prefix: str, artifacts: Artifacts) -> dict[str, bytes]:
    """Return `artifacts` with `prefix` prepended to each name."""
    return {prefix + name: content for name, content in artifacts.items()}


def select_by_prefix(prefix: str, artifacts: Artifacts) -> dict[str, bytes]:
    """Return the `artifacts` whose names start with `prefix`, with `prefix` removed."""
    names = [name for name in artifacts if name.startswith(prefix)]
    return {name.removeprefix(prefix): artifacts[name] for name in names}


def pack_arrays(**arrays: Any) -> bytes:
    """Serialize `arrays` as an uncompressed .npz file."""
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def unpack_arrays(content: bytes) -> Mapping[str, Array]:
    """Read the arrays of the .npz file `content`. Pickled arrays are rejected."""
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:
        return dict(archive)


def pack_fields(instance: Any, encoder_field: str) -> dict[str, bytes]:
    """Serialize a dataclass of arrays, scalars and, in `encoder_field`, an encoder."""
    values = {field.name: getattr(instance, field.name) for field in fields(instance)}
    return values.pop(encoder_field).to_artifacts() | {"predictor.npz": pack_arrays(**values)}


def unpack_fields(artifacts: Artifacts) -> dict[str, Any]:
    """Return the arrays and scalars that `pack_fields` wrote."""
    arrays = unpack_arrays(artifacts["predictor.npz"])
    return {name: array if array.ndim else array.item() for name, array in arrays.items()}
