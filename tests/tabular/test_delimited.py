"""Quotes, repeated headers and R's dialects: no row is merged or split, and no value changes."""

import csv
import io

import numpy as np
import openpyxl
import pytest

from curvecast.core.errors import InvalidInput
from curvecast.core.limits import Limits
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.sources.formats import open_source
from curvecast.tabular.sources.source import FormatDefaults
from tests.tabular.helpers import get_kinds, has_warning

ROWS = "".join(f"{n * 7 % 11}.5,{'rgb'[n % 3]},{'ab'[n % 2]}\n" for n in range(12))
CLEAN = "x,colour,y\n" + ROWS


@pytest.fixture
def read_rows(write_file):
    """A function that returns the column names and then each row of `content`, as strings."""

    def read_rows(content, **defaults):
        path = write_file(content)
        source = open_source(path, ReadOptions(), Limits(), FormatDefaults(**defaults))
        batches = source.iter_batches(set(range(len(source.names))))
        rows = (row for batch in batches for row in batch.fill_null("").iter_rows())
        return [list(source.names), *map(list, rows)]

    return read_rows


def make_rows(items, item_index=1):
    """Return a header and rows with an `item` column that has the values in `items` by row."""
    rows = [["size", "y"], *([str(n % 50), "ab"[n % 3 % 2]] for n in range(900))]
    for number, row in enumerate(rows):
        row.insert(item_index, items.get(number, "hose") if number else "item")
    return rows


def join_rows(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("item_index", range(3))
@pytest.mark.parametrize(
    "items",
    [
        {10: '"big pipe', 51: 'pipe 12"'},
        {700: '"big pipe', 701: 'pipe 12"'},
        {1: '"big pipe', 900: 'pipe 12"'},
        dict.fromkeys(range(20, 900, 20), '"big pipe'),
        dict.fromkeys(range(300, 304), '"'),
        dict.fromkeys(range(1, 900, 7), '"Big" pipe'),
        dict.fromkeys(range(1, 900, 7), '3" by 5"'),
    ],
)
def test_stray_quotes_are_characters(read_rows, small_blocks, separator, item_index, items):
    rows = make_rows(items, item_index)
    assert read_rows(join_rows(rows, separator)) == rows


def test_stray_quotes_are_reported_and_merge_no_rows_in_one_block(read):
    table = read(join_rows(make_rows({410: '"big pipe', 451: 'pipe 12"'})))
    assert table.n_rows == 900
    assert has_warning(table, "in 1 of the rows, the first on line 411")


def test_stray_quotes_in_different_columns_and_beside_quoted_cells(read_rows):
    content = 'a,b,y\n1,"p,q\n2,r,s"\n3,"t, u",q\n4,"v,"w, x"\n5,z,s\n'
    assert read_rows(content)[1:5] == [
        ["1", '"p', "q"],
        ["2", "r", 's"'],
        ["3", "t, u", "q"],
        ["4", '"v', "w, x"],
    ]


@pytest.mark.parametrize("value", ['say "hi"', '5"', 'a", b', '"x", "y"', 'one "1"\ntwo'])
@pytest.mark.parametrize("escape", ['""', r"\""])
def test_escaped_quotes_are_unescaped(read_rows, value, escape):
    numbers = range(3, 900, 40)
    quoted = '"' + value.replace('"', escape) + '"'
    content = join_rows(make_rows(dict.fromkeys(numbers, quoted)))
    assert read_rows(content) == make_rows(dict.fromkeys(numbers, value))


@pytest.mark.parametrize(
    ("field", "value"),
    [('"C:\\tmp\\"', "C:\\tmp\\"), ('"a "b" c, d"', 'a "b" c, d'), ('"a,\nb"  ', "a,\nb")],
)
def test_irregular_quoted_fields_keep_their_text(read_rows, field, value):
    assert read_rows(join_rows(make_rows({5: field, 9: 'x"'}))) == make_rows({5: value, 9: 'x"'})


@pytest.mark.parametrize("seed", range(12))
def test_quoted_multiline_cells_round_trip(read_rows, small_blocks, seed):
    rng = np.random.default_rng(seed)
    lines = ["Flat 2", "12, High St", "Dear Ann,", "", 'She said "no", twice', "one, two, three"]
    items = {n: "\n".join(["Note", *rng.choice(lines, n % 4), "end, bye"]) for n in range(900)}
    rows = [row[seed % 2 :] for row in make_rows(items, 1 + seed % 4 // 2)]
    csv.writer(content := io.StringIO()).writerows(rows)
    assert read_rows(content.getvalue()) == rows


@pytest.mark.parametrize(
    "second_part",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        '"x","colour","y"\r\n' + ROWS,
        "\nX, Colour, Y\n" + ROWS,
        "".join(f"x,colour,y\n{row}\n" for row in ROWS.split()),
    ],
)
@pytest.mark.parametrize("n_repeats", [1, 40])
def test_repeated_headers_are_dropped(read, small_blocks, second_part, n_repeats):
    table = read(CLEAN + ROWS * n_repeats + second_part)
    assert table.fingerprint() == read(CLEAN + ROWS * (n_repeats + 1)).fingerprint()


def test_repeated_titles_and_headers_of_years_are_dropped(read):
    assert read(f"North region\n{CLEAN}\nSouth region\n{CLEAN}").class_counts == (12, 12)
    assert read(("2019,2020,y\n" + "5,7,a\n6,1,b\n" * 9) * 2).class_counts == (18, 18)


def test_a_repeated_header_in_a_sheet_is_dropped(read):
    workbook, content = openpyxl.Workbook(), io.BytesIO()
    for row in [("x", "y"), *((n / 2, "ab"[n % 2]) for n in range(6))] * 2:
        workbook.active.append(row)
    workbook.save(content)
    assert read(content.getvalue()).class_counts == (6, 6)


def test_a_header_repeated_in_another_order_is_rejected(read):
    with pytest.raises(InvalidInput, match="another order: 'z', 'x', 'y'"):
        read("x,z,y\n" + "1,5,a\n2,7,b\n" * 200 + "z,x,y\n5,1,a\n")


def test_a_row_that_equals_a_header_of_numbers_is_data(read):
    assert read("0,1,2\n" + "0,1,2\n5,7,0\n" * 3).n_rows == 6


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ('"x" "colour" "y"', '"{n}" {x}.5 "{colour}" "{y}"'),
        ('"x" "colour" "y"', '"{n}" {x},5 "{colour}" "{y}"'),
        ("x colour y", "{n} {x}.5 {colour} {y}"),
        ('"x"\t"colour"\t"y"', '"{n}"\t{x}.5\t"{colour}"\t"{y}"'),
        ('"";"x";"colour";"y"', '"{n}";{x},5;"{colour}";"{y}"'),
    ],
)
def test_r_dialects_give_the_clean_table(read, header, row):
    cells = (line.replace(".5", "").split(",") for line in ROWS.split())
    lines = [row.format(n=n, x=x, colour=c, y=y) for n, (x, c, y) in enumerate(cells, 1)]
    table = read("\n".join([header, *lines]))
    assert (table.cells.numbers == read(CLEAN).cells.numbers).all()
    assert get_kinds(table).items() >= {"x": "number", "colour": "nominal"}.items()


