"""Results as blocks, the common input of the plain-text and HTML renderers."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, singledispatch
from typing import Any

from pydantic import BaseModel

from curvecast.core.limits import format_cores
from curvecast.metrics.assessment import Assessment, IntervalCoverage
from curvecast.metrics.metric import Metric
from curvecast.reporting.blocks import Block, Grid, Note, ShellCommand
from curvecast.schemas.evaluation import BootstrapEstimate, EvaluationReport, ForecastAccuracy
from curvecast.schemas.forecasts import Plan, PlanOption, RankingEntry, Recommendation
from curvecast.schemas.reports import FactorEffect, SearchReport, TrainingReport
from curvecast.schemas.tables import DatasetSummary, Description, ScoreReport
from curvecast.selector.forecast_table import CurvePoint, Estimate

_MAX_COLUMNS_SHOWN, _MAX_ENTRIES_SHOWN, _MAX_CLASSES_SHOWN = 200, 12, 12
_SHOWN_LEVEL = 0.9
_SPARKLINE_BARS, _SPARKLINE_WIDTH = "▁▂▃▄▅▆▇█", 10


@singledispatch
def build_blocks(result: BaseModel) -> Iterator[Block]:
    """Yield the lines, tables, shell commands and notes that present `result`."""
    raise TypeError(f"No text format is registered for {type(result).__name__}.")


@build_blocks.register
def _build_description_blocks(result: Description) -> Iterator[Block]:
    yield from _format_dataset(result.dataset)
    columns = result.columns[:_MAX_COLUMNS_SHOWN]
    rows = [(c.name, c.kind, f"{c.missing:,}", "yes" if c.used else "no") for c in columns]
    yield Grid(("column", "kind", "missing", "used"), rows)
    if omitted_count := len(result.columns) - len(columns):
        yield f"... and {omitted_count:,} more."
    yield from map(Note, result.warnings)


@build_blocks.register
def _build_recommendation_blocks(result: Recommendation) -> Iterator[Block]:
    yield from _format_dataset(result.dataset)
    format_interval = partial(_format_score_interval, metric=result.metric)
    budget = f"{format_cores(result.cores)} and {result.time_limit:g} s"
    yield f"Forecasts for {budget}, with 80% intervals:"
    title = "The blend" if result.blend.fits else "The blend, which does not fit"
    score = f"{result.metric} {format_interval(result.blend.score)}"
    yield f"{title}: {score}.{_format_baseline(result)}"
    yield from (ShellCommand(result.blend.code), "")
    headers = (
        "#",
        "learner",
        result.metric,
        "minus #1",
        "curve",
        "seconds",
        "MB",
        "best",
        "params",
    )
    entries = result.ranking[:_MAX_ENTRIES_SHOWN]
    yield Grid(headers, [_format_entry(entry, result.metric) for entry in entries])
    if omitted_count := len(result.ranking) - len(entries):
        yield f"... and {omitted_count} more."
    yield ""
    if ties := [f"#{entry.rank}" for entry in result.ranking if entry.ties_first]:
        yield f"The first is statistically tied with {', '.join(ties)}."
    more = (f"{format_interval(f.score)} on {f.rows:,} rows" for f in result.more_rows)
    yield f"With more data, extrapolated: {', and '.join(more)}."
    yield f"To train only the first, with about {result.overhead_seconds:g} s of overhead:"
    yield ShellCommand(result.ranking[0].code)
    yield from map(Note, result.warnings)


@build_blocks.register
def _build_plan_blocks(result: Plan) -> Iterator[Block]:
    yield from _format_dataset(result.dataset)
    rows = [
        (
            o.cores,
            f"{o.time_limit:g}",
            _format_score_interval(o.blend.score, result.metric),
            o.learner,
            format_score(o.score.value, result.metric, 3),
            _annotate_params(o),
        )
        for previous, o in zip([None, *result.grid], result.grid, strict=False)
        if previous is None or _get_row_key(previous) != _get_row_key(o)
    ]
    yield f"Forecasts of {result.metric}, with 80% intervals.{_format_baseline(result)}"
    yield Grid(("cores", "limit, s", "blend", "best learner", "alone", "params"), rows)
    options = {"Returns diminish beyond": result.enough, "The target needs": result.for_target}
    for title, option in options.items():
        if option is not None:
            budget = f"--cores {option.cores} --time {option.time_limit:g}s"
            score = format_score(option.blend.score.value, result.metric, 3)
            yield from (
                "",
                f"{title} {budget}, for {result.metric} {score}:",
            )
            yield ShellCommand(option.blend.code)
    yield from map(Note, result.warnings)


@build_blocks.register
def _build_training_blocks(result: TrainingReport) -> Iterator[Block]:
    yield from _format_dataset(result.dataset)
    model = f"a blend of {len(result.recipe.members)}" if result.recipe else result.learner
    trials = f", out of {len(result.tried)} tried," if result.tried else ""
    yield f"Trained {model}{trials} in {result.fit_seconds:.3g} s on {format_cores(result.cores)}."
    if result.assessment:
        yield _format_assessment(result.assessment, result.metric, "held-out rows")
        yield from _format_coverages(result.assessment.intervals)
    elif result.validation_score is not None:
        score = format_score(result.validation_score, result.metric)
        yield f"{result.metric} on held-out rows: {score}"
    if result.refitted:
        yield "It was then refitted on all the rows."
    rows = []
    for trial in sorted(result.tried, key=lambda trial: -trial.weight):
        if trial.weight:
            curve = _format_sparkline(trial.curve, result.metric)
            rows.append((f"{trial.weight:.0%}", trial.learner, curve, format_params(trial.params)))
    if rows:
        yield from ("", Grid(("weight", "learner", "curve", "params"), rows))
    yield from map(Note, result.warnings)


@build_blocks.register
def _build_score_blocks(result: ScoreReport) -> Iterator[Block]:
    yield _format_assessment(result, result.metric, "rows")
    yield from _format_coverages(result.intervals)
    yield from _format_positive_class(result.positive_class)
    yield ""
    scores = [(metric, format_score(score, metric)) for metric, score in result.scores.items()]
    yield Grid(("metric", "score"), scores)
    if result.confusion and len(result.classes) <= _MAX_CLASSES_SHOWN:
        rows = [(name, *row) for name, row in zip(result.classes, result.confusion, strict=True)]
        yield from ("", Grid(("true / predicted", *result.classes), rows))
    yield from map(Note, result.warnings)


@build_blocks.register
def _build_search_blocks(result: SearchReport) -> Iterator[Block]:
    yield from _format_dataset(result.dataset)
    if result.factors:
        rows = [
            (f.name, f.low, f.high, _format_effect(f.score), _format_effect(f.seconds))
            for f in result.factors
        ]
        yield Grid(("factor", "low", "high", "share of score", "share of time"), rows)
        yield from ("* The effect is significant at 95%.", "")
    test_score = (
        "not measured"
        if result.hidden_score is None
        else format_score(result.hidden_score, result.metric)
    )
    best = f"{result.learner}, on {len(result.columns):,} columns"
    yield f"The best of {result.evaluated:,} candidates: {best}."
    search_score = f"{format_score(result.search_score, result.metric)} on the searched ones"
    yield f"{result.metric} on hidden rows: {test_score} ({search_score})"
    yield from ("To train it:", ShellCommand(result.code))
    yield from map(Note, result.warnings)


@build_blocks.register
def _build_evaluation_blocks(result: EvaluationReport) -> Iterator[Block]:
    overall = result.standings[0]
    yield f"Mean regret on {overall.gap_closed.cases} unseen tables, with 95% intervals:"
    regrets = [(name, _format_interval(regret)) for name, regret in overall.regrets.items()]
    yield from (Grid(("pick", "regret"), regrets), "")
    rows = []
    for summary in result.standings:
        means = {name: f"{regret.value:.3f}" for name, regret in summary.regrets.items()}
        cells = [means.get(name, "") for name in overall.regrets]
        rows.append((summary.name, _format_interval(summary.gap_closed, ".0%"), *cells))
    yield Grid(("", "gap closed", *overall.regrets), rows)
    if result.accuracy:
        headers = "error", "over LightGBM's", "covered", "width", "over prior", "over validation"
        yield from ("", "Score forecasts and picks, as log ratios of losses with standard errors:")
        yield Grid(("", "tables", *headers), list(map(_format_accuracy, result.accuracy)))
    if result.shares:
        fractions = [
            (name, _format_interval(estimate, ".0%"), f"{estimate.cases:,}")
            for name, estimate in result.shares.items()
        ]
        yield from ("", Grid(("", "fraction", "cases"), fractions))


def format_score(score: float | None, metric: Metric, decimals: int = 4, sign: str = "") -> str:
    """Format `score` with `decimals` or, if it is in the target's unit, one more digit in all."""
    if score is None:
        return "undefined"
    if not metric.is_error_size:
        return f"{score:{sign}.{decimals}f}"
    return (
        f"{score:{sign},.0f}"
        if 10**decimals <= abs(score) < 1e9
        else f"{score:{sign}.{decimals + 1}g}"
    )


