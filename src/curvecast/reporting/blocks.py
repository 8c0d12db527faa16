"""Format-independent building blocks of a report, and their rendering as plain text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Grid:
    """A table with one header per column."""

    headers: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class ShellCommand:
    text: str


@dataclass(frozen=True)
class Note:
    """A warning. The command line prints it to standard error."""

    text: str


Block = str | Grid | ShellCommand | Note


def render_text(blocks: Iterable[Block], width: int = 1000, bold: bool = False) -> str:
    """Render `blocks`, with tables at most `width` characters wide and optional `bold` headers."""
    # Imported here because rich is slow to load, and `--json` and `--help` do not need it.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(width=width, force_terminal=bold, force_jupyter=False, highlight=False)
    with console.capture() as captured:
        for block in blocks:
            if isinstance(block, Grid):
                table = Table(box=None, pad_edge=False, header_style="bold")
                for header in block.headers:
                    table.add_column(Text(escape_controls(header)), overflow="fold")
                for row in block.rows:
                    table.add_row(*(Text(escape_controls(str(cell))) for cell in row))
                console.print(table)
            else:
                console.print(Text(escape_controls(_format_line(block))), soft_wrap=True)
    return "\n".join(map(str.rstrip, captured.get().splitlines()))


def escape_controls(text: str) -> str:
    """Escape control characters in `text`, so that input cannot inject terminal sequences."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _format_line(block: str | ShellCommand | Note) -> str:
    if isinstance(block, str):
        return block
    return f"  {block.text}" if isinstance(block, ShellCommand) else f"Note: {block.text}"
