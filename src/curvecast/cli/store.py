"""Commands that add measurements to the meta-store, and train and evaluate the selector."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from curvecast.cli import options
from curvecast.cli.output import print_result, show_result
from curvecast.metrics.metric import Metric
from curvecast.reporting.blocks import Block, Grid, Note, escape_controls
from curvecast.sdk.backend import show_progress
from curvecast.selector.methods import DEFAULT_METHOD, SelectionMethod
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.task import Task

if TYPE_CHECKING:
    from curvecast.metastore.store import Store
    from curvecast.services.measuring.campaign import CampaignReport
    from curvecast.services.measuring.measure import MeasurementProgress

commands = click.Group()


def open_default_store() -> Store:
    """Open and migrate the meta-store that the settings name."""
    from curvecast.core.settings import Settings
    from curvecast.metastore.bootstrap import open_store

    return open_store(Settings())


@commands.command("measure")
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@options.cores
@options.add_time_limit("10m", "Wall time for each table")
@click.option("--run-limit", metavar="TIME", help="Wall time for each run.")
@options.add_learner("Repeatable. Default: every candidate.", "learners", multiple=True)
@options.params
@options.seed
@click.option("--splits", type=int, default=1, help="Number of splits of each table.")
@click.option("--other-cores", type=int, multiple=True, help="Also time on these. Repeatable.")
@click.option("--from-checkpoints", is_flag=True, help="Estimate those times from a few steps.")
@click.option("--race", "races", metavar="TIME", multiple=True, help="Also race. Repeatable.")
@click.option("--keep-predictions", is_flag=True, help="Store each run's held-out predictions.")
@click.option("--again", is_flag=True, help="Also repeat the runs that are already stored.")
@click.option("--beside-other-work", is_flag=True, help="Count CPU time. Needs --cores 1.")
@options.as_json
@options.add_read_options()
def measure_curves(path: Path, read_options: ReadOptions, as_json: bool, **fields: Any) -> None:
    """Measure and store learning curves. A second run resumes the first.

    PATH is a table or a directory of tables.

    \b
    curvecast measure tables/ --cores 8 --other-cores 1 --run-limit 1m
    """
    from curvecast.core.settings import Settings
    from curvecast.schemas.requests import MeasureSpec
    from curvecast.services.measuring.campaign import run_campaign
    from curvecast.services.measuring.tables import find_tables

    spec = MeasureSpec(**fields | {"learners": fields["learners"] or None})
    sources = find_tables(path, read_options)

    def print_progress(table_index: int, progress: MeasurementProgress) -> None:
        result, name = progress.result, escape_controls(sources[table_index].name)
        status = "in the store" if result.reused else result.outcome
        position = f"table {table_index + 1}/{len(sources)}, run {progress.done}/{progress.total}"
        click.echo(f"{position}: {name}, {result.learner}: {status}", err=True)

    report = run_campaign(sources, spec, open_default_store(), Settings(), print_progress)
    print_result(report, as_json, _build_campaign_blocks(report))


def _build_campaign_blocks(report: CampaignReport) -> Iterator[Block]:
    rows: list[tuple[object, ...]] = []
    for table in report.tables:
        yield from (Note(f"{table.name}: {warning}") for warning in table.warnings)
        for curve in table.curves:
            last = curve.points[-1] if curve.points else None
            score = f"{last.score:.4g} {curve.metric}" if last and last.score is not None else ""
            seconds = f"{last.seconds:.3g}" if last else ""
            note = "" if curve.times == "measured" else curve.times
            row = table.name, curve.learner, curve.cores, curve.outcome, score, seconds, note
            rows.append(row)
            if curve.error:
                yield Note(f"{table.name}, {curve.learner}: {curve.error}")
        for race in table.races:
            metric = Metric.LOG_LOSS if table.positive_class is None else Metric.ROC_AUC
            metric = Metric.RMSE if Metric.RMSE in race.test_scores else metric
            value = race.test_scores[metric]
            score = "" if value is None else f"{value:.4g} {metric}"
            rows.append(
                (table.name, "blend", race.cores, "finished", score, f"{race.limit_seconds:g}", "")
            )
    yield Grid(("table", "learner", "cores", "outcome", "last score", "seconds", ""), rows)


@commands.command("retrain")
@click.option(
    "--method",
    type=click.Choice(list(map(str, SelectionMethod))),
    default=str(DEFAULT_METHOD),
    show_default=True,
    help="How the new selector ranks the candidates.",
)
@options.as_json
def retrain_selector(method: str, as_json: bool) -> None:
    """Train a new selector from the store, and activate it if it is no worse than the last."""
    from curvecast.services import retraining

    result = retraining.retrain_selector(open_default_store(), SelectionMethod(method))
    status = f"Selector {result.version} is {'now' if result.promoted else 'not'} active."
    counts = f"{result.candidates} candidates from {result.runs:,} runs on {result.tables:,} tables"
    print_result(result, as_json, [status, f"It learned {counts}. {result.verdict}"])


@commands.command("evaluate")
@click.option("--aslib", type=options.DIRECTORY, help="Use this ASlib scenario, not the store.")
@click.option(
    "--task",
    type=click.Choice(list(map(str, Task))),
    default=str(Task.CLASSIFICATION),
    show_default=True,
)
@click.option("--folds", type=click.IntRange(2, 20), default=5, show_default=True)
@options.as_json
@options.plot
def evaluate_selector(
    aslib: Path | None, task: str, folds: int, as_json: bool, plot: Path | None
) -> None:
    """Evaluate the selector against baselines, on held-out families of tables.

    \b
    curvecast evaluate --plot forecasts.png
    """
    from curvecast.services.evaluation import evaluate_on_aslib, evaluate_on_store

    with show_progress(None) as on_status:
        if aslib:
            report = evaluate_on_aslib(aslib)
        else:
            report = evaluate_on_store(open_default_store(), folds, on_status, Task(task))
    show_result(report, as_json, plot)


@commands.command("selectors")
@click.option("--activate", type=int, metavar="VERSION", help="Roll back or forward to VERSION.")
@options.as_json
def list_selectors(activate: int | None, as_json: bool) -> None:
    """List the selector's versions."""
    from curvecast.services.retraining import activate_selector_version, list_selector_versions

    store = open_default_store()
    if activate is not None:
        activate_selector_version(store, activate)
    versions = list_selector_versions(store)
    rows = [
        (v.version, f"{v.created_at:%F %R}", v.summary.tables, v.summary.runs, "active" * v.active)
        for v in versions.root
    ]
    print_result(versions, as_json, [Grid(("version", "created, UTC", "tables", "runs", ""), rows)])


@commands.command("snapshot")
@click.argument("directory", type=options.DIRECTORY)
def write_snapshot(directory: Path) -> None:
    """Write the store's measurements and its active selector to a directory."""
    from curvecast.metastore.snapshot import check_snapshot_directory, export_snapshot

    with open_default_store().read_consistent() as session:
        check_snapshot_directory(session, directory)
        export_snapshot(session, directory)


@commands.command("import")
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
def import_snapshot(directory: Path) -> None:
    """Add the measurements in another deployment's snapshot, for the next `retrain`."""
    from curvecast.metastore.snapshot import import_measurements

    with open_default_store().write() as session:
        counts = import_measurements(session, directory)
    click.echo(f"Added {counts['runs']:,} runs and {counts['measured_tables']:,} tables.")
