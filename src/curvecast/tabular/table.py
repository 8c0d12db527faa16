"""A parsed table: typed columns, encoded labels, and the weights, groups and order of rows."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from curvecast.core.arrays import Array, Float32Array, FloatArray, Int32Array, IntArray
from curvecast.core.errors import InvalidInput
from curvecast.tabular.file_format import FileFormat
from curvecast.tabular.names import NameIndex
from curvecast.tabular.options import ColumnKind
from curvecast.tabular.task import Task


@dataclass(frozen=True)
class Column:
    """The metadata of one column. It is stored in encoder.json."""

    name: str
    kind: ColumnKind
    missing: int
    """The number of missing cells over all labelled rows of the file, sampled or not."""
    used: bool
    notation: str | None = field(default=None, compare=False)
    """The decimal mark or the date order that its text was parsed with."""
    unit: str = field(default="", compare=False)
    """The suffix of each number, such as kg."""
    declared: bool = False
    """Whether `kinds` set the kind, so that an unparsable cell is missing and not an error."""


@dataclass(frozen=True)
class CodedColumn:
    """A dictionary-encoded column: its distinct values and a code for each row."""

    codes: Int32Array
    """(n_rows,). 0 where the cell is missing, and i + 1 where it is values[i]."""
    values: Array
    """Sorted. Strings, or float64 for numbers and for dates (seconds since 1970, UTC)."""

    @classmethod
    def from_numbers(cls, numbers: FloatArray) -> CodedColumn:
        """Dictionary-encode `numbers`, in which NaN is missing."""
        present = ~np.isnan(numbers)
        values, inverse = np.unique(numbers[present], return_inverse=True)
        codes = np.zeros(len(numbers), np.int32)
        codes[present] = inverse + 1
        return cls(codes, values)

    def take(self, rows: Array) -> CodedColumn:
        """Return the selected `rows`, with all of the distinct values."""
        return CodedColumn(self.codes.take(rows), self.values)

    def to_numbers(self) -> FloatArray:
        """Return the (n_rows,) decoded values, with NaN where missing."""
        return np.append(np.nan, self.values)[self.codes]


@dataclass(frozen=True)
class Cells:
    """The values of the used columns. Each column is in either `numbers` or `coded`."""

    numbers: Float32Array
    """(n_rows, n_numeric), in column order. C order, so that each row is contiguous."""
    coded: dict[str, CodedColumn]
    """The other columns by name: strings, dates, and numbers that need float64 precision."""


@dataclass(frozen=True, eq=False)
class Table:
    """A labelled table, as `read_table` returns it."""

    columns: tuple[Column, ...]
    """Every column but the target."""
    cells: Cells
    target: str
    target_guessed: bool
    classes: tuple[str, ...]
    """The labels exactly as written. Of two, the positive class is second; more are sorted.

    Empty in regression, where `class_counts` and `labels` refer to quantile bins of `values`.
    """
    class_counts: tuple[int, ...]
    """The number of rows of each class in the file, sampled or not."""
    labels: Int32Array
    """(n_rows,), indices into `classes`."""
    total_rows: int
    """Rows in the full table; more than `file_rows` if the file is a sample of it."""
    weights: FloatArray | None = None
    groups: IntArray | None = None
    """(n_rows,). Group ids, from `group_by`, repeating ids and duplicates. None is divided."""
    order: Int32Array | None = None
    """(n_rows,). The rank by `order_by`; higher is later."""
    warnings: tuple[str, ...] = ()
    positive_class_guessed: bool = True
    file_format: FileFormat | None = None
    values: FloatArray | None = None
    """(n_rows,): the target of a regression."""
    target_column: Column | None = None
    """How `values` were parsed."""
    task_reason: str = ""

    @property
    def task(self) -> Task:
        return Task.CLASSIFICATION if self.values is None else Task.REGRESSION

    @property
    def n_classes(self) -> int:
        """The number of classes or, in regression, of quantile bins."""
        return len(self.class_counts)

    @property
    def n_outputs(self) -> int:
        """The width of a model's predictions."""
        return self.n_classes if self.values is None else 1

    @property
    def n_rows(self) -> int:
        """The number of rows in memory: fewer than `file_rows` if the file was sampled."""
        return len(self.labels)

    @property
    def file_rows(self) -> int:
        """The number of labelled rows in the file."""
        return sum(self.class_counts)

    @property
    def positive_class(self) -> str | None:
        return self.classes[1] if len(self.classes) == 2 else None

    @property
    def used_columns(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if column.used)

    @property
    def used_column_names(self) -> list[str]:
        return [column.name for column in self.used_columns]

    def take(self, rows: IntArray) -> Table:
        """Return the table that consists of only the `rows`. A class may then have none."""
        coded = {name: column.take(rows) for name, column in self.cells.coded.items()}
        labels, groups = self.labels[rows], self.groups
        return replace(
            self,
            cells=Cells(self.cells.numbers[rows], coded),
            class_counts=tuple(np.bincount(labels, minlength=self.n_classes).tolist()),
            labels=labels,
            total_rows=len(rows),
            weights=None if self.weights is None else self.weights[rows],
            groups=None if groups is None else np.unique(groups[rows], return_inverse=True)[1],
            order=None if self.order is None else self.order[rows],
            values=None if self.values is None else self.values[rows],
        )

    def fingerprint(self) -> str:
        """Return a SHA-256 of the content that learners and splits use, whatever the format."""
        coded = self.cells.coded.values()
        metadata = [
            [(column.name, column.kind) for column in self.used_columns],
            [column.values.tolist() for column in coded],
            [self.target, self.classes, self.class_counts],
            [array is None for array in (self.weights, self.groups, self.order)],
        ]
        digest = hashlib.sha256(json.dumps(metadata).encode())
        arrays = [
            self.cells.numbers,
            self.labels,
            self.weights,
            self.groups,
            self.order,
            self.values,
        ]
        for array in arrays + [column.codes for column in coded]:
            if array is not None:
                digest.update(np.ascontiguousarray(array).ravel().data)
        return digest.hexdigest()


def select_columns(table: Table, names: Iterable[str]) -> Table:
    """Return `table` with only the columns in `names` used. Groups and splits are unchanged."""
    used = table.used_column_names
    name_index = NameIndex(used)
    selected = {used[name_index.find(name, "columns", "usable column")] for name in names}
    if not selected:
        raise InvalidInput("`columns` is empty. Name at least one, or omit it to use all.")
    number_mask = [name in selected for name in used if name not in table.cells.coded]
    coded = {name: column for name, column in table.cells.coded.items() if name in selected}
    cells = Cells(table.cells.numbers.compress(number_mask, axis=1), coded)
    columns = tuple(replace(column, used=column.name in selected) for column in table.columns)
    return replace(table, columns=columns, cells=cells)
