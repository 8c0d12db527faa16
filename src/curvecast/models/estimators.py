"""The model of every library learner, and the estimators that predict from a design matrix.

They predict with NumPy, because importing scikit-learn takes a second.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy  # Its subpackages load on first use.

from curvecast.core.arrays import (
    Array,
    Float32Array,
    FloatArray,
    IntArray,
    iter_row_blocks,
)
from curvecast.core.threads import limit_threads
from curvecast.models.design_matrix import DesignMatrixEncoder, DesignMatrixModel
from curvecast.models.protocol import Artifacts, ClassifierMixin, pack_arrays, unpack_arrays


class Estimator(ABC):
    """The fitted part of a `LibraryModel`. It covers only the classes that had training rows."""

    @abstractmethod
    def predict(self, features: Float32Array, threads: int) -> Array:
        """Return a column for each class that had rows, or in regression for the target.

        An (n_rows,) array is the target, or the probability of the second of two classes.
        """

    @abstractmethod
    def to_artifacts(self) -> dict[str, bytes]:
        """Serialize the estimator as named files, none of which is a pickle."""

    @classmethod
    @abstractmethod
    def from_artifacts(cls, artifacts: Artifacts) -> Self:
        """Invert `to_artifacts`, without running code from `artifacts`."""

    @classmethod
    def get_regressor_class(cls) -> type[Estimator]:
        """Return the class that the same learner fits in regression."""
        return cls

    @classmethod
    def load_model(cls, artifacts: Artifacts) -> LibraryModel | LibraryRegressor:
        """Load a model whose estimator has this class. It is a `LearnerSpec.loader`."""
        header = unpack_arrays(artifacts["model.npz"])
        if "offset" in header:
            has_estimator, regressor_class = header["has_predictor"], cls.get_regressor_class()
            regressor = regressor_class.from_artifacts(artifacts) if has_estimator else None
            return LibraryRegressor(int(header["iteration"]), float(header["offset"]), regressor)
        estimator = cls.from_artifacts(artifacts) if header["has_predictor"] else None
        return LibraryModel(int(header["iteration"]), header["class_weights"], estimator)


@dataclass(frozen=True)
class LibraryModel(ClassifierMixin):
    """Adapts an `Estimator` to the `Model` protocol, and adds the classes that had no rows."""

    iteration: int
    class_weights: FloatArray
    """(n_classes,). The total training weight of each class, where the mean row weight is 1."""
    estimator: Estimator | None
    """None if the training rows determined only the class priors."""

    def predict(self, features: Float32Array, threads: int = 1) -> FloatArray:
        is_present = self.class_weights > 0
        # A class without training rows is rare, not impossible: it counts as half a row.
        priors = np.where(is_present, self.class_weights, 0.5) / max(self.class_weights.sum(), 1)
        probabilities = np.tile(priors, (len(features), 1))
        if self.estimator is not None and len(features):
            with limit_threads(threads):
                outputs = self.estimator.predict(features, threads)
            probabilities[:, is_present] = add_negative_class(outputs)
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def to_artifacts(self) -> dict[str, bytes]:
        return _pack_model(
            self.estimator, iteration=self.iteration, class_weights=self.class_weights
        )


@dataclass(frozen=True)
class LibraryRegressor:
    """Adapts an `Estimator` of the z-scores minus `offset` to the `Model` protocol."""

    iteration: int
    offset: float
    estimator: Estimator | None
    """None if the training rows determined only a constant."""

    def predict(self, features: Float32Array, threads: int = 1) -> FloatArray:
        outputs = np.full((len(features), 1), self.offset)
        if self.estimator is not None and len(features):
            with limit_threads(threads):
                outputs += self.estimator.predict(features, threads).reshape(-1, 1)
        return outputs

    def to_artifacts(self) -> dict[str, bytes]:
        return _pack_model(self.estimator, iteration=self.iteration, offset=self.offset)


def _pack_model(estimator: Estimator | None, **fields: Any) -> dict[str, bytes]:
    header = pack_arrays(**fields, has_predictor=estimator is not None)
    return {"model.npz": header} | (estimator.to_artifacts() if estimator else {})


def add_negative_class(probabilities: Array) -> Array:
    """Expand (n_rows,) positive-class `probabilities` to two columns. A matrix is unchanged."""
    if probabilities.ndim == 2:
        return probabilities
    positive = probabilities.astype(np.float64)
    return np.column_stack([1 - positive, positive])


def apply_softmax(logits: FloatArray) -> FloatArray:
    """Convert `logits` to probabilities by row. One column is the positive class's log odds."""
    if logits.shape[1] == 1:
        return add_negative_class(scipy.special.expit(logits[:, 0]))
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


