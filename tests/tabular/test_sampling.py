import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from curvecast.tabular.sampling import SAMPLE_ROWS, reweight_sample
from curvecast.tabular.sources import text
from tests.tabular.helpers import get_kinds, make_csv

N_ROWS = 90_000


@pytest.fixture(scope="module")
def sorted_frame():
    rng = np.random.default_rng(0)
    rows = np.arange(N_ROWS)
    return pl.DataFrame(
        {
            "row": rows,
            "x": pl.Series(rng.normal(size=N_ROWS)).scatter(rows[::9], None),
            "once": rows == 777,
            "user": pl.Series(rng.integers(N_ROWS // 2, size=N_ROWS)).cast(pl.String) + "u",
            "y": ["first"] + ["a"] * (N_ROWS - 30_003) + ["b"] * 30_000 + ["last"] * 2,
        }
    )


def test_a_sample_has_every_class_and_exact_counts(read, sorted_frame):
    table = read(sorted_frame, sample=True, total_rows=10**7)
    assert SAMPLE_ROWS <= table.n_rows <= SAMPLE_ROWS + 3
    assert table.class_counts == (N_ROWS - 30_003, 30_000, 1, 2)
    assert table.file_rows == N_ROWS
    assert table.total_rows == 10**7
    assert np.bincount(table.labels)[2:].tolist() == [1, 2]
    assert np.mean(table.labels == 1) == pytest.approx(1 / 3, abs=0.01)
    assert table.columns == read(sorted_frame).columns
    assert list(get_kinds(table).values()) == ["identifier", "number", "boolean", "nominal"]
    assert table.columns[1].missing == N_ROWS // 9


def test_a_sample_has_every_row_of_a_rare_class_and_weights_restore_the_balance(read):
    labels = np.arange(300_000) % 500 == 0
    table = read(pl.DataFrame({"x": np.sin(np.arange(300_000)), "y": labels}), sample=True)
    assert table.labels.sum() == 600
    assert np.average(table.labels, weights=reweight_sample(table).weights) == pytest.approx(0.002)


def test_a_sample_does_not_depend_on_format_or_batches(read, sorted_frame, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 100_000)
    content = sorted_frame.write_csv(separator=";", decimal_comma=True, null_value="NA")
    assert read(content, sample=True).fingerprint() == read(sorted_frame, sample=True).fingerprint()


def test_a_sample_of_a_small_table_has_every_row(read):
    content = make_csv(x=[3, 1, 4, 1, 5, 9])
    assert_array_equal(read(content, sample=True).cells.numbers[:, 0], [3, 1, 4, 1, 5, 9])


def test_fingerprint_depends_on_content_and_roles(read):
    content = make_csv(x=[3, 1, 4, 1], g=[1, 1, 2, 2])
    tables = [read(content), read(content.replace("4", "5")), read(content.replace("b", "c"))]
    tables += [read(content, **{role: "g"}) for role in ("group_by", "order_by", "weight")]
    assert len({table.fingerprint() for table in tables}) == len(tables)
    assert tables[0].fingerprint()[:16] == "9478dac2a9446218"  # Stored curves are keyed on it.
