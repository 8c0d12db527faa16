"""Printing: results go to standard output, and notes to standard error."""

import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

import click
from pydantic import BaseModel

from curvecast.cli.options import replace_names_with_flags
from curvecast.reporting.blocks import Block, Note, render_text


def show_result(result: BaseModel, as_json: bool, plot: Path | None) -> None:
    """Print `result`, and plot it to the path `plot`."""
    if as_json:
        print_result(result, as_json)
    else:
        from curvecast.reporting.text import build_blocks

        print_blocks(*build_blocks(result))
    save_plot(result, plot)


def save_plot(result: BaseModel, path: Path | None) -> None:
    """Plot `result` to `path`, unless that is None."""
    if path is not None:
        from curvecast.reporting.plots import plot_result

        plot_result(result).save(path)


def print_result(result: BaseModel, as_json: bool, blocks: Iterable[Block] = ()) -> None:
    """Print `result` as JSON if `as_json` is set, and otherwise print `blocks`."""
    if as_json:
        click.echo(result.model_dump_json(indent=2))
    else:
        print_blocks(*blocks)


def print_blocks(*blocks: Block) -> None:
    """Print `blocks`, with parameter names replaced by their flags."""
    body = [replace_names_with_flags(b) if isinstance(b, str) else b for b in blocks]
    if body := [block for block in body if not isinstance(block, Note)]:
        is_terminal = sys.stdout.isatty()
        width = shutil.get_terminal_size().columns if is_terminal else 1000
        click.echo(render_text(body, width, bold=is_terminal))
    for note in (Note(replace_names_with_flags(b.text)) for b in blocks if isinstance(b, Note)):
        click.secho(render_text([note]), err=True, fg="yellow")
