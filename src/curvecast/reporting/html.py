"""Results as HTML. The templates escape every value that is not marked `safe`."""

from collections.abc import Iterable

from jinja2 import Environment, PackageLoader

from curvecast.metrics.metric import Metric
from curvecast.reporting.blocks import Block, Grid
from curvecast.reporting.text import build_blocks, format_params, format_score, get_best_score
from curvecast.schemas.reports import TrainingReport, TrialSummary

_TEMPLATES = Environment(loader=PackageLoader("curvecast.reporting"), autoescape=True)


def render_fragment(blocks: Iterable[Block]) -> str:
    """Render `blocks` as an HTML fragment, for a notebook or a page."""
    typed_blocks = [(type(block).__name__, block) for block in blocks if block != ""]
    return _TEMPLATES.get_template("blocks.html").render(blocks=typed_blocks)


def render_report(report: TrainingReport) -> str:
    """Render `report` as a self-contained HTML page, with no scripts and no external files."""
    from curvecast.reporting.plots import plot_result  # Fragments do not need Matplotlib.

    svg = plot_result(report).render("svg").decode()
    headers = ("learner", "forecast", "measured", "seconds", "status", "weight", "params")
    rows = [_format_trial(trial, report.metric) for trial in report.tried]
    scores = report.assessment.scores if report.assessment else {}
    return _TEMPLATES.get_template("report.html").render(
        report=report,
        summary=render_fragment(build_blocks(report)),
        figure=svg[svg.index("<svg") :],
        trials=render_fragment([Grid(headers, rows)]),
        scores={
            metric: format_score(value, metric)
            for metric, value in scores.items()
            if value is not None
        },
        recipe=report.model_dump_json(include={"learner", "params", "recipe", "seed"}, indent=1),
    )


def _format_trial(trial: TrialSummary, metric: Metric) -> tuple[object, ...]:
    curves = trial.forecast, trial.curve
    scores = [format_score(get_best_score(c, metric), metric) if c else "" for c in curves]
    seconds = f"{trial.curve[-1].seconds:.2f}" if trial.curve else ""
    status = f"{trial.ending}. {trial.error}" if trial.error else trial.ending
    name = trial.learner + " (tuned)" * trial.tuned
    return name, *scores, seconds, status, f"{trial.weight:.0%}", format_params(trial.params)
