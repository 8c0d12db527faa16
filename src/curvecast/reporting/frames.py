"""Results as pandas data frames."""

from collections.abc import Iterable
from functools import singledispatch
from typing import Any

import pandas as pd
from pydantic import BaseModel

from curvecast.reporting.text import get_best_score
from curvecast.schemas.forecasts import Plan, Recommendation
from curvecast.schemas.reports import SearchReport, TrainingReport
from curvecast.schemas.tables import Description, ScoreReport

Rows = list[dict[str, Any]]


def build_frame(result: BaseModel) -> pd.DataFrame:
    """Return the main table of `result`, with nested fields flattened to `parent_child`."""
    return pd.json_normalize(_build_rows(result), sep="_")


@singledispatch
def _build_rows(result: BaseModel) -> Rows:
    raise TypeError(f"No data frame format is registered for {type(result).__name__}.")


@_build_rows.register
def _build_description_rows(result: Description) -> Rows:
    return _dump_rows(result.columns)


@_build_rows.register
def _build_recommendation_rows(result: Recommendation) -> Rows:
    return [{"rank": row["rank"]} | row for row in _dump_rows(result.ranking, "curve")]


@_build_rows.register
def _build_plan_rows(result: Plan) -> Rows:
    return _dump_rows(result.grid)


@_build_rows.register
def _build_training_rows(result: TrainingReport) -> Rows:
    if not result.tried:
        return [result.model_dump(include={"learner", "validation_score", "fit_seconds"})]
    rows = _dump_rows(result.tried, "curve", "forecast")
    for row, trial in zip(rows, result.tried, strict=True):
        row[result.metric.value] = get_best_score(trial.curve, result.metric)
    return rows


@_build_rows.register
def _build_score_rows(result: ScoreReport) -> Rows:
    return [{"metric": str(metric), "score": score} for metric, score in result.scores.items()]


@_build_rows.register
def _build_search_rows(result: SearchReport) -> Rows:
    return result.model_dump()["factors"] or _dump_rows([result], "dataset", "factors", "warnings")


def _dump_rows(models: Iterable[BaseModel], *excluded_fields: str) -> Rows:
    rows = [model.model_dump(mode="json", exclude=set(excluded_fields)) for model in models]
    for row in rows:
        if "params" in row:  # A list is not flattened: the keys differ between learners.
            row["params"] = list(row["params"].items())
    return rows
