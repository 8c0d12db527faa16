"""curvecast as scikit-learn estimators."""

from functools import cache
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from curvecast.core.arrays import Array, FloatArray, IntArray
from curvecast.core.errors import InvalidInput
from curvecast.learners.registry import import_learners
from curvecast.sdk.calls import recommend, train
from curvecast.tabular.names import NameIndex, format_samples

_TARGET = "\N{WHITE STAR}target"
_TRAIN_OPTIONS = ("time", "cores", "memory", "metric", "max_trials")
_MAX_SEED = 2**30


class _BaseCurvecast(BaseEstimator):  # type: ignore[misc]
    """Races the most promising learners on `cores` cores, and blends them.

    The race lasts `time` seconds, 60 by default, and its result depends on the clock. With
    `max_trials` it runs that many trials and gives the same model every time, and `time` only
    interrupts it. `random_state=None` draws a seed from NumPy's global generator. The first fit
    in a process takes a few seconds more, to import the libraries.

    `X` is an array, or a data frame that may have text, dates and missing values. After `fit`,
    `model_` is the `curvecast.Model` and `report_` describes its training.
    """

    def __init__(
        self,
        time: float | str | None = None,
        cores: int | None = None,
        memory: float | str | None = None,
        metric: str | None = None,
        random_state: int | np.random.RandomState | None = 0,
        max_trials: int | None = None,
    ) -> None:
        self.time = time
        self.cores = cores
        self.memory = memory
        self.metric = metric
        self.random_state = random_state
        self.max_trials = max_trials

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _validate_training_data(self, X: Any, y: Any) -> tuple[pd.DataFrame, Array, str]:
        """Return `X` as a frame, `y` as a vector, and a name for `y` that no column has."""
        frame = self._convert_to_frame(X, y, reset=True)
        name, y = getattr(y, "name", None), column_or_1d(y, warn=True)
        check_consistent_length(frame, y)
        if pd.isna(y).any() or (y.dtype.kind == "f" and np.isinf(y).any()):
            raise ValueError("Input y contains NaN or infinity.")
        is_usable = isinstance(name, str) and not NameIndex(list(frame)).find_all(name)
        return frame, y, str(name) if is_usable else _TARGET

    def _train_model(self, table: pd.DataFrame, target: str, kinds: dict[str, str]) -> None:
        _warm_up()
        options = {option: getattr(self, option) for option in _TRAIN_OPTIONS}
        if not isinstance(seed := self.random_state, int | np.integer):
            seed = check_random_state(seed).randint(_MAX_SEED)
        self.model_ = train(table, target, seed=int(seed), kinds=kinds, **options)
        self.report_ = self.model_.report
        self.model_.threads = self.report_.cores

    def _convert_to_frame(
        self, X: Any, y: Any = "no_validation", reset: bool = False
    ) -> pd.DataFrame:
        if hasattr(X, "columns"):
            validate_data(self, X, y, reset=reset, skip_check_array=True)
            frame = X.to_pandas() if hasattr(X, "to_pandas") else X
        else:
            if y is None:
                validate_data(self, X, y)
            frame = pd.DataFrame(validate_data(self, X, reset=reset, ensure_all_finite="allow-nan"))
        names = getattr(self, "feature_names_in_", [f"x{i}" for i in range(frame.shape[1])])
        return frame.set_axis(list(names), axis=1).reset_index(drop=True)


class CurvecastClassifier(ClassifierMixin, _BaseCurvecast):  # type: ignore[misc]
    __doc__ = f"""{_BaseCurvecast.__doc__}
`classes_` is sorted, whereas `model_.classes` has the positive class second.
"""

    def fit(self, X: Any, y: Any) -> Self:
        frame, y, target = self._validate_training_data(X, y)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        self._train_model(
            frame.assign(**{target: y}), target, _get_kinds(X, frame) | {target: "nominal"}
        )
        self._class_indices = _match_classes(self.model_.classes, self.classes_)
        return self

    def predict_proba(self, X: Any) -> FloatArray:
        check_is_fitted(self)
        probabilities = self.model_.predict_proba(self._convert_to_frame(X))
        return probabilities[:, np.argsort(self._class_indices)]

    def predict(self, X: Any) -> Array:
        check_is_fitted(self)
        labels = self.model_.predict(self._convert_to_frame(X))
        return self.classes_[self._class_indices[pd.Index(self.model_.classes).get_indexer(labels)]]


class CurvecastRegressor(RegressorMixin, _BaseCurvecast):  # type: ignore[misc]
    __doc__ = _BaseCurvecast.__doc__

    def fit(self, X: Any, y: Any) -> Self:
        frame, y, target = self._validate_training_data(X, y)
        if len(y) == 1:
            raise ValueError("A regression needs at least 2 samples, and X has 1 sample.")
        table = frame.assign(**{target: y.astype(np.float64)})
        self._train_model(table, target, _get_kinds(X, frame) | {target: "number"})
        return self

    def predict(self, X: Any, interval: float | None = None) -> FloatArray:
        """With `interval`, such as 0.9, return (n_rows, 3): the prediction and its two bounds."""
        check_is_fitted(self)
        return self.model_.predict(self._convert_to_frame(X), interval=interval)


def _get_kinds(X: Any, frame: pd.DataFrame) -> dict[str, str]:
    """Declare an array's columns as numbers, so that none is dropped as an identifier."""
    return {} if hasattr(X, "columns") else dict.fromkeys(frame, "number")


def _match_classes(model_classes: list[Any], classes: Array) -> IntArray:
    """Return the index in `classes` of each of `model_classes`, whose strings are normalized."""
    keys = pd.Index(classes)
    if keys.inferred_type == "string":
        keys = keys.str.strip().str.normalize("NFC")
    if len(keys) != len(model_classes) or not keys.isin(model_classes).all():
        raise InvalidInput(
            f"The labels of `y` are read as {format_samples(list(map(str, model_classes)))}, "
            f"which differ from its {len(keys):,} distinct values. Rename those that are blank, "
            "or differ only in surrounding spaces."
        )
    return np.asarray(keys.get_indexer(model_classes))


@cache
def _warm_up() -> None:
    """Rebuild a trivial blend, so that no fold of a cross-validation pays for the imports."""
    member = {"params": {}, "seed": 0, "threads": 1, "iterations": [1], "power": 1, "weight": 1}
    members = [member | {"learner": name} for name in import_learners(("lda", "tree"))]
    recipe = {
        "folding": {"folds": 1, "held_share": 0.5},
        "members": members,
        "power": 1,
        "favour": [],
    }
    rows = [{"x": row % 7, "label": row % 2} for row in range(40)]
    train(rows, recipe=recipe, cores=1)
    recommend(rows)
