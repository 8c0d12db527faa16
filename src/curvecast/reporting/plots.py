"""Results as Matplotlib figures."""

import io
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import singledispatch
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pydantic import BaseModel

from curvecast.core.errors import InvalidInput
from curvecast.core.files import open_output_file
from curvecast.core.limits import format_cores
from curvecast.metrics.assessment import Assessment
from curvecast.reporting.blocks import escape_controls
from curvecast.schemas.evaluation import EvaluationReport
from curvecast.schemas.forecasts import Plan, Recommendation
from curvecast.schemas.reports import SearchReport, TrainingReport
from curvecast.schemas.tables import Description, ScoreReport
from curvecast.selector.forecast_table import CurvePoint

# Math text is off, because a label such as "$5 to $10" is not a formula.
STYLE: dict[Any, Any] = {"text.parse_math": False, "axes.formatter.use_mathtext": False}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
STYLE |= {"legend.frameon": False, "axes.titleweight": "bold", "axes.titlelocation": "left"}
_MAX_CURVES, _MAX_BARS, _MAX_LABEL_LENGTH, _MAX_ANNOTATED_CLASSES = 6, 15, 24, 12


class Plot(Figure):
    """A figure that renders in a notebook without pyplot, which would keep every figure alive."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), layout="constrained", dpi=120)

    def render(self, file_format: str) -> bytes:
        """Return the image in `file_format`, such as "png" or "svg"."""
        with matplotlib.rc_context(STYLE | {"svg.fonttype": "none"}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            self.savefig(buffer := io.BytesIO(), format=file_format)
        return buffer.getvalue()

    def save(self, path: str | PathLike[str]) -> None:
        """Write the image to `path`, in the format of its suffix."""
        path = Path(path).expanduser()
        if (file_format := path.suffix[1:].lower()) not in self.canvas.get_supported_filetypes():
            raise InvalidInput(f"{path.name!r} has no image suffix, such as .png, .svg or .pdf.")
        with open_output_file(path) as file:
            file.write(self.render(file_format))

    def _repr_png_(self) -> bytes:
        return self.render("png")


def plot_result(result: BaseModel) -> Plot:
    """Return the figure for `result`, in the project's style."""
    with matplotlib.rc_context(STYLE):
        return _plot_result(result)


@singledispatch
def _plot_result(result: BaseModel) -> Plot:
    raise TypeError(f"No plot is registered for {type(result).__name__}.")


@_plot_result.register
def _plot_description(result: Description) -> Plot:
    class_axes, missing_axes = (plot := Plot(8, 3.5)).subplots(1, 2)
    if result.target_percentiles:
        _draw_distribution(class_axes, result.target_percentiles, "Target")
    else:
        _draw_bars(class_axes, result.class_counts, "Rows in each class")
    _draw_bars(missing_axes, {c.name: c.missing for c in result.columns}, "Missing values")
    return plot


@_plot_result.register
def _plot_recommendation(result: Recommendation) -> Plot:
    axes = (plot := Plot(7.5, 4.2)).subplots()
    blend = [(p.seconds, p.score, p.low, p.high) for p in result.blend.curve]
    limits, scores, low, high = zip(*blend, strict=True)
    axes.plot(limits, scores, color="black", linewidth=2.5, label="blend")
    axes.fill_between(limits, low, high, color="black", alpha=0.08)
    for entry in result.ranking[:_MAX_CURVES]:
        [line] = axes.plot(*_get_coordinates(entry.curve), label=f"{entry.rank}. {entry.learner}")
        axes.plot(entry.seconds.value, entry.score.value, "o", color=line.get_color())
    axes.axvline(result.time_limit, color="grey", linestyle="--", label="time limit")
    _label_curve_axes(axes, "Forecasts, with the blend's 80% band", result.metric)
    return plot


@_plot_result.register
def _plot_plan(result: Plan) -> Plot:
    axes = (plot := Plot(7.5, 4.2)).subplots()
    for cores in sorted({option.cores for option in result.grid}):
        points = [(o.time_limit, o.blend.score.value) for o in result.grid if o.cores == cores]
        axes.plot(*zip(*points, strict=True), "o-", label=format_cores(cores))
    axes.plot(
        result.enough.time_limit, result.enough.blend.score.value, "k*", ms=12, label="enough"
    )
    _label_curve_axes(axes, "The blend's forecast for each budget", result.metric)
    axes.set_xlabel("time limit, s")
    return plot