_ACTIVATIONS: dict[str, Any] = {
    "relu": lambda values: np.maximum(values, 0),
    "tanh": np.tanh,
    "logistic": lambda values: scipy.special.expit(values),
}


@dataclass(frozen=True)
class DenseNetwork(Estimator):
    """Fully connected layers followed by a softmax. A linear model has one layer."""

    design: DesignMatrixEncoder
    layers: tuple[Array, ...]
    """Each (n_inputs + 1, n_outputs), with the biases last. Two classes may share one output."""
    activation: str = "relu"

    def predict(self, features: Float32Array, threads: int) -> FloatArray:
        max_width = max(features.shape[1], *(layer.shape[1] for layer in self.layers))
        blocks = iter_row_blocks(len(features), max_width)
        return np.concatenate([self._predict_block(features[block]) for block in blocks])

    def _predict_block(self, features: Float32Array) -> FloatArray:
        first, *rest = self.layers
        values = self.design.transform_compact(features) @ first[:-1] + first[-1]
        for layer in rest:
            values = _ACTIVATIONS[self.activation](values) @ layer[:-1] + layer[-1]
        return self._apply_link(values)

    def _apply_link(self, logits: FloatArray) -> FloatArray:
        return apply_softmax(logits)

    @classmethod
    def get_regressor_class(cls) -> type[Estimator]:
        return DenseRegressor

    def to_artifacts(self) -> dict[str, bytes]:
        layers = {f"layer_{depth}": layer for depth, layer in enumerate(self.layers)}
        network = pack_arrays(activation=self.activation, **layers)
        return self.design.to_artifacts() | {"network.npz": network}

    @classmethod
    def from_artifacts(cls, artifacts: Artifacts) -> Self:
        arrays = unpack_arrays(artifacts["network.npz"])
        layers = tuple(arrays[f"layer_{depth}"] for depth in range(len(arrays) - 1))
        return cls(DesignMatrixEncoder.from_artifacts(artifacts), layers, str(arrays["activation"]))


class DenseRegressor(DenseNetwork):
    """The layers of a `DenseNetwork`, without the softmax."""

    def _apply_link(self, logits: FloatArray) -> FloatArray:
        return logits


@dataclass(frozen=True)
class QdaEstimator(DesignMatrixModel, Estimator):
    """A Gaussian for each class, whose precision matrix is I / `reg_param` - AA'."""

    reg_param: float
    means: FloatArray
    biases: FloatArray
    axes: FloatArray
    """The factors A of all classes, stacked horizontally."""
    axes_ends: IntArray

    def predict(self, features: Float32Array, threads: int) -> FloatArray:
        return self.design.map_blocks(self._predict_block, features)

    def _predict_block(self, matrix: FloatArray) -> FloatArray:
        distances = []
        for mean, axes in zip(self.means, np.hsplit(self.axes, self.axes_ends[:-1]), strict=True):
            offsets = matrix - mean
            projected = offsets @ axes
            isotropic = np.vecdot(offsets, offsets) / self.reg_param
            distances.append(isotropic - np.vecdot(projected, projected))
        return apply_softmax(self.biases - np.column_stack(distances) / 2)


@dataclass(frozen=True)
class NaiveBayesEstimator(DesignMatrixModel, Estimator):
    """An independent Gaussian for each class and column."""

    priors: FloatArray
    means: FloatArray
    variances: FloatArray

    def predict(self, features: Float32Array, threads: int) -> FloatArray:
        return self.design.map_blocks(self._predict_block, features, self.means.size)

    def _predict_block(self, matrix: FloatArray) -> FloatArray:
        distances = ((matrix[:, None] - self.means) ** 2 / self.variances).sum(axis=2)
        log_determinants = np.log(self.variances).sum(axis=1)
        return apply_softmax(np.log(self.priors) - (distances + log_determinants) / 2)
