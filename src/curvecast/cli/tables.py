"""Commands that take a table and run on the local or the HTTP backend, and `example`."""

import json
import sys
from contextlib import redirect_stdout
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from curvecast import cli
from curvecast.cli import options
from curvecast.cli.output import print_blocks, save_plot, show_result
from curvecast.core.errors import InvalidInput
from curvecast.core.files import find_file_descriptor, is_stream, open_output_file
from curvecast.reporting.blocks import Note
from curvecast.sdk.backend import Backend, TableInput, show_progress
from curvecast.sdk.signals import interrupt_on_sigterm
from curvecast.tabular.options import ReadOptions

if TYPE_CHECKING:
    from curvecast.schemas.reports import TrainingReport

commands = click.Group()


def _add_backend_options(command: options.Callback) -> options.Callback:
    """Add FILE and the shared options. `command` gets `source`, `backend`, `as_json` and `plot`."""

    @click.argument("file", type=options.INPUT_FILE)
    @options.as_json
    @options.plot
    @click.option("--server", metavar="URL", help="Run on this server, with CURVECAST_KEY if set.")
    @options.add_read_options()
    @wraps(command)
    def run_command(file: Path, read_options: ReadOptions, server: str | None, **rest: Any) -> None:
        command(source=TableInput(file, read_options), backend=_make_backend(server), **rest)

    return run_command


def _make_backend(server_url: str | None) -> Backend:
    if server_url is None:
        from curvecast.sdk.local import LocalBackend

        return LocalBackend(cli.START_TIME)
    from curvecast.sdk.http_backend import HttpBackend

    return HttpBackend(server_url)


@commands.command("example")
@click.argument("out", type=options.OUTPUT_FILE)
def write_example(out: Path) -> None:
    """Write a small generated table to try the other commands on."""
    from importlib.resources import files

    if out.exists() and not is_stream(out):
        raise InvalidInput(f"{out} already exists. Choose a new name.")
    with open_output_file(out) as file:
        file.write(files("curvecast").joinpath("example.csv").read_bytes())


@commands.command("describe")
@_add_backend_options
def describe_table(source: TableInput, backend: Backend, as_json: bool, plot: Path | None) -> None:
    """Show how a table is read. With --json, also its meta-features.

    \b
    curvecast describe churn.csv
    curvecast describe sales.xlsx --sheet 2 --target region --kind zip=nominal
    """
    show_result(backend.describe(source), as_json, plot)


@commands.command("recommend")
@options.cores
@options.add_time_limit("1m", "Wall time for the whole training job")
@options.memory
@options.metric
@options.pilot_time
@_add_backend_options
def recommend_learners(
    source: TableInput, backend: Backend, as_json: bool, plot: Path | None, **fields: Any
) -> None:
    """Rank the learners for a table, with forecasts of score and time.

    \b
    curvecast recommend churn.csv --cores 2 --time 30s
    curvecast recommend sample.csv --total-rows 50000000 --time 1h --plot curves.png
    """
    from curvecast.schemas.requests import Budget

    show_result(backend.recommend(source, Budget(**fields)), as_json, plot)


@commands.command("plan")
@options.cores
@options.add_time_limit("1h", "The longest time limit to consider")
@options.memory
@options.metric
@options.pilot_time
@click.option("--target-score", type=float, help="Also find the cheapest budget for this score.")
@click.option("--sbatch", is_flag=True, help="Print only a Slurm script for the selected budget.")
@_add_backend_options
def plan_budgets(
    source: TableInput,
    backend: Backend,
    sbatch: bool,
    as_json: bool,
    plot: Path | None,
    **fields: Any,
) -> None:
    """Forecast the blend's score in each budget, up to --cores and --time.

    \b
    curvecast plan big.csv --cores 16 --time 1h
    curvecast plan big.csv --target-score 0.9 --sbatch > job.sh
    """
    from curvecast.schemas.requests import PlanBudget

    plan = backend.plan(source, PlanBudget(**fields))
    if sbatch and not as_json:
        click.echo(plan.sbatch, nl=False)
        print_blocks(*map(Note, plan.warnings))
        save_plot(plan, plot)
    else:
        show_result(plan, as_json, plot)


