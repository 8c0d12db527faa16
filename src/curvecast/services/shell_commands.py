"""Shell commands and Slurm scripts that train a given model. User input is quoted."""

import json
import math
import shlex
from typing import Any

from curvecast.schemas.forecasts import PlanOption
from curvecast.tabular.options import ReadOptions

# The file that was sent is only a sample, so the shell must be told where the table is.
_WHOLE_TABLE = '"${TABLE:?Set TABLE to the path of the whole table}"'


def format_train_command(
    file_name: str, options: ReadOptions, flags: dict[str, Any], is_sample: bool = False
) -> str:
    """Return the `curvecast train` command for `file_name`, or for the table that it samples.

    `flags` has the options by name. None omits an option, and True gives one without a value.
    """
    file = shlex.quote(f"./{file_name}" if file_name.startswith("-") else file_name)
    words = _format_read_flags(options)
    for name, value in (flags | {"out": "model.curvecast"}).items():
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)
        words += [] if value is None else [f"--{name}"] if value is True else [f"--{name}", text]
    return f"curvecast train {_WHOLE_TABLE if is_sample else file} {shlex.join(words)}"


def _format_read_flags(options: ReadOptions) -> list[str]:
    values = options.model_dump(mode="json", exclude_defaults=True, exclude={"total_rows"})
    kinds = [f"--kind={column}={kind}" for column, kind in values.pop("kinds", {}).items()]
    ignored = [f"--ignore={column}" for column in values.pop("ignore", ())]
    if "missing_values" in values:
        values["missing_values"] = options.format_missing_values()
    scalars = [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]
    return scalars + kinds + ignored


# Slurm kills a job at its limits, and a forecast can be too low.
_SLURM_MARGIN = 2
_INTERPRETER_MB = 500
# Slurm signals the shell too, and kills the rest of the job once the shell has exited.
_SLURM_TRAP = "trap : TERM  # Wait for curvecast to save its best model."


def format_slurm_script(option: PlanOption) -> str:
    """Return an sbatch script for the blend of `option`. Its directives have no user input."""
    minutes = math.ceil(_SLURM_MARGIN * option.time_limit / 60) + 1
    # Each core runs one trial.
    memory_mb = (
        option.cores * (_SLURM_MARGIN * option.memory_mb + _INTERPRETER_MB) + _INTERPRETER_MB
    )
    directives = ("--job-name=curvecast", "--nodes=1", f"--ntasks={option.cores}")
    limits = (f"--time={minutes}", f"--mem={memory_mb}M")
    header = ("#!/bin/sh", *(f"#SBATCH {flag}" for flag in directives + limits))
    return "\n".join((*header, _SLURM_TRAP, option.blend.code)) + "\n"