@_plot_result.register
def _plot_training(result: TrainingReport) -> Plot:
    assessment_row = ["confusion", "roc", "calibration"]
    layout: Any = [["curves"] * 3] * bool(result.tried) + [assessment_row]
    layout += [["importance"] * 3] * bool(result.importance)
    panels = (plot := Plot(9, 3.1 * len(layout))).subplot_mosaic(layout)
    if result.tried:
        _draw_trials(panels["curves"], result)
    if result.assessment:
        _draw_assessment([panels[key] for key in assessment_row], result.assessment, result.classes)
    if result.importance:
        increases = {item.column: item.loss_increase for item in result.importance}
        loss = "log loss" if result.classes else "squared error over the variance"
        _draw_bars(panels["importance"], increases, f"Rise in {loss} when a column is shuffled")
    return plot


@_plot_result.register
def _plot_scores(result: ScoreReport) -> Plot:
    _draw_assessment((plot := Plot(9, 3.1)).subplots(1, 3), result, result.classes)
    return plot


@_plot_result.register
def _plot_search(result: SearchReport) -> Plot:
    axes = (plot := Plot(6, 3.2)).subplots()
    if result.factors:
        fractions = {factor.name: factor.score.share for factor in result.factors}
        _draw_bars(axes, fractions, "Share of the score's variation")
    else:
        scores = {"searched rows": result.search_score, "hidden rows": result.hidden_score}
        _draw_bars(axes, {name: s for name, s in scores.items() if s is not None}, result.metric)
    return plot


@_plot_result.register
def _plot_evaluation(result: EvaluationReport) -> Plot:
    layout: Any = (
        [list(result.pairs), ["regret", "regret", "map", "map"]] if result.pairs else [["regret"]]
    )
    panels = (plot := Plot(12, 3.4 * len(layout))).subplot_mosaic(layout)
    regrets = {name: estimate.value for name, estimate in result.standings[0].regrets.items()}
    _draw_bars(panels["regret"], regrets, "Mean regret")
    titles = {"score": "First pick's score", "lightgbm": "LightGBM's, from validation"}
    titles |= {"time": "Seconds", "memory": "Megabytes"}
    for name, pairs in result.pairs.items():
        axes, alpha = panels[name], 0.25 if name in ("time", "memory") else 0.7
        axes.plot(*zip(*pairs, strict=True), ".", markersize=3, alpha=alpha)
        limits = [min(map(min, pairs), default=1), max(map(max, pairs), default=1)]
        axes.plot(limits, limits, color="0.4", linewidth=0.8)
        axes.set(title=titles[name], xlabel="forecast", ylabel="measured")
        if name in ("time", "memory"):
            _set_log_scale(axes, "x", "y")
    if result.map:
        _draw_table_map(panels["map"], result)
    return plot


def _draw_table_map(axes: Axes, result: EvaluationReport) -> None:
    """Scatter the projected tables, with one colour for each of the most frequent winners."""
    winners = [name for name, _ in Counter(table.winner for table in result.map).most_common(8)]
    labels = [table.winner if table.winner in winners else "others" for table in result.map]
    for name in [*winners, "others"]:
        points = [(t.x, t.y) for t, label in zip(result.map, labels, strict=True) if label == name]
        axes.plot(*zip(*points, strict=True), "o", markersize=4, alpha=0.8, label=name)
    axes.set(title="The tables, by their best learner", xlabel="component 1", ylabel="component 2")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def _draw_trials(axes: Axes, result: TrainingReport) -> None:
    """Draw every trial's curve, highlighting those with the largest blend weights."""
    trials = sorted((t for t in result.tried if t.curve), key=lambda trial: -trial.weight)
    for trial in trials[_MAX_CURVES:]:
        axes.plot(*_get_coordinates(trial.curve), color="0.85", linewidth=0.8)
    for trial in trials[:_MAX_CURVES]:
        label = f"{trial.learner}, {trial.weight:.0%}"
        [line] = axes.plot(*_get_coordinates(trial.curve), ".-", label=label)
        axes.plot(*_get_coordinates(trial.forecast), ":x", color=line.get_color(), markersize=3)
    _label_curve_axes(axes, "Measured curves, and their forecasts dotted", result.metric)
    scores = [p.score for t in trials[:_MAX_CURVES] for p in (*t.curve, *t.forecast[-3:])]
    if scores and (margin := (max(scores) - min(scores)) / 8):
        axes.set_ylim(min(scores) - margin, max(scores) + margin)


