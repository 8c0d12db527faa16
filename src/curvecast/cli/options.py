"""Options that several commands share. Nothing slow is imported here, to keep `--help` fast."""

import json
import os
import re
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from curvecast.core.errors import InvalidInput
from curvecast.metrics.metric import Metric
from curvecast.tabular.options import ColumnKind, ReadOptions
from curvecast.tabular.task import Task

Callback = Callable[..., None]
Decorator = Callable[[Callback], Callback]

INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, readable=False, path_type=Path)
DIRECTORY = click.Path(file_okay=False, path_type=Path)
_OPTION_NAMES = (
    *ReadOptions.model_fields,
    *("cores", "memory", "metric", "seed", "params", "out", "splits", "run_limit", "learner"),
    *("method", "folds", "hidden_share", "target_score", "recipe", "learn", "keep"),
    *("other_cores", "beside_other_work", "max_trials", "pilot_time", "interval"),
)
_FLAGS = {name: f"--{name.replace('_', '-')}" for name in _OPTION_NAMES}
_FLAGS |= {"kinds": "--kind", "time_limit": "--time", "learners": "--learner", "races": "--race"}


def replace_names_with_flags(message: str) -> str:
    """Replace each backticked Python or HTTP parameter name in `message` with its flag."""
    return re.sub(r"`(\w+)`", lambda match: _FLAGS.get(match[1], match[0]), message)


def _parse_params(_context: click.Context, _option: click.Parameter, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise click.BadParameter("expected a JSON object, such as '{\"max_depth\": 6}'.")
    return value


def _parse_kinds(_context: click.Context, _option: click.Parameter, pairs: list[str]) -> object:
    if malformed := [pair for pair in pairs if "=" not in pair]:
        raise click.BadParameter(f"{malformed[0]!r} is not of the form COLUMN=KIND.")
    return dict(pair.rsplit("=", 1) for pair in pairs)


def _join_lists(_context: click.Context, _option: click.Parameter, lists: list[str]) -> object:
    return ",".join(lists) if lists else None


def _resolve_cores(context: click.Context, _option: click.Parameter, cores: int | None) -> object:
    if context.resilient_parsing:
        return cores
    if cores is None:
        from curvecast.core.machine import count_usable_cores

        return count_usable_cores()
    for variable in ("POLARS_MAX_THREADS", "OMP_NUM_THREADS"):  # Read when their libraries load.
        os.environ.setdefault(variable, str(cores))
    return cores


def _check_plot(_context: click.Context, _option: click.Parameter, path: Path | None) -> object:
    if path is not None and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InvalidInput(f"--plot must end in .png, .svg or .pdf, but is {path.name!r}.")
    return path


def _complete_learner(_context: click.Context, _option: click.Parameter, prefix: str) -> list[str]:
    from curvecast.core.learner_specs import get_learner_specs

    return [name for name in get_learner_specs() if name.startswith(prefix)]


cores = click.option(
    "--cores",
    type=click.IntRange(min=1),
    callback=_resolve_cores,
    is_eager=True,
    help="Default: all that this process may use.",
)
memory = click.option("--memory", metavar="SIZE", help="Memory limit for training, such as 4G.")
pilot_time = click.option(
    "--pilot-time",
    metavar="TIME",
    help="Time for pilot runs on the table. 0 answers from the store alone. Default: 0.4s to 2s.",
)
metric = click.option(
    "--metric",
    type=click.Choice(list(map(str, Metric)), case_sensitive=False),
    metavar="NAME",
    help="Default: roc_auc for two classes, log_loss for more, and rmse for a number. "
    f"One of {', '.join(Metric)}.",
)
params = click.option(
    "--params", default="{}", callback=_parse_params, metavar="JSON", help="Hyper-parameters."
)
seed = click.option("--seed", type=int, default=0, help="Seeds the split and the learner.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
plot = click.option(
    "--plot", type=OUTPUT_FILE, callback=_check_plot, help="Also plot to a .png, .svg or .pdf file."
)


def add_learner(help_text: str, *names: str, multiple: bool = False) -> Decorator:
    """Add `--learner`, with shell completion. `names` are further declarations for click."""
    attributes: dict[str, Any] = {"multiple": multiple, "shell_complete": _complete_learner}
    return click.option("--learner", *names, metavar="NAME", help=help_text, **attributes)


def add_time_limit(default: str | None, description: str) -> Decorator:
    """Add `--time`, which the command receives as `time_limit`."""
    help_text = f"{description}, such as 90s, 5m or 2h."
    return click.option(
        "--time", "time_limit", default=default, show_default=True, metavar="TIME", help=help_text
    )


def add_read_options(*names: str) -> Decorator:
    """Add a flag for each `ReadOptions` field in `names` (default: all).

    The command receives them as one argument, `read_options`.
    """
    names = names or tuple(ReadOptions.model_fields)

    def decorate(command: Callback) -> Callback:
        @wraps(command)
        def run_command(**arguments: Any) -> None:
            fields = {name: value for name in names if (value := arguments.pop(name)) is not None}
            command(read_options=ReadOptions(**fields), **arguments)

        for name in reversed(names):
            _make_read_option(name)(run_command)
        return run_command

    return decorate


def _make_read_option(name: str) -> Decorator:
    help_text = replace_names_with_flags(ReadOptions.model_fields[name].description or "")
    attributes: dict[str, Any] = {}
    if name == "kinds":
        help_text += f" One of {', '.join(ColumnKind)}. Repeatable."
        attributes = {"multiple": True, "callback": _parse_kinds, "metavar": "COLUMN=KIND"}
    elif name == "missing_values":
        attributes = {"multiple": True, "callback": _join_lists, "metavar": "LIST"}
    elif name == "task":
        attributes = {"type": click.Choice(list(map(str, Task)), case_sensitive=False)}
    elif name == "positive_class":
        attributes = {"metavar": "LABEL"}
    elif name == "ignore":
        help_text += " Repeatable."
        attributes = {"multiple": True, "metavar": "COLUMN"}
    return click.option(_FLAGS[name], name, help=help_text, **attributes)
