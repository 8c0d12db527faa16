"""The encoder is fitted on training rows, and applied unchanged to new rows."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from curvecast.core.errors import InvalidInput
from curvecast.tabular.encoder import Encoder
from curvecast.tabular.new_rows import read_new_rows
from curvecast.tabular.read import read_table
from curvecast.tabular.transforms import MAX_LEVELS
from tests.tabular.helpers import encode_new_rows, encode_table, fit_encoder, make_csv

NAN = np.nan


@pytest.fixture(scope="module")
def mixed_csv():
    rng, n = np.random.default_rng(0), 40
    return make_csv(
        a=rng.normal(size=n).round(2),
        sex=rng.choice(["F", "M", ""], n),
        b=rng.integers(9, size=n),
        c=rng.integers(9, size=n),
        when=[f"{day % 28 + 1}/{day % 5 + 1}/2024 {day % 24}:00" for day in range(n)],
        stamp=1_700_000_000 + rng.integers(30, size=n),
        note=[f"{'awful' if row % 2 else 'lovely'} stay number {row}" for row in range(n)],
        member=rng.choice(["yes", "no"], n),
    )


def test_levels_are_ordered_by_training_frequency(read):
    table = read(make_csv(x=range(7), colour=["red", "blue", "blue", None, "green", "red", "red"]))
    encoder = Encoder.fit(table, np.arange(4))
    assert encoder.levels.tolist() == [0, 2]
    assert_array_equal(encoder.transform(table, np.arange(7))[:, 1], [1, 0, 0, NAN, NAN, 1, 1])


def test_a_row_is_the_same_alone_or_in_a_batch(read, write_file, mixed_csv):
    table = read(mixed_csv)
    encoder, expected = Encoder.from_json(fit_encoder(table).to_json()), encode_table(table)
    assert encoder == fit_encoder(table)
    header, *lines = mixed_csv.splitlines()
    for row, line in enumerate(lines):
        assert_array_equal(
            encode_new_rows(write_file(f"{header}\n{line}\n"), encoder), expected[[row]]
        )
        assert_array_equal(encoder.transform(table, np.array([row])), expected[[row]])


def test_dates_text_and_large_numbers_keep_their_information(read, mixed_csv):
    table = read(mixed_csv)
    named = dict(zip(fit_encoder(table).feature_names, encode_table(table).T, strict=True))
    assert_array_equal(named["note (has awful)"], table.labels)
    calendar = [named[f"when ({part})"][1] for part in ("month", "day", "weekday", "hour")]
    assert calendar == [2, 2, 4, 1]
    stamps = pl.read_csv(mixed_csv.encode())["stamp"].to_numpy()
    assert_array_equal(np.diff(named["stamp"]), np.diff(stamps))


def test_transform_fills_a_mapped_file(read, mixed_csv, tmp_path):
    for table in (read(mixed_csv), read(make_csv(x=range(7)))):
        rows, encoder = np.array([5, 0, 5, 3]), fit_encoder(table)
        out = np.lib.format.open_memmap(tmp_path / "x", "w+", np.float32, (4, len(encoder.levels)))
        assert encoder.transform(table, rows, out) is out
        assert_array_equal(out, encode_table(table)[rows])
        assert encoder.transform(table, rows[:0]).shape == (0, len(encoder.levels))


def test_many_levels_stay_one_bounded_feature(read):
    users = pl.Series(np.arange(100_000) % 40_000).cast(pl.String) + "u"
    table = read(pl.DataFrame({"user": users, "y": np.arange(100_000) % 3}))
    assert fit_encoder(table).levels.tolist() == [MAX_LEVELS]
    assert np.nanmax(encode_table(table)) == MAX_LEVELS - 1


def test_a_wide_table_is_encoded_unchanged(read):
    numbers = np.random.default_rng(0).integers(2, size=(400, 10_001))
    assert_array_equal(encode_table(read(numbers)), numbers[:, :-1])


def test_columns_match_by_name(read, write_file):
    encoder = fit_encoder(read(make_csv(age=[1, 2, 3], Sex="FMM")))
    rows = encode_new_rows(write_file("extra,sex,age\n1,F,inf\n2,X,1e39\n\n,,\n3,M,7\n"), encoder)
    assert_array_equal(rows, [[NAN, 1], [NAN, NAN], [NAN, NAN], [7, 0]])
    with pytest.raises(InvalidInput, match="missing here: 'age'"):
        encode_new_rows(write_file("Sex,y\nF,a\n"), encoder)
    with pytest.raises(InvalidInput, match=r"'age' holds numbers.*'old'"):
        encode_new_rows(write_file("age,Sex\nold,F\n"), encoder)


def test_a_blank_line_in_a_one_column_file_is_a_row(read, write_file):
    assert_array_equal(
        encode_new_rows(write_file("x\n1\n\n2\n"), fit_encoder(read(make_csv(x=[1, 2])))),
        [[1], [NAN], [2]],
    )


def test_levels_match_equivalent_representations(read, write_file):
    frame = pl.DataFrame({"code": ["01", "02"], "on": [False, True], "n": [0, 1], "y": ["a", "b"]})
    encoder = fit_encoder(read(frame))
    expected = [[0, 0, 0], [1, 1, 1]]
    assert_array_equal(
        encode_new_rows(write_file("code,on,n\n1,FALSE,False\n2.0,1,True\n"), encoder), expected
    )
    assert_array_equal(
        encode_new_rows(frame.cast({"code": int, "on": float, "n": bool}), encoder), expected
    )
    distinct = fit_encoder(read(make_csv(code=["01", "1", "1"])))
    assert_array_equal(
        encode_new_rows(write_file("code\n1\n01\n1.0\n"), distinct)[:, 0], [0, 1, NAN]
    )


def test_notations_from_training_apply_to_new_rows(read, write_file):
    encoder = fit_encoder(read(make_csv(";", x=["0,5", "1.234,5"], z=[1, 2])))
    assert_array_equal(
        encode_new_rows(write_file("x;z\n1,234;1.000\n"), encoder), np.float32([[1.234, 1000]])
    )
    assert_array_equal(
        encode_new_rows(write_file("x,z\n1.234,1\n"), encoder), np.float32([[1.234, 1]])
    )
    dated = fit_encoder(read(make_csv(when=["25/1/2024", "3/2/2024"])))
    with pytest.raises(InvalidInput, match="'1/25/2024'"):
        encode_new_rows(write_file("when\n1/25/2024\n"), dated)


def test_unit_from_training_applies_to_new_rows(read, write_file):
    encoder = fit_encoder(read(make_csv(mass=[f"{n}.5 kg" for n in range(30)])))
    assert_array_equal(encode_new_rows(write_file("mass\n3 kg\n4\n"), encoder), [[3], [4]])
    with pytest.raises(InvalidInput, match="'3 lb'"):
        encode_new_rows(write_file("mass\n3 lb\n"), encoder)


def test_libsvm_rows_may_lack_the_last_columns(read, write_file):
    encoder = fit_encoder(read("1 1:1 3:2\n0 2:5\n"))
    assert_array_equal(encode_new_rows(write_file("0 1:4\n2:1\n"), encoder), [[4, 0, 0], [0, 1, 0]])


def test_batches_pass_through_keep_columns_verbatim(read, write_file, small_blocks):
    content = make_csv(id=[f"{row:05}" for row in range(2000)], x=np.arange(2000) % 13)
    batches = list(read_new_rows(write_file(content), fit_encoder(read(content)), keep=("ID", "x")))
    assert len(batches) > 1
    assert [cell for rows in batches for cell in rows.kept[0].cells][::1999] == [
        "00000",
        "01999",
    ]
    assert_array_equal(np.vstack([rows.features for rows in batches])[:, 0], np.arange(2000) % 13)


def test_rare_case_variants_are_merged_except_short_codes():
    def encode(**columns):
        table = read_table(pl.DataFrame(columns | {"label": ["x", "y"] * 20}))
        return Encoder.fit(table, np.arange(30)).transform(table, np.arange(40))

    plans = ["basic", "plus"] * 20
    variants = ["Basic", "ＰＬＵＳ", *plans[2:-1], "PLUS"]  # noqa: RUF001
    assert_array_equal(encode(plan=variants), encode(plan=plans))
    codes = encode(genotype=["Aa", "aa", *["AA"] * 38], vowel=["had", "hAd"] * 20)
    assert [len(np.unique(column)) for column in codes.T] == [3, 2]