@commands.command("train")
@click.option("--out", required=True, type=options.OUTPUT_FILE, help="The model file to write.")
@options.cores
@options.add_time_limit(None, "Wall time until the model is saved (default: 1m for a timed race)")
@click.option(
    "--max-trials",
    type=int,
    metavar="N",
    help="Race at most N candidates, reproducibly. --time then only interrupts, with no default.",
)
@options.memory
@options.metric
@options.add_learner("Train only this learner, with no default --time.")
@options.params
@click.option(
    "--refit/--no-refit",
    default=True,
    help="After scoring --learner, fit it on all the rows if time allows (default).",
)
@click.option("--recipe", type=options.INPUT_FILE, help="Rebuild the model of this JSON report.")
@options.seed
@click.option("--learn", is_flag=True, help="Add the race's curves to the meta-store.")
@click.option("--report", type=options.OUTPUT_FILE, help="Also write a report: HTML, or a .json.")
@_add_backend_options
@interrupt_on_sigterm()
def train_model(
    source: TableInput,
    backend: Backend,
    out: Path,
    recipe: Path | None,
    report: Path | None,
    as_json: bool,
    plot: Path | None,
    **fields: Any,
) -> None:
    """Train the best model that the budget allows. Ctrl-C or SIGTERM saves the best so far.

    \b
    curvecast train churn.csv --time 30s --out churn.curvecast --report churn.html
    curvecast train churn.csv --learner lightgbm --params '{"num_leaves": 15}' --out m
    """
    from curvecast.schemas.requests import TrainSpec

    spec = TrainSpec(**fields | (_read_recipe(recipe) if recipe else {}))
    with show_progress(spec.effective_time_limit) as on_status:
        result = backend.train(source, spec, out, on_status)
    if report is not None:
        _write_report(result, report)
    # If a file goes to standard output, the summary must not be appended to its content.
    is_stdout_taken = any(path and find_file_descriptor(path) == 1 for path in (out, report))
    with redirect_stdout(sys.stderr if is_stdout_taken else sys.stdout):
        show_result(result, as_json, plot)


def _write_report(report: TrainingReport, path: Path) -> None:
    if path.suffix.lower() == ".json":
        text = report.model_dump_json(indent=2)
    else:
        from curvecast.reporting.html import render_report

        text = render_report(report)
    with open_output_file(path) as file:
        file.write(text.encode())


def _read_recipe(path: Path) -> dict[str, Any]:
    """Return the `TrainSpec` fields that rebuild the model of the JSON report at `path`."""
    try:
        report = json.loads(path.read_bytes())
        fields = {name: report[name] for name in ("learner", "params", "recipe", "seed")}
        is_refitted = report.get("refitted", False)
    except ValueError, KeyError, TypeError, RecursionError:
        raise InvalidInput("`recipe` must be a report, as `train --json` prints it.") from None
    return fields | ({"learner": None} if fields["recipe"] else {"refit": is_refitted})


@commands.command("search")
@click.option(
    "--method",
    default="genetic",
    show_default=True,
    metavar="NAME",
    help="genetic selects a learner and tunes it; hill tunes one; factorial shows which "
    "hyper-parameters matter; scatter selects columns; random is the baseline.",
)
@options.cores
@options.add_time_limit("1m", "Wall time for the whole search")
@options.add_learner("Default: the search selects one.")
@options.params
@options.metric
@options.seed
@click.option("--hidden-share", type=float, default=0.2, help="Fraction of rows in the test set.")
@click.option("--folds", type=int, help="How many of the four folds to score on.")
@click.option("--as-published", is_flag=True, help="Run the method without our modifications.")
@_add_backend_options
@interrupt_on_sigterm()
def run_search(
    source: TableInput, backend: Backend, as_json: bool, plot: Path | None, **fields: Any
) -> None:
    """Search for hyper-parameters, a learner or columns. Ctrl-C or SIGTERM prints the best so far.

    \b
    curvecast search churn.csv --time 2m
    curvecast search genes.csv --method scatter --learner svm
    """
    from curvecast.schemas.requests import SearchSpec

    spec = SearchSpec(**fields)
    with show_progress(spec.time_limit) as on_status:
        report = backend.search(source, spec, on_status)
    show_result(report, as_json, plot)
