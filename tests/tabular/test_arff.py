"""ARFF files as Weka, OpenML and R write them."""

from datetime import datetime

import pytest

from curvecast.core.errors import InvalidInput
from curvecast.core.limits import Limits
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.sources.formats import open_source
from tests.tabular.helpers import encode_new_rows, fit_encoder, get_kinds, has_warning

HEADER = "@relation r\n@attribute x numeric\n@attribute c {red,blue}\n@attribute y {a,b}\n@data\n"
ROWS = "1.5,red,a\n0,blue,b\n3,red,b\n?,blue,a\n"
SPARSE_ROWS = "{0 1.5}\n{1 blue, 2 b}\n{ 0 3,2 'b' }\n{0 ?,1 blue}\n"
CLEAN = HEADER + ROWS


def make_arff(declaration, values):
    rows = "".join(f"{value},{'ab'[n % 2]}\n" for n, value in enumerate(values))
    return f"@relation r\n@attribute x {declaration}\n@attribute y {{a,b}}\n@data\n{rows}"


@pytest.fixture
def read_values(write_file):
    def read_values(declaration, values):
        source = open_source(write_file(make_arff(declaration, values)), ReadOptions(), Limits())
        return next(source.iter_batches(set())).to_series(0).to_list()

    return read_values


@pytest.mark.parametrize(
    "content",
    [
        '% Title\n% A 3" pipe\n' + CLEAN,
        "% A long description\n" * 5000 + CLEAN + "%\n% End\n",
        CLEAN.replace("\n", " % it's a comment, {1}\n"),
        CLEAN.replace("numeric", "integer [0, 16]"),
        CLEAN.replace("numeric", "REAL[0.0,3.0]").replace("c {", "c{"),
        CLEAN.replace("@attribute ", "\t@Attribute\t").replace("@data", "@DATA"),
        CLEAN.replace("@relation r", "@RELATION a name with spaces"),
        CLEAN.replace("red", "'red'").replace("blue", '"blue"').replace(" x ", " 'x' "),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " ").replace("\n", "\r\n"),
        CLEAN.replace(",", " , "),
        HEADER + ROWS.replace("\n", ",\n"),
        HEADER + ROWS.replace("?", "").replace("3", "'3'"),
        HEADER + SPARSE_ROWS,
    ],
    ids=range(14),
)
def test_syntax_variants_give_the_clean_table(read, content):
    table = read(content)
    assert table.fingerprint() == read("x,c,y\n" + ROWS).fingerprint()


@pytest.mark.parametrize("rows", [ROWS, SPARSE_ROWS])
def test_instance_weights_weigh_the_rows(read, write_file, rows):
    suffixes = [",{2}", "", ", {0.5} % Comment", " {3}"]
    content = HEADER + "\n".join(map(str.__add__, rows.splitlines(), suffixes, strict=True))
    table = read(content)
    assert table.weights.tolist() == [2, 1, 0.5, 3]
    assert (table.target, list(table.used_column_names)) == ("y", ["x", "c"])
    assert read(content, ignore=("{weight}",)).fingerprint() == read(CLEAN).fingerprint()
    encoder = fit_encoder(table)
    assert len(encode_new_rows(write_file(CLEAN), encoder)) == 4


def test_escapes_and_special_characters_are_values(read_values):
    tokens = [r"'it\'s'", r'"a \"b\", c"', r"'1\%\n\\'", "'{3}'", "50%", "O'Hare", r"'\u00e9'", "?"]
    expected = ["it's", 'a "b", c', "1%\n\\", "{3}", "50%", "O'Hare", "é", None]
    assert read_values("string", tokens) == expected


@pytest.mark.parametrize("levels", [["0.5", "1.5", "2.5"], ["EU", "NA", "null"]])
def test_declared_levels_stay_levels(read, levels):
    table = read(make_arff("{" + ",".join(levels) + "}", [*levels, "?"] * 3))
    assert get_kinds(table) == {"x": "nominal"}
    assert table.cells.coded["x"].values.tolist() == levels
    assert table.columns[0].missing == 3


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        ("dd/MM/yyyy", "01/02/2024", datetime(2024, 2, 1)),
        ("MM/dd/yy", "01/02/24", datetime(2024, 1, 2)),
        ("yyyyMM", "202402", datetime(2024, 2, 1)),
        ("yyyy-MM-dd hh:mm:ss", "2024-02-01 17:05:00", datetime(2024, 2, 1, 17, 5)),
        ("d MMM yyyy h:mm a", "1 Feb 2024 5:05 PM", datetime(2024, 2, 1, 17, 5)),
        ("yyyy-MM-dd'T'HH:mmZ", "2024-02-01T17:05+0100", datetime(2024, 2, 1, 16, 5)),
        ("yyyy-MM-dd HH:mm Z", "2024-02-01 17:05 UTC", datetime(2024, 2, 1, 17, 5)),
        ("HH:mm", "17:05", datetime(1970, 1, 1, 17, 5)),
        ("yyyy-mm-dd", "2024-02-01", "2024-02-01"),
    ],
)
def test_dates_follow_the_declared_format(read_values, pattern, text, expected):
    assert read_values(f'date "{pattern}"', [f"'{text}'", "?"]) == [expected, None]


def test_numeric_labels_and_long_integers_stay_as_written(read, read_values):
    assert read(make_arff("integer", [1, 2, 2, 1]), target="x").classes == ("1", "2")
    assert len(set(read_values("numeric", [10**17 + 1, 10**17 + 2]))) == 2


def test_a_relational_attribute_is_one_column(read):
    declaration = "relational\n@attribute f1 real\n@attribute f2 real\n@end x"
    table = read(make_arff(declaration, [r'"1,2\n3,4"', "'5,6'"] * 2))
    assert table.cells.coded["x"].values.tolist() == ["1,2\n3,4", "5,6"]
    assert has_warning(table, "Relational attribute 'x'")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "high,red,a\n", "line 10 has 'high' for 'x', which is not a number"),
        (CLEAN + "1,green,a\n", "line 10 has 'green' for 'c'"),
        (CLEAN + "1,red\n", "line 10 has 2 values for 3 attributes"),
        (CLEAN + "{3 a}\n", "line 10 is not a sparse row"),
        (CLEAN + "{-1 a}\n", "line 10 is not a sparse row"),
        (CLEAN + "{0 1\n", "line 10 is not a sparse row"),
        (CLEAN + "{\n", "line 10 is not a sparse row"),
        (CLEAN.replace("numeric", "complex"), "line 2 declares 'x' with no valid type"),
        (CLEAN.replace("@data", ""), "no @data line"),
        (HEADER, "no rows"),
        (make_arff("date yyyy-MM-dd", ["2024-13-01"]), "line 5 has '2024-13-01'"),
    ],
    ids=range(11),
)
def test_a_malformed_file_names_its_cause(read, content, message):
    with pytest.raises(InvalidInput, match=message):
        read(content)
