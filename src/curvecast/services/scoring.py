"""Score a saved model on labelled rows."""

from typing import Any

import numpy as np
import polars as pl
from pydantic import TypeAdapter

from curvecast.core.arrays import Array, BoolArray
from curvecast.core.errors import InvalidInput
from curvecast.metrics.assessment import assess_predictions
from curvecast.metrics.metric import Metric, resolve_metric
from curvecast.metrics.objectives import ClassificationObjective, Objective, RegressionObjective
from curvecast.metrics.regression_scores import check_metric_is_defined
from curvecast.models.predictor import PredictionBatch, Predictor
from curvecast.schemas.tables import ScoreReport
from curvecast.tabular.names import format_samples
from curvecast.tabular.new_rows import apply_trained_options, read_target_values
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.target import match_labels


def score_rows(
    predictor: Predictor, source: Any, options: ReadOptions, metric: str | None, threads: int
) -> ScoreReport:
    """Score `predictor` on `source`. The label column is `options.target`, or the model's."""
    encoder, intervals, warnings = predictor.encoder, predictor.intervals, list[str]()
    target, scale = options.target or encoder.target, encoder.target_scale
    metric = resolve_metric(
        TypeAdapter(Metric).validate_python(metric) if metric else None, len(encoder.classes) or 1
    )
    predictor = predictor.with_interval(0.5 if intervals else None)  # Any level gives the spreads.
    batches = list(predictor.iter_batches(source, options, threads, [target], warnings.append))
    if scale is None:
        targets, is_labelled = _match_classes(predictor, batches, target, options)
    else:
        targets = read_target_values(source, encoder, target, options, predictor.limits)
        is_labelled = ~np.isnan(targets)
    if not len(targets := targets[is_labelled]):
        raise InvalidInput(f"No row has a label in column {target!r}.")
    if n_unlabelled := int((~is_labelled).sum()):
        warnings.append(f"{n_unlabelled:,} rows have no label and were excluded.")

    def collect_field(name: str) -> Array:
        return np.concatenate([getattr(batch, name) for batch in batches])[is_labelled]

    objective: Objective = ClassificationObjective(targets, None, metric, len(encoder.classes))
    if scale is not None:
        check_metric_is_defined(metric, targets)
        objective = RegressionObjective.from_values(targets, None, metric, scale)
    assessment = assess_predictions(
        objective, collect_field("outputs"), predicted := collect_field("predicted")
    )
    if intervals and scale:
        assessment.intervals = intervals.measure_coverage(
            targets, predicted, collect_field("spreads"), scale
        )
    return ScoreReport(
        **dict(assessment),
        metric=metric,
        classes=list(encoder.classes),
        positive_class=encoder.positive_class,
        warnings=warnings,
    )


def _match_classes(
    predictor: Predictor, batches: list[PredictionBatch], target: str, options: ReadOptions
) -> tuple[Array, BoolArray]:
    """Return the class index of the kept cell of each row, and whether it has one."""
    classes, cells = predictor.encoder.classes, pl.concat(batch.kept[0].cells for batch in batches)
    labels, unseen = match_labels(cells, classes, apply_trained_options(options, predictor.encoder))
    if unseen:
        raise InvalidInput(
            f"Column {target!r} has labels that the model never saw: {format_samples(unseen)}. "
            f"Its classes are {format_samples(classes)}. Correct or remove those rows."
        )
    return labels, labels >= 0