def format_params(params: Mapping[str, Any]) -> str:
    """Format `params` as space-separated `name=value` pairs."""
    return " ".join(f"{name}={value}" for name, value in params.items())


def get_best_score(curve: Sequence[CurvePoint], metric: Metric) -> float | None:
    """Return the best score of `curve` under `metric`, or None if `curve` is empty."""
    select_best = max if metric.higher_is_better else min
    return select_best((point.score for point in curve), default=None)


def _format_accuracy(row: ForecastAccuracy) -> tuple[object, ...]:
    def format_mean(mean: BootstrapEstimate | None, spec: str = "+.3f") -> str:
        return f"{mean.value:{spec}} ± {mean.standard_error:.3f}" if mean else ""

    return (
        *(row.name, row.error.cases, format_mean(row.error, ".3f")),
        *(
            format_mean(row.error_over_lightgbm),
            f"{row.coverage.value:.0%}",
            f"{row.width.value:.2f}",
        ),
        *map(format_mean, (row.loss_over_prior, row.loss_over_validation)),
    )


def _format_dataset(dataset: DatasetSummary) -> Iterator[str]:
    hint = " (guessed; `target` chooses another)" if dataset.target_guessed else ""
    classes = f", {dataset.classes:,} classes" if dataset.classes else ""
    yield f"{dataset.rows:,} rows, {dataset.columns:,} columns{classes}."
    yield f"Target: {dataset.target}{hint}"
    yield f"Task: {dataset.task}. {dataset.task_reason}"
    yield from _format_positive_class(dataset.positive_class)
    yield ""


