"""The `curvecast` entry point, which maps errors to messages and exit codes."""

import signal
import sys
from functools import cache, partial
from importlib import import_module
from typing import Any

import click
from pydantic import ValidationError

from curvecast.cli.options import INPUT_FILE, OUTPUT_FILE, Callback, replace_names_with_flags
from curvecast.core.errors import InvalidInput, TrainingFailed
from curvecast.core.files import check_output_paths
from curvecast.core.processes import configure_garbage_collector
from curvecast.core.validation import format_validation_errors

EXIT_FAILURE, EXIT_INVALID_INPUT = 1, 2
# Each module has a `commands` group. `models` is first, so that `predict` imports no other.
_COMMAND_MODULES = ("models", "tables", "store", "service")


class LazyGroup(click.Group):
    """A group that imports command modules only until it finds the requested command."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        self._load_commands(until=cmd_name)
        return super().get_command(ctx, cmd_name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        self._load_commands()
        return super().list_commands(ctx)

    def _load_commands(self, until: str | None = None) -> None:
        for module in _COMMAND_MODULES:
            if until not in self.commands:
                self.commands.update(_import_commands(module))


@cache
def _import_commands(module: str) -> dict[str, click.Command]:
    """Return the commands of `module`, each of which checks its output paths before it runs."""
    commands = import_module(f"curvecast.cli.{module}").commands.commands
    for command in commands.values():
        command.callback = partial(_run_checked_command, command.callback, command.params)
    return commands


def _run_checked_command(
    callback: Callback, parameters: list[click.Parameter], /, **arguments: Any
) -> None:
    def select_paths(path_type: click.Path) -> list[Any]:
        paths = (arguments[str(p.name)] for p in parameters if p.type is path_type)
        return [path for path in paths if path is not None]

    check_output_paths(select_paths(OUTPUT_FILE), select_paths(INPUT_FILE))
    callback(**arguments)


@click.group(
    cls=LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="curvecast")
def curvecast() -> None:
    """Given this table, these cores and this much time, what should I train?

    \b
    curvecast example churn.csv
    curvecast recommend churn.csv --cores 2 --time 30s
    curvecast train churn.csv --time 30s --out churn.curvecast
    curvecast predict churn.curvecast churn.csv --out predictions.csv
    """


@curvecast.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def print_completion_script(shell: str) -> None:
    """Print the shell completion script.

    \b
    eval "$(curvecast completion bash)"
    """
    from click.shell_completion import shell_complete

    shell_complete(curvecast, {}, "curvecast", "_CURVECAST_COMPLETE", f"{shell}_source")


def main() -> None:
    """Run the command in `sys.argv`, and exit."""
    configure_garbage_collector()
    # Unlike the default action, unwinding the stack stops the ranks and removes their files.
    signal.signal(signal.SIGTERM, lambda signal_number, _frame: sys.exit(128 + signal_number))
    try:
        curvecast()
    except ValidationError as error:
        _exit_with_error(format_validation_errors(error.errors()), EXIT_INVALID_INPUT)
    except InvalidInput as error:
        _exit_with_error(str(error), EXIT_INVALID_INPUT)
    except MemoryError:
        _exit_with_error("The process ran out of memory.", EXIT_FAILURE)
    except (TrainingFailed, OSError) as error:
        _exit_with_error(str(error), EXIT_FAILURE)
    except SystemExit, KeyboardInterrupt:
        raise
    except BaseException as error:  # A panic in a Rust library is not an `Exception`.
        if sys.flags.dev_mode:
            raise
        summary = str(error).strip().partition("\n")[0]
        hint = "Set PYTHONDEVMODE=1 for the traceback."
        _exit_with_error(f"Unexpected {type(error).__name__}: {summary}\n{hint}", EXIT_FAILURE)


def _exit_with_error(message: str, exit_code: int) -> None:
    click.echo(f"Error: {replace_names_with_flags(message)}", err=True)
    sys.exit(exit_code)
