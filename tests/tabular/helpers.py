import numpy as np

from curvecast.tabular.encoder import Encoder
from curvecast.tabular.new_rows import read_new_rows
from curvecast.tabular.options import ReadOptions


def make_csv(separator=",", **columns):
    """Return `columns` as CSV text, adding alternating labels as `y` unless it is given."""
    n_rows = len(next(iter(columns.values())))
    columns.setdefault("y", ["ab"[row % 2] for row in range(n_rows)])
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join(
        separator.join(_quote_cell(cell, separator) for cell in row) + "\n" for row in rows
    )


def _quote_cell(cell, separator):
    cell = "" if cell is None else str(cell)
    needs_quotes = any(character in cell for character in f'{separator}"\n')
    return '"' + cell.replace('"', '""') + '"' if needs_quotes else cell


def fit_encoder(table):
    return Encoder.fit(table, np.arange(table.n_rows))


def encode_table(table):
    return fit_encoder(table).transform(table, np.arange(table.n_rows))


def encode_new_rows(source, encoder, **options):
    return np.vstack(
        [batch.features for batch in read_new_rows(source, encoder, ReadOptions(**options))]
    )


def get_kinds(table):
    return {column.name: column.kind for column in table.columns}


def has_warning(table, phrase):
    return any(phrase in warning for warning in table.warnings)
