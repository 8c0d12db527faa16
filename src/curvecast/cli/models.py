"""Commands that use a model file."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from curvecast.cli import options
from curvecast.cli.output import print_blocks, show_result
from curvecast.reporting.blocks import Note
from curvecast.tabular.options import ReadOptions

if TYPE_CHECKING:
    from curvecast.models.predictor import Predictor

commands = click.Group()


@commands.command("predict")
@click.argument("model", type=options.INPUT_FILE)
@click.argument("file", type=options.INPUT_FILE)
@click.option("--out", required=True, type=options.OUTPUT_FILE, help="The CSV file to write.")
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy it to the output. Repeatable.")
@click.option(
    "--interval",
    type=float,
    metavar="LEVEL",
    help="In regression, add bounds that hold this fraction of the values, such as 0.9.",
)
@options.cores
@options.add_read_options(*ReadOptions.FORMAT_OPTIONS)
def predict_rows(
    model: Path,
    file: Path,
    out: Path,
    keep: tuple[str, ...],
    interval: float | None,
    cores: int,
    read_options: ReadOptions,
) -> None:
    """Write a prediction for every row of FILE, with the probability of each class if any.

    \b
    curvecast predict churn.curvecast new.csv --keep customer_id --out predictions.csv
    """
    from curvecast.models.predictor import write_predictions_csv

    warnings: list[str] = []
    predictor = _load_predictor(model).with_interval(interval)
    frames = predictor.iter_frames(file, read_options, cores, keep, warnings.append)
    row_count = write_predictions_csv(frames, out, model, file)
    print_blocks(*map(Note, warnings))
    click.echo(f"Wrote {row_count:,} predictions to {out}.", err=True)


@commands.command("score")
@click.argument("model", type=options.INPUT_FILE)
@click.argument("file", type=options.INPUT_FILE)
@options.metric
@options.cores
@options.as_json
@options.plot
@options.add_read_options("target", *ReadOptions.FORMAT_OPTIONS)
def score_model(
    model: Path,
    file: Path,
    metric: str | None,
    cores: int,
    read_options: ReadOptions,
    as_json: bool,
    plot: Path | None,
) -> None:
    """Score a model on labelled rows.

    \b
    curvecast score churn.curvecast last_month.csv --metric f1
    """
    from curvecast.services.scoring import score_rows

    report = score_rows(_load_predictor(model), file, read_options, metric, cores)
    show_result(report, as_json, plot)


@commands.command("export")
@click.argument("model", type=options.INPUT_FILE)
@click.option("--out", required=True, type=options.DIRECTORY, help="The output directory.")
@click.option(
    "--member", type=int, help="Index in a blend, from 0. Default: the heaviest exportable member."
)
def export_model(model: Path, out: Path, member: int | None) -> None:
    """Write a LightGBM, XGBoost or CatBoost model in that library's format, with its encoding.

    \b
    curvecast export churn.curvecast --out exported
    """
    from curvecast.models.export import export_native_model

    for path in export_native_model(model, out, member):
        click.echo(path)


def _load_predictor(path: Path) -> Predictor:
    from curvecast.core.settings import Settings
    from curvecast.models.boosters import disable_optional_integrations
    from curvecast.models.predictor import Predictor

    disable_optional_integrations()
    return Predictor.load(path, Settings().limits)