def _format_positive_class(label: str | None) -> Iterator[str]:
    if label is not None:
        yield f"Positive class: {label}"


def _format_entry(entry: RankingEntry, metric: Metric) -> tuple[object, ...]:
    return (
        entry.rank,
        entry.learner,
        _format_score_interval(entry.score, metric),
        _format_score_interval(entry.difference, metric, "+") if entry.rank > 1 else "",
        _format_sparkline(entry.curve, metric),
        _format_interval(entry.seconds, ".2f" if entry.seconds.high < 10 else ",.0f"),
        f"{entry.memory_mb:,}",
        f"{entry.chance_best:.0%}",
        _annotate_params(entry) if entry.fits else f"(does not fit) {format_params(entry.params)}",
    )


def _format_baseline(result: Recommendation | Plan) -> str:
    score = result.baseline_score
    return (
        ""
        if score is None
        else f" A constant prediction scores {format_score(score, result.metric, 3)}."
    )


def _get_row_key(option: PlanOption) -> tuple[object, ...]:
    return option.cores, f"{option.blend.score.value:.3g}", option.score


def _annotate_params(forecast: RankingEntry | PlanOption) -> str:
    return "(extrapolated) " * forecast.extrapolated + format_params(forecast.params)


def _format_sparkline(curve: Sequence[CurvePoint], metric: Metric) -> str:
    """Draw the last points of `curve` as bars, scaled to their range. Taller is better."""
    sign = 1 if metric.higher_is_better else -1
    scores = [sign * point.score for point in curve[-_SPARKLINE_WIDTH:]]
    low = min(scores, default=0)
    span = max(scores, default=0) - low
    return "".join(_SPARKLINE_BARS[round(7 * (s - low) / span) if span else 7] for s in scores)


def _format_assessment(assessment: Assessment, metric: Metric, row_noun: str) -> str:
    line = f"{metric} on {assessment.rows:,} {row_noun}: {format_score(assessment.score, metric)}"
    if assessment.low is None:
        return line
    low, high = (format_score(bound, metric) for bound in (assessment.low, assessment.high))
    return f"{line} (95% interval {low} to {high})"


def _format_coverages(coverages: Sequence[IntervalCoverage]) -> Iterator[str]:
    for row in coverages:
        if row.level == _SHOWN_LEVEL:
            width = format_score(row.mean_width, Metric.MAE, 3)
            held = f"{row.level:.0%} prediction intervals held {row.coverage:.1%} of them"
            yield f"{held}, and were {width} wide on average."


def _format_score_interval(estimate: Estimate, metric: Metric, sign: str = "") -> str:
    value, low, high = (
        format_score(x, metric, 3, sign) for x in (estimate.value, estimate.low, estimate.high)
    )
    return f"{value} ({low}{' to ' if sign or '-' in low else '-'}{high})"


def _format_effect(effect: FactorEffect) -> str:
    return f"{effect.share:.0%}{' *' if effect.significant else ''}"


def _format_interval(estimate: Estimate | BootstrapEstimate, spec: str = ".3f") -> str:
    separator = " to " if estimate.low < 0 or "+" in spec else "-"
    return f"{estimate.value:{spec}} ({estimate.low:{spec}}{separator}{estimate.high:{spec}})"