def _draw_assessment(panels: Sequence[Any], assessment: Assessment, classes: list[str]) -> None:
    """Draw the confusion matrix, the ROC curve and the calibration curve on three `panels`."""
    if not classes:
        _draw_regression_assessment(panels, assessment)
        return
    confusion, roc, calibration = panels
    if counts := assessment.confusion:
        confusion.imshow(counts, cmap="Blues", vmin=0, vmax=1.6 * max(map(max, counts)))
        confusion.set(title="Confusion", xlabel="predicted", ylabel="true", xticks=[], yticks=[])
        if len(classes) <= _MAX_ANNOTATED_CLASSES:
            ticks, labels = range(len(classes)), [_truncate_label(name, 10) for name in classes]
            confusion.set_xticks(ticks, labels, rotation=90 * (len(classes) > 3))
            confusion.set_yticks(ticks, labels)
            for y, x in product(ticks, ticks):
                confusion.text(x, y, counts[y][x], ha="center", va="center", fontsize=7)
    else:
        confusion.set_axis_off()
    # With two classes, both curves are those of the positive class, which is the second.
    suffix = f" of {_truncate_label(classes[1], 12)}" if len(classes) == 2 else ""
    for axes, points, title, x_label, y_label in (
        (roc, assessment.roc, "ROC", "false positive rate", "true positive rate"),
        (calibration, assessment.calibration, "Calibration", "probability", "observed frequency"),
    ):
        if points:
            axes.plot([0, 1], [0, 1], color="0.8")
            axes.plot(*zip(*points, strict=True), marker="." * (len(points) < 20))
            axes.set(title=title + suffix, xlabel=x_label, ylabel=y_label, aspect="equal")
        else:
            axes.set_axis_off()


def _draw_regression_assessment(panels: Sequence[Any], assessment: Assessment) -> None:
    scatter, residuals, coverage = panels
    actual, predicted = np.transpose(assessment.scatter)
    scatter.plot([actual.min(), actual.max()], [actual.min(), actual.max()], color="0.8")
    scatter.plot(actual, predicted, ".", markersize=3, alpha=0.6)
    scatter.set(title="Predicted against actual", xlabel="actual", ylabel="predicted")
    _draw_distribution(residuals, assessment.residuals, "Residuals")
    residuals.set_xlabel("actual minus predicted")
    residuals.locator_params("x", nbins=3)  # Labels in the target's unit can be long.
    coverage.plot([0.4, 1], [0.4, 1], color="0.8")
    coverage.plot(
        [i.level for i in assessment.intervals], [i.coverage for i in assessment.intervals], "o-"
    )
    coverage.set(title="Interval coverage", xlabel="level", ylabel="fraction of rows inside")


def _draw_distribution(axes: Axes, percentiles: Sequence[float], title: str) -> None:
    """Draw a histogram between the 1st and 99th of `percentiles`, which omits outliers."""
    values = np.interp(np.linspace(1, 99, 980), range(len(percentiles)), percentiles)
    axes.hist(values, bins=20, weights=np.full(len(values), 0.1))
    axes.set(title=title, ylabel="% of rows")
    axes.locator_params("x", nbins=5)


def _draw_bars(axes: Axes, values: dict[str, Any], title: str) -> None:
    names = sorted(values, key=lambda name: -values[name])[:_MAX_BARS][::-1]
    labels = [_truncate_label(name) for name in names]
    axes.barh(range(len(names)), [values[name] for name in names], tick_label=labels)
    axes.set_title(title)


def _label_curve_axes(axes: Axes, title: str, y_label: str) -> None:
    _set_log_scale(axes, "x")
    axes.set(title=title, xlabel="training time, s", ylabel=y_label)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def _set_log_scale(axes: Axes, *axis_names: str) -> None:
    """Use a log scale with plain tick labels, because `STYLE` disables math text."""
    for name in axis_names:
        axes.set(**{f"{name}scale": "log"})
        axis = axes.xaxis if name == "x" else axes.yaxis
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")


def _get_coordinates(curve: Sequence[CurvePoint]) -> tuple[list[float], list[float]]:
    return [max(point.seconds, 1e-4) for point in curve], [point.score for point in curve]


def _truncate_label(label: str, max_length: int = _MAX_LABEL_LENGTH) -> str:
    return escape_controls(label if len(label) <= max_length else f"{label[: max_length - 1]}…")
