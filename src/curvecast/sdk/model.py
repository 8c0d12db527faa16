"""The public `Model`, and loading one from a file."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from curvecast.core.arrays import Array, FloatArray
from curvecast.core.errors import InvalidInput
from curvecast.core.files import open_output_file
from curvecast.core.machine import count_usable_cores
from curvecast.core.settings import Settings
from curvecast.metrics.metric import Metric
from curvecast.models.model_file import ValidationSummary
from curvecast.models.predictor import PredictionBatch, Predictor
from curvecast.sdk.backend import make_source, translate_argument_errors
from curvecast.tabular.task import Task
from curvecast.tabular.value_type import ValueType

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from curvecast.sdk.results import ScoreReportView, TrainingReportView

# A warning is attributed to the first frame outside these: the package, and its decorators.
_INTERNAL_PATHS = (f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__.removesuffix(".py"))


class PredictionWarning(UserWarning):
    """A table to predict differs from the training table, so its predictions may be wrong."""


class Model:
    """A trained model: the bytes of a model file, `archive`, and optionally its training `report`.

    Each `table` is a path or a data frame, whose columns are matched by name. `read_options` are
    the fields of `ReadOptions`, such as `separator`.
    """

    def __init__(self, archive: bytes, report: TrainingReportView | None = None) -> None:
        self._archive, self._report = archive, report
        self.threads = count_usable_cores()
        self.input_paths: tuple[Path, ...] = ()
        """The files that the model was trained on, which `save` does not replace."""

    @property
    def report(self) -> TrainingReportView:
        """The training report. A model from `load` has none, and raises `AttributeError`."""
        if self._report is None:
            raise AttributeError("A model file holds no report. `train` returns a model with one.")
        return self._report

    @property
    def validation_score(self) -> float | None:
        """The `metric` on held-out rows. None if it was not estimated or not recorded."""
        return self._validation.validation_score

    @property
    def metric(self) -> Metric | None:
        """The metric of `validation_score`. None if the model file does not record it."""
        return self._validation.metric

    @property
    def estimated_by(self) -> str:
        """How `validation_score` was estimated."""
        return self._validation.estimated_by

    @property
    def task(self) -> Task:
        return self._predictor.encoder.task

    @property
    def classes(self) -> list[Any]:
        """The labels in the target's type, ordered as in `predict_proba`. Empty in regression."""
        return self._labels.to_list()

    @property
    def positive_class(self) -> Any:
        """The second of two `classes`. None unless there are two."""
        return None if self._predictor.encoder.positive_class is None else self.classes[1]

    def predict(self, table: Any, *, interval: float | None = None, **read_options: Any) -> Array:
        """Return the (n_rows,) predictions for `table`: labels in the target's type, or floats.

        With `interval`, such as 0.9, return (n_rows, 3): the prediction and its two bounds.
        """
        predictor = self._predictor.with_interval(interval)
        batches = _predict_batches(predictor, table, read_options, self.threads)
        if interval is not None:
            return pl.concat(map(predictor.to_frame, batches)).to_numpy()
        predicted = np.concatenate([batch.predicted for batch in batches])
        return predicted if self.task is Task.REGRESSION else self._labels.to_numpy()[predicted]

    def predict_proba(self, table: Any, **read_options: Any) -> FloatArray:
        """Return the class probabilities of `table`, with shape (n_rows, n_classes)."""
        if self.task is Task.REGRESSION:
            raise InvalidInput("A regression model has no probabilities. Call `predict`.")
        batches = _predict_batches(self._predictor, table, read_options, self.threads)
        return np.vstack([batch.outputs for batch in batches], dtype=float)

    def predict_frame(
        self,
        table: Any,
        keep: Iterable[str] | str | None = None,
        *,
        interval: float | None = None,
        **read_options: Any,
    ) -> pd.DataFrame:
        """Return the `keep` columns, `prediction`, and `probability_<label>` for each class.

        In regression, `interval` adds `prediction_low` and `prediction_high` in their place.
        The `keep` columns retain their types, and a pandas `table` its index.
        """
        import pandas as pd

        names = [keep] if isinstance(keep, str) else list(map(str, () if keep is None else keep))
        predictor = self._predictor.with_interval(interval)
        batches = _predict_batches(predictor, table, read_options, self.threads, names)
        strings = pl.concat(map(predictor.to_frame, batches))
        value_types = self._predictor.get_value_types(batches[0])
        columns = {
            cells.name: value_types.get(cells.name, ValueType()).to_pandas(cells)
            for cells in strings
        }
        if not isinstance(table, pd.DataFrame):
            return pd.DataFrame(columns)
        for kept in batches[0].kept:
            columns[kept.cells.name] = table.iloc[:, kept.index].reset_index(drop=True)
        return pd.DataFrame(columns).set_axis(table.index)

    @translate_argument_errors()
    def score(
        self,
        table: Any,
        target: str | None = None,
        *,
        metric: str | None = None,
        **read_options: Any,
    ) -> ScoreReportView:
        """Return every metric on the labelled rows of `table`, and an interval for `metric`."""
        # Imported here because the result schemas are slow to load, and predicting needs none.
        from curvecast.sdk.results import ScoreReportView
        from curvecast.services.scoring import score_rows

        source = make_source(table, target, read_options)
        report = score_rows(self._predictor, source.table, source.options, metric, self.threads)
        return ScoreReportView.from_schema(report)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model file to `path`, with the score but not the rest of the report."""
        with open_output_file(Path(path).expanduser(), *self.input_paths) as file:
            file.write(self._archive)

    def plot(self) -> Figure:
        """Return the report as a Matplotlib figure."""
        return self.report.plot()

    def to_frame(self) -> pd.DataFrame:
        """Return the report's trials as a pandas data frame."""
        return self.report.to_frame()

    def __getattr__(self, name: str) -> Any:
        """Delegate to the report, for fields such as `importance`."""
        if name.startswith("_"):
            raise AttributeError(name)
        if self._report is None:  # This is also reached when the property `report` raises.
            raise AttributeError(
                f"The model has no {name!r}. Only the model that `train` returns has the report."
            )
        return getattr(self._report, name)

    def __repr__(self) -> str:
        if self._report is not None:
            return str(self._report)
        kind = f"with {len(self.classes)} classes" if self.classes else "a number"
        return f"A model of {self._predictor.encoder.target!r}, {kind}."

    def _repr_html_(self) -> str | None:
        return self._report._repr_html_() if self._report else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._archive, self._report)

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor.load(BytesIO(self._archive), Settings().limits)

    @cached_property
    def _validation(self) -> ValidationSummary:
        if (report := self._report) is None:
            return ValidationSummary.read(BytesIO(self._archive))
        return ValidationSummary(report.validation_score, report.metric, report.estimated_by)

    @cached_property
    def _labels(self) -> pl.Series:
        encoder = self._predictor.encoder
        return encoder.file_format.label_type.restore(pl.Series(encoder.classes, dtype=pl.String))


@translate_argument_errors()
def _predict_batches(
    predictor: Predictor,
    table: Any,
    read_options: dict[str, Any],
    threads: int,
    keep: Sequence[str] = (),
) -> list[PredictionBatch]:
    source, messages = make_source(table, None, read_options), list[str]()
    batches = list(
        predictor.iter_batches(source.table, source.options, threads, keep, messages.append)
    )
    for message in messages:
        warnings.warn(message, PredictionWarning, skip_file_prefixes=_INTERNAL_PATHS)
    return batches


def load(path: str | os.PathLike[str]) -> Model:
    """Load the model file at `path`. This executes no code from the file."""
    try:
        model = Model(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise InvalidInput(f"{str(path)!r} cannot be read: {error.strerror}.") from None
    _ = model.classes, model.metric  # Reject a corrupt file now, and not on first use.
    return model
