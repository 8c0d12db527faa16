"""A multi-layer perceptron from scikit-learn, trained by Adam."""

from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field
from sklearn.neural_network import MLPClassifier, MLPRegressor

from curvecast.core.limits import MAX_COUNT, MAX_MAGNITUDE
from curvecast.learners.libraries.training import (
    IterativeLearner,
    Steps,
)
from curvecast.learners.protocol import Context, iter_step_ranges
from curvecast.learners.space import Choice, Range, Space
from curvecast.models.design_matrix import DesignMatrixEncoder
from curvecast.models.estimators import DenseNetwork, DenseRegressor, Estimator
from curvecast.tabular.dataset import Dataset


class Mlp(IterativeLearner):
    """A fully connected neural network on standardised and one-hot columns."""

    version = 1
    space: ClassVar[Space] = {
        "hidden_layer_sizes": Choice(((32,), (100,), (256,), (128, 64))),
        "alpha": Range(1e-05, 3),
        "learning_rate_init": Range(0.0005, 0.02),
        "activation": Choice(("relu", "tanh")),
    }

    max_iter: int = Field(200, ge=1, le=MAX_COUNT, description="Maximum number of epochs.")
    hidden_layer_sizes: tuple[Annotated[int, Field(ge=1, le=100_000)], ...] = Field(
        (100,), min_length=1, max_length=1000, description="Units in each hidden layer."
    )
    activation: Literal["relu", "tanh", "logistic"] = Field(
        "relu", description="Activation of the hidden layers."
    )
    alpha: float = Field(1e-4, ge=0, le=MAX_MAGNITUDE, description="L2 penalty on the weights.")
    learning_rate_init: float = Field(1e-3, gt=0, le=1, description="Adam's step size.")
    batch_size: int = Field(200, ge=1, le=MAX_COUNT, description="Rows per minibatch.")
    tol: float = Field(
        1e-4, ge=0, le=MAX_MAGNITUDE, description="Minimum decrease in training loss."
    )
    n_iter_no_change: int = Field(
        10, ge=1, le=MAX_COUNT, description="Stop after this many epochs without that decrease."
    )

    @property
    def iteration_param(self) -> str:
        return "max_iter"

    def iter_steps(self, rows: Dataset, context: Context, initial: Estimator | None) -> Steps:
        design = DesignMatrixEncoder.fit(rows)
        params = self.model_dump() | {"batch_size": min(self.batch_size, rows.n_rows)}
        matrix = design.transform(rows.features, np.float32)
        mlp: Any
        if rows.values is None:
            mlp, network_class = (
                _StepwiseClassifier(**params, random_state=context.seed),
                DenseNetwork,
            )
            mlp.partial_fit(matrix, rows.labels, rows.weights, classes=np.arange(rows.n_classes))
        else:
            mlp, network_class = (
                _StepwiseRegressor(**params, random_state=context.seed),
                DenseRegressor,
            )
            mlp.partial_fit(matrix, rows.targets.astype(np.float32), rows.weights)
        for _, stop in iter_step_ranges(self.max_iter, context):
            while len(mlp.loss_curve_) < stop and not mlp.has_converged:
                mlp.run_epoch()
            layers = tuple(map(np.vstack, zip(mlp.coefs_, mlp.intercepts_, strict=True)))
            yield stop, network_class(design, layers, self.activation)
            if mlp.has_converged:
                return


class _StepwiseMixin:
    """Repeats the epoch of `partial_fit` through private methods, to skip its input checks.

    docs/learners.md has the measured gain.
    """

    def _fit_stochastic(self: Any, *args: Any, **kwargs: Any) -> None:
        self.run_epoch = partial(super()._fit_stochastic, *args, **kwargs)  # type: ignore[misc]
        self.run_epoch()

    @property
    def has_converged(self: Any) -> bool:
        return self._no_improvement_count > self.n_iter_no_change


class _StepwiseClassifier(_StepwiseMixin, MLPClassifier):  # type: ignore[misc]
    pass


class _StepwiseRegressor(_StepwiseMixin, MLPRegressor):  # type: ignore[misc]
    pass