def test_one_row_from_r_keeps_its_commas_and_quotes(read_rows):
    content = '"x" "full name"\n"7" NA "Doe, \\"J\\""\n'
    assert read_rows(content) == [["", "x", "full name"], ["7", "NA", 'Doe, "J"']]


@pytest.mark.parametrize("n_zeros", [1, 300])
def test_long_integers_stay_distinct(read, n_zeros):
    values = [0] * n_zeros + [-(10**17) - 1, -(10**17) - 2]
    table = read("x,y\n" + "".join(f"{x},{'ab'[n % 2]}\n" for n, x in enumerate(values)))
    assert len(table.cells.coded["x"].values) == 3


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("red,left\n", [["column_1", "column_2"], ["red", "left"]]),
        (",,5\n1,2,3\n", [["column_1", "column_2", "column_3"], ["", "", "5"], ["1", "2", "3"]]),
        ("p,q\n1,2\n", [["p", "q"], ["1", "2"]]),
    ],
)
def test_a_default_of_no_header_yields_only_to_evidence(read_rows, content, expected):
    names = ("column_1", "column_2", "column_3")
    assert read_rows(content, names=names, has_header=False) == expected


def test_default_names_identify_a_header_of_numbers(read_rows):
    assert read_rows("2019,2020\n5,7\n", names=("2019", "2020", "y"))[0] == ["2019", "2020"]


def test_one_column_is_not_split(read_rows):
    defaults = {"names": ("column_1", "column_2"), "has_header": False, "separator": ";"}
    assert read_rows("1,5\n2,5\n", **defaults)[1:] == [["1,5"], ["2,5"]]
    assert read_rows("New York\n", **defaults)[1:] == [["New York"]]
    assert read_rows("x\n1,5\n2,5\n", names=("x", "y")) == [["x"], ["1,5"], ["2,5"]]


@pytest.mark.parametrize("encoding", ["cp1251", "utf-8", "utf-16"])
def test_a_default_encoding_yields_to_unicode(read_rows, encoding):
    content = "город,x\nОмск,1\n".encode(encoding)  # noqa: RUF001
    assert read_rows(content, encoding="cp1251")[0] == ["город", "x"]
