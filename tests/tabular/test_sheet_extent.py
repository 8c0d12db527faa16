import openpyxl
import pytest

from curvecast.core.errors import TooLarge
from curvecast.tabular.read import read_table


@pytest.fixture
def workbook():
    workbook = openpyxl.Workbook()
    for row in [("x", "label"), *((i * 0.37 % 1, "ab"[i % 2]) for i in range(30))]:
        workbook.active.append(row)
    return workbook


def test_a_value_in_the_last_cell_of_a_sheet_is_rejected(workbook, tmp_path):
    workbook.active["XFD1048576"] = "oops"
    workbook.save(tmp_path / "book.xlsx")
    with pytest.raises(TooLarge, match="column XFD and row 1,048,576"):
        read_table(tmp_path / "book.xlsx")


def test_formatting_in_the_last_cell_of_a_sheet_is_ignored(workbook, tmp_path):
    workbook.active["XFD1048576"].number_format = "0.00"
    workbook.save(tmp_path / "book.xlsx")
    assert read_table(tmp_path / "book.xlsx").n_rows == 30
