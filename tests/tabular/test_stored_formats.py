"""Model files store encoder.json, and stored runs are keyed on fingerprints and splits.

The expected values are those of version 0.1.0.
"""

import json

import numpy as np
import polars as pl
import pytest

from curvecast.tabular.encoder import Encoder
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.read import read_table
from curvecast.tabular.split import make_fold_masks, split_folds, split_table
from tests.tabular.helpers import encode_new_rows, encode_table

ROWS = range(24)
FRAME = pl.DataFrame(
    {
        "mass": [f"{row},5 kg" for row in ROWS],
        "stamp": [1_700_000_000 + row % 7 for row in ROWS],
        "colour": [["red", "blue", "red", None][row % 4] for row in ROWS],
        "when": [f"{13 + row % 5}/1/2024" for row in ROWS],
        "note": [f"{'good' if row % 3 else 'bad'} stay {row}" for row in ROWS],
        "label": ["a" if row % 3 else "b" for row in ROWS],
    }
)
ENCODER_JSON = {
    "columns": [
        {
            "name": "mass",
            "kind": "number",
            "missing": 0,
            "used": True,
            "spelling": ",",
            "unit": "kg",
            "declared": False,
        },
        {
            "name": "stamp",
            "kind": "number",
            "missing": 0,
            "used": True,
            "spelling": None,
            "unit": "",
            "declared": False,
        },
        {
            "name": "colour",
            "kind": "nominal",
            "missing": 6,
            "used": True,
            "spelling": None,
            "unit": "",
            "declared": True,
        },
        {
            "name": "when",
            "kind": "date",
            "missing": 0,
            "used": True,
            "spelling": "dmy",
            "unit": "",
            "declared": False,
        },
        {
            "name": "note",
            "kind": "text",
            "missing": 0,
            "used": True,
            "spelling": None,
            "unit": "",
            "declared": False,
        },
    ],
    "recipes": {
        "stamp": {"origin": 1700000003.0, "recipe": "shifted"},
        "colour": {"levels": ["red", "blue"], "recipe": "levels"},
        "when": {"origin": 1705276800.0, "parts": ["day", "weekday"], "recipe": "calendar"},
        "note": {"words": ["bad", "good", "stay"], "recipe": "words"},
    },
    "target": "label",
    "classes": ["a", "b"],
    "version": 1,
}


def test_encoder_json_has_the_stored_keys():
    table = read_table(FRAME, ReadOptions(kinds={"colour": "nominal"}))
    encoder = Encoder.fit(table, np.arange(table.n_rows))
    stored = json.loads(encoder.to_json())
    assert list(stored) == [*ENCODER_JSON, "file_format", "profiles"]
    assert {key: stored[key] for key in ENCODER_JSON} == ENCODER_JSON
    assert stored["file_format"]["column_names"] == FRAME.columns
    assert stored["profiles"]["mass"] == {
        "missing_rate": 0,
        "unseen_rate": 0,
        "minimum": 0.5,
        "maximum": 23.5,
    }
    assert Encoder.from_json(encoder.to_json()) == encoder


def test_encoder_without_the_optional_keys_encodes_the_same():
    table = read_table(FRAME, ReadOptions(kinds={"colour": "nominal"}))
    features = encode_new_rows(FRAME, Encoder.from_json(json.dumps(ENCODER_JSON)))
    np.testing.assert_array_equal(features, encode_table(table))


@pytest.mark.parametrize(
    ("options", "fingerprint", "validation_rows", "test_rows", "first_fold_rows"),
    [
        ({}, "bcd3e4512c5d658b", [21, 5, 16, 9, 10], [12, 13, 2, 22, 3], [18, 7, 23, 4, 17, 15]),
        (
            {"group_by": "stamp"},
            "787ffaad7a6bf5fb",
            [13, 18, 11, 6, 20, 4],
            [16, 9, 2, 23],
            [10, 22, 1, 3, 8, 15, 17],
        ),
        (
            {"order_by": "when"},
            "da22d82a4e700b58",
            [3, 13, 23, 8, 18],
            [4, 9, 19, 14],
            [12, 2, 22, 7, 17],
        ),
        (
            {"weight": "mass"},
            "e35e0c781029ee1d",
            [21, 5, 16, 9, 10],
            [12, 13, 2, 22, 3],
            [18, 7, 23, 4, 17, 15],
        ),
    ],
)
def test_fingerprints_and_splits_are_stable(
    options, fingerprint, validation_rows, test_rows, first_fold_rows
):
    table = read_table(FRAME, ReadOptions(**options))
    split = split_table(table, 7, validation=0.2, test=0.2)
    assert table.fingerprint()[:16] == fingerprint
    assert split.validation.tolist() == validation_rows
    assert split.test.tolist() == test_rows
    if table.order is None:
        [mask, *_] = make_fold_masks(table, split.train, 3, 7)
        assert split.train[mask].tolist() == first_fold_rows
    else:
        split, [mask] = split_folds(table, 7, 3, test=0.4)
        assert sorted(split.train[mask]) == sorted(first_fold_rows)
