"""A table trained in one format and predicted in another gives the same features, or a refusal."""

import datetime as dt
import io
from dataclasses import dataclass
from itertools import product

import numpy as np
import openpyxl
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from curvecast.core.errors import InvalidInput
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.read import read_table
from tests.tabular.helpers import encode_new_rows, encode_table, fit_encoder

N_ROWS = 40
START = dt.datetime(2023, 1, 1)
GENERATORS = {
    "ratio": lambda rng: rng.normal(size=N_ROWS).round(2),
    "thousandths": lambda rng: rng.integers(1000, 9000, N_ROWS) / 1000,
    "amount": lambda rng: rng.integers(100, 900_000, N_ROWS) / 100,
    "count": lambda rng: rng.integers(900, 1100, N_ROWS) * 3,
    "stamp": lambda rng: 1_700_000_000 + rng.integers(25, size=N_ROWS),
    "city": lambda rng: rng.choice(["Köln", "São Paulo", 'the "Bay", CA', "a;b"], N_ROWS),
    "code": lambda rng: rng.choice(["01", "02", "07", "10"], N_ROWS),
    "member": lambda rng: rng.random(N_ROWS) < 0.5,
    "day": lambda rng: [
        (START + dt.timedelta(int(n))).date() for n in rng.integers(700, size=N_ROWS)
    ],
    "seen": lambda rng: [
        START + dt.timedelta(minutes=int(n)) for n in rng.integers(10**6, size=N_ROWS)
    ],
    "note": lambda rng: [f"{rng.choice(['good', 'bad'])} stay number {n}" for n in range(N_ROWS)],
}


def generate_frame(rng):
    """Return five random columns, some with missing values, and a `label` at a random index."""
    columns = []
    for name in rng.choice(list(GENERATORS), 5, replace=False).tolist():
        cells = np.asarray(GENERATORS[name](rng), object).tolist()
        is_missing = rng.random(N_ROWS) < rng.choice([0, 0.1])
        columns.append(pl.Series(name, cells).set(pl.Series(is_missing), None))
    columns.insert(rng.integers(6), pl.Series("label", ["up", "down"] * (N_ROWS // 2)))
    return pl.DataFrame(columns)


@dataclass(frozen=True)
class Dialect:
    """One way to save delimited text."""

    separator: str = ","
    decimal: str = "."
    groups_digits: bool = False
    date_format: str = "%Y-%m-%d"
    encoding: str = "utf-8"
    booleans: tuple[str, str] = ("false", "true")
    missing: str = ""

    def __call__(self, frame):
        cells = [[self.format_cell(cell) for cell in row] for row in frame.rows()]
        strings = pl.DataFrame(cells, dict.fromkeys(frame.columns, pl.String), orient="row")
        text = strings.write_csv(separator=self.separator, null_value=self.missing)
        return text.encode(self.encoding)

    def format_cell(self, cell):
        match cell:
            case bool():
                return self.booleans[cell]
            case int() | float():
                text = f"{cell:,}" if self.groups_digits else str(cell)
                return text.translate(str.maketrans(",.", ".,")) if self.decimal == "," else text
            case dt.datetime():
                return cell.strftime(f"{self.date_format} %H:%M:%S")
            case dt.date():
                return cell.strftime(self.date_format)
        return cell


def save_binary(write):
    def save(frame):
        write(frame, content := io.BytesIO())
        return content.getvalue()

    return save


def write_workbook(frame, file):
    workbook = openpyxl.Workbook()
    for row in [frame.columns, *frame.rows()]:
        workbook.active.append(row)
    workbook.save(file)


def format_arff(frame):
    def format_cell(cell):
        is_number = type(cell) in (int, float)
        return "?" if cell is None else str(cell) if is_number else f"'{cell}'"

    lines = ["@relation table"]
    for name, dtype in frame.schema.items():
        lines.append(f"@attribute {name} {'numeric' if dtype.is_numeric() else 'string'}")
    lines += ["@data", *(",".join(map(format_cell, row)) for row in frame.rows())]
    return "\n".join(lines).encode()


FORMATS = {
    "csv": Dialect(),
    "german": Dialect(";", ",", True, "%d.%m.%Y", "cp1252", ("FALSE", "TRUE")),
    "american": Dialect(",", ".", True, "%m/%d/%Y", "utf-8-sig", ("False", "True"), "N/A"),
    "tsv": Dialect("\t", ",", False, "%d/%m/%y", "utf-16", missing="NA"),
    "xlsx": save_binary(write_workbook),
    "parquet": save_binary(pl.DataFrame.write_parquet),
    "feather": save_binary(pl.DataFrame.write_ipc),
    "arff": format_arff,
    "pandas": pl.DataFrame.to_pandas,
    "polars": lambda frame: frame,
    "records": pl.DataFrame.to_dicts,
}
AMBIGUOUS_FORMATS = {"german", "american", "tsv"}


@pytest.mark.parametrize("seed", range(len(FORMATS)))
def test_any_format_gives_the_training_features_or_names_a_remedy(seed, write_file):
    def save(format_name, frame):
        saved = FORMATS[format_name](frame)
        return write_file(saved) if isinstance(saved, bytes) else saved

    rng = np.random.default_rng(seed)
    frame, trained_format = generate_frame(rng), list(FORMATS)[seed % len(FORMATS)]
    table = read_table(save(trained_format, frame), ReadOptions(target="label"))
    encoder, expected = fit_encoder(table), encode_table(table)
    selections = [np.arange(N_ROWS), rng.integers(N_ROWS, size=1), rng.integers(N_ROWS, size=3)]
    refusals = []
    for format_name, rows in product(FORMATS, selections):
        pair = {trained_format, format_name}
        if len(rows) < N_ROWS and "american" in pair and len(pair & AMBIGUOUS_FORMATS) == 2:
            continue  # 05/07/2024 alone cannot prove the opposite of training's date order.
        new = frame[rows].select(rng.permutation(frame.drop("label").columns).tolist())
        try:
            features = encode_new_rows(save(format_name, new), encoder)
        except InvalidInput as error:
            refusals.append((format_name, len(rows), str(error)))
        else:
            assert_array_equal(features, expected[rows], f"{trained_format} to {format_name}")
    # Only a few rows, in another notation than training's, may be refused.
    for format_name, n_rows, message in refusals:
        assert format_name in AMBIGUOUS_FORMATS - {trained_format}, message
        assert n_rows < N_ROWS, message
        assert "`decimal`" in message or "`date_order`" in message
