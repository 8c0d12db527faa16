import numpy as np
import polars as pl
import pytest

from curvecast.core.errors import InvalidInput


def make_csv_with_labels(common, rare):
    labels = [common] * 30 + [rare] * 10
    return pl.DataFrame({"x": np.linspace(0, 1, 40), "y": labels}).write_csv()


@pytest.mark.parametrize(
    ("common", "rare", "expected"),
    [
        ("1", "0", "1"),
        ("1.0", "0.0", "1.0"),
        ("+1", "-1", "+1"),
        ("-1", "+1", "+1"),
        ("1", "-1", "1"),
        ("TRUE", "FALSE", "TRUE"),
        ("Yes", "no", "Yes"),
        ("Y", "N", "Y"),
        ("legit", "fraud", "fraud"),
        ("active", "churned", "churned"),
        ("2", "1", "1"),
        ("1", "2", "2"),
        ("yes", "maybe", "maybe"),
    ],
)
def test_the_positive_class_is_the_affirmative_or_else_the_rarer_one(read, common, rare, expected):
    table = read(make_csv_with_labels(common, rare))
    assert table.positive_class == expected
    assert [table.classes[label] for label in table.labels] == [common] * 30 + [rare] * 10
    assert dict(zip(table.classes, table.class_counts, strict=True)) == {common: 30, rare: 10}


@pytest.mark.parametrize(("labels", "option"), [(("legit", "fraud"), "Legit"), (("0", "1"), "0.0")])
def test_the_option_sets_the_positive_class(read, labels, option):
    assert read(make_csv_with_labels(*labels), positive_class=option).positive_class == labels[0]


def test_an_impossible_positive_class_is_rejected(read):
    with pytest.raises(InvalidInput, match=r"'spam'.*'fraud', 'legit'"):
        read(make_csv_with_labels("legit", "fraud"), positive_class="spam")
    with pytest.raises(InvalidInput, match="needs two classes"):
        read(make_csv_with_labels("a", "b") + "2,c\n", positive_class="a")
