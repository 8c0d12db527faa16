"""Applies a saved model to new rows."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import polars as pl

from curvecast.core.arrays import Array, FloatArray
from curvecast.core.errors import InvalidInput
from curvecast.core.files import open_output_file
from curvecast.core.limits import Limits
from curvecast.metrics.calibration import apply_decision_weights
from curvecast.models.blend import Blend
from curvecast.models.intervals import IntervalModel
from curvecast.models.model_file import ModelFile, translate_load_errors
from curvecast.models.protocol import Model
from curvecast.tabular.encoder import Encoder
from curvecast.tabular.new_rows import KeptColumn, NewRows, OnWarning, read_new_rows
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.value_type import ValueType

PREDICTION = "prediction"
# A spreadsheet would run these as formulas. A lone sign and a signed number are harmless.
_FORMULA_PATTERN = r"^\s*[-+=@]"
_NUMBER_PATTERN = r"^[-+]?[\d.]*$"


@dataclass(frozen=True)
class PredictionBatch:
    """The predictions for one batch of rows."""

    outputs: FloatArray
    """(n_rows, n_outputs): probabilities, or z-scores."""
    predicted: Array
    """(n_rows,): indices into the encoder's classes, or values in the target's unit."""
    kept: list[KeptColumn]
    spreads: FloatArray | None = None
    """Those of the `IntervalModel`, if intervals were requested."""


@dataclass(frozen=True)
class Predictor:
    """A fitted model with its encoder, which predicts from raw tables."""

    encoder: Encoder
    model: Model
    decision_weights: Sequence[float]
    limits: Limits
    intervals: IntervalModel | None = None
    level: float | None = None
    """That of the intervals to predict, which `with_interval` sets."""

    @classmethod
    def load(cls, path: Path | BinaryIO, limits: Limits) -> Predictor:
        """Load the model file at `path`. `limits` apply to the tables that it later reads."""
        archive = ModelFile.read(path)
        with translate_load_errors():
            encoder = Encoder.from_json(archive.encoder)
            intervals = IntervalModel.from_bytes(archive.intervals) if archive.intervals else None
        model = archive.load_model()
        decision_weights = model.spec.favour if isinstance(model, Blend) else ()
        return cls(encoder, model, decision_weights, limits, intervals)

    def with_interval(self, level: float | None) -> Predictor:
        """Return a predictor that also gives intervals of `level`, unless that is None."""
        if level is None:
            return self
        if self.encoder.target_scale is None:
            raise InvalidInput("`interval` is for regression, and this model predicts classes.")
        if self.intervals is None:
            raise InvalidInput(
                "This model has no `interval`, since its training ended before it was assessed. "
                "Train it again with more time."
            )
        self.intervals.check_level(level)
        return replace(self, level=level)

    def iter_batches(
        self,
        source: Any,
        options: ReadOptions,
        threads: int,
        keep: Sequence[str] = (),
        on_warning: OnWarning = lambda _: None,
    ) -> Iterator[PredictionBatch]:
        """Yield one or more batches of predictions for `source`, a file or a data frame.

        See `read_new_rows` for `keep` and `on_warning`.
        """
        batches = read_new_rows(
            source, self.encoder, options, limits=self.limits, keep=keep, on_warning=on_warning
        )
        return (self._predict_batch(rows, threads) for rows in batches)

    def iter_frames(
        self,
        source: Any,
        options: ReadOptions,
        threads: int,
        keep: Sequence[str] = (),
        on_warning: OnWarning = lambda _: None,
    ) -> Iterator[pl.DataFrame]:
        """Like `iter_batches`, with each batch as the result of `to_frame`."""
        return map(self.to_frame, self.iter_batches(source, options, threads, keep, on_warning))

    def to_frame(self, batch: PredictionBatch) -> pl.DataFrame:
        """Return the kept columns as strings, then `prediction` and its details."""
        outputs, kept = self._build_output_columns(batch), [column.cells for column in batch.kept]
        if conflicts := {column.name for column in outputs} & {cells.name for cells in kept}:
            raise InvalidInput(f"`keep` names {conflicts.pop()!r}, which is an output. Rename it.")
        return pl.DataFrame({column.name: column for column in [*kept, *outputs]})

    def get_value_types(self, batch: PredictionBatch) -> dict[str, ValueType]:
        """Return the original type of each string column of `to_frame`, by name."""
        kept = {column.cells.name: column.value_type for column in batch.kept}
        labels = {PREDICTION: self.encoder.file_format.label_type} if self.encoder.classes else {}
        return kept | labels

    def _build_output_columns(self, batch: PredictionBatch) -> list[pl.Series]:
        if (scale := self.encoder.target_scale) is None:
            classes = pl.Series(PREDICTION, self.encoder.classes, pl.String)
            names = [f"probability_{label}" for label in classes]
            probabilities = map(pl.Series, names, batch.outputs.T, strict=True)
            return [classes.gather(batch.predicted), *probabilities]
        columns = {PREDICTION: batch.predicted}
        if self.intervals and self.level and batch.spreads is not None:
            low, high = self.intervals.compute_bounds(
                batch.predicted, batch.spreads, self.level, scale
            )
            columns |= {f"{PREDICTION}_low": low, f"{PREDICTION}_high": high}
        return [pl.Series(name, values) for name, values in columns.items()]

    def _predict_batch(self, rows: NewRows, threads: int) -> PredictionBatch:
        outputs = np.empty((0, len(self.encoder.classes) or 1))
        if len(rows.features):  # Some libraries reject an empty matrix.
            outputs = self.model.predict(rows.features, threads)
        if (scale := self.encoder.target_scale) is None:
            labels = apply_decision_weights(outputs, self.decision_weights).argmax(axis=1)
            return PredictionBatch(outputs, labels, rows.kept)
        intervals = self.intervals if self.level else None
        spreads = intervals.predict_spreads(rows.features, outputs) if intervals else None
        return PredictionBatch(outputs, scale.decode(outputs[:, 0]), rows.kept, spreads)


def write_predictions_csv(frames: Iterator[pl.DataFrame], out: Path, *inputs: object) -> int:
    """Write `frames` to the CSV file `out`, with formulas escaped, and return the row count.

    `out` must not be one of `inputs`.
    """
    n_rows, text = 0, pl.col(pl.String)
    is_formula = text.str.contains(_FORMULA_PATTERN) & ~text.str.contains(_NUMBER_PATTERN)
    escaped = pl.when(is_formula).then(text.str.replace("^", "'")).otherwise(text)
    with open_output_file(out, *inputs) as file:
        for index, frame in enumerate(frames):
            frame.with_columns(escaped).rename(_escape_formula).write_csv(
                file, include_header=index == 0
            )
            n_rows += frame.height
    return n_rows


def _escape_formula(name: str) -> str:
    return (
        f"'{name}"
        if re.match(_FORMULA_PATTERN, name) and not re.match(_NUMBER_PATTERN, name)
        else name
    )
