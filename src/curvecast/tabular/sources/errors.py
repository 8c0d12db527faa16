"""Context that errors about a source need, wherever they are raised."""

from collections.abc import Iterator
from contextlib import contextmanager

from curvecast.core.errors import InvalidInput
from curvecast.tabular.sources.source import Source


@contextmanager
def name_sheet_in_errors(source: Source | str) -> Iterator[None]:
    """Append the sheet of `source`, or the sheet named `source`, to any `InvalidInput`."""
    sheet = source if isinstance(source, str) else source.sheet
    try:
        yield
    except InvalidInput as error:
        if sheet is not None:
            error.args = (f"{error} Sheet {sheet!r} was read; set `sheet` to read another.",)
        raise
