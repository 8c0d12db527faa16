"""The decimal mark and date order of rows to predict: training's, unless a file disproves it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import compress, islice

import numpy as np

from curvecast.core.arrays import FloatArray
from curvecast.core.errors import InvalidInput
from curvecast.tabular.drift import get_plausible_range
from curvecast.tabular.encoder import Encoder
from curvecast.tabular.file_format import is_delimited
from curvecast.tabular.names import format_samples
from curvecast.tabular.options import ColumnKind, ReadOptions
from curvecast.tabular.sources.source import Source
from curvecast.tabular.table import Column
from curvecast.tabular.text_column import Parses, TextColumn

_MIN_PROOF_VALUES = 3
"""Fewer distinct values that contradict training's notation may be typing errors."""
_REMEDIES = {
    ColumnKind.NUMBER: "`decimal` to '.' if commas separate thousands, or to ',' otherwise",
    ColumnKind.DATE: "`date_order` to dmy or mdy",
}

Evidence = dict[str, set[str]]
"""For each notation, some values that are valid in no other."""


class NotationResolver:
    """Selects the notation of each number or date column of `source`, the same in every batch.

    `scan` yields those columns for every batch. If `is_records`, the rows are independent, so that
    none can prove a notation for another.
    """

    def __init__(
        self,
        source: Source,
        encoder: Encoder,
        options: ReadOptions,
        is_records: bool,
        scan: Callable[[], Iterator[tuple[Column, TextColumn]]],
    ) -> None:
        self._source, self._encoder, self._options = source, encoder, options
        self._is_records, self._scan = is_records, scan
        self._is_scanned = False
        self._evidence: dict[str, Evidence] = defaultdict(dict)
        self._resolved: dict[str, tuple[str, str]] = {}
        """By column name, the selected notation and the value that needed it."""
        has_separator = is_delimited(source) and len(source.names) > 1
        self._separator = source.separator if has_separator else None
        self._is_resaved = self._separator != encoder.file_format.separator

    def get_trained(self, column: Column) -> str | None:
        """Return training's notation of `column`, unless a new separator suggests the other."""
        trained = self._encoder.file_format
        if column.kind is ColumnKind.DATE:
            return column.notation or trained.date_order
        mark = column.notation or trained.decimal
        was_typed = trained.column_names and trained.separator is None
        is_unconventional = (mark, self._separator) in ((",", ","), (".", ";"))
        is_retained = not self._is_resaved or (was_typed and mark == ",")
        return None if is_unconventional and not is_retained else mark

    def needs_strings(self, column: Column) -> bool:
        """Return whether the source would parse the numbers of `column` with a doubtful mark."""
        if not is_delimited(self._source) or self._options.decimal:
            return False
        detected = self._source.decimal or "."
        return detected != (
            self.get_trained(column) or (detected if self._separator == ";" else ".")
        )

    def select_values(self, column: Column, texts: TextColumn, coerce: bool) -> FloatArray:
        """Return the parsed distinct values of `texts`, with NaN where no notation applies.

        With `coerce`, a stray value in another notation than training's is NaN, as in training.
        """
        parses = texts.get_parses(column.kind)
        if len(parses) == 1:
            return next(iter(parses.values()))
        self._add_evidence(column, texts)
        first, second = parses.values()
        trained, evidence = self.get_trained(column), self._evidence[column.name]
        if coerce and trained in evidence:
            return parses[trained]
        is_ambiguous = (first != second) & ~np.isnan(first) & ~np.isnan(second)
        examples = list(compress(texts.strings, is_ambiguous))
        if column.kind is ColumnKind.DATE and trained:  # Or a wrong order passes until the 13th.
            examples += [min(evidence[order]) for order in evidence if order != trained]
        if column.name in self._resolved:
            examples.append(self._resolved[column.name][1])
        if not examples:
            return np.where(np.isnan(first), second, first)
        example = max(examples, key=lambda text: "," in text)
        notation = self._resolve(column, example)
        if self._resolved.setdefault(column.name, (notation, example))[0] != notation:
            raise self._make_error(column, example, evidence)
        if column.kind is ColumnKind.NUMBER and notation not in evidence and self._is_resaved:
            self._check_magnitudes(column, texts, parses, notation)
        return np.where(np.isnan(parses[notation]), np.fmax(first, second), parses[notation])

    def _check_magnitudes(
        self, column: Column, texts: TextColumn, parses: Parses, mark: str
    ) -> None:
        """Raise `InvalidInput` for a number that is plausible only with the other decimal mark."""
        if (profile := self._encoder.profiles.get(column.name)) is None:
            return
        lower, upper = get_plausible_range(column, profile)
        is_plausible = {key: (lower <= x) & (x <= upper) for key, x in parses.items()}
        is_other = np.logical_or(*is_plausible.values()) & ~is_plausible[mark]
        if doubtful := list(compress(texts.strings, is_other & ~np.isnan(parses[mark]))):
            raise InvalidInput(
                f"Column {column.name!r} has {format_samples(doubtful)}, far outside the training "
                f"range if the decimal mark is {mark!r}. Set {_REMEDIES[column.kind]}."
            )

    def _resolve(self, column: Column, example: str) -> str:
        """Return the notation of `column`, in which the value `example` needs one."""
        default = trained = self.get_trained(column)
        is_plain = column.kind is ColumnKind.NUMBER and "," not in example
        if is_plain and self._separator != ";":
            default = trained or "."
        if self._is_records and is_plain and default == ".":
            return default
        evidence = self._find_evidence(column)
        if default and evidence.keys() <= {default}:
            return self._get_file_mark(column, evidence) or default
        if len(evidence) == 1:
            [(notation, values)] = evidence.items()
            if not trained or (len(values) >= _MIN_PROOF_VALUES and not self._is_records):
                return notation
        elif mark := self._get_file_mark(column, evidence):
            return mark
        raise self._make_error(column, example, evidence)

    def _get_file_mark(self, column: Column, evidence: Evidence) -> str | None:
        """Return the mark that other columns show, if `column` has no `evidence` of its own."""
        # With commas as separators, a cell such as "2,5" is as likely to be a list.
        is_usable = column.kind is ColumnKind.NUMBER and self._separator not in (None, ",")
        is_as_trained = self._source.decimal == self._encoder.file_format.decimal
        is_usable = is_usable and not (is_as_trained and column.notation)
        return self._source.decimal if is_usable and not evidence else None

    def _find_evidence(self, column: Column) -> Evidence:
        """Return the evidence of `column`, or else that of the columns that were written alike."""
        own = self._evidence[column.name]
        is_conclusive = self.get_trained(column) in own or any(
            len(values) >= _MIN_PROOF_VALUES for values in own.values()
        )
        if not (is_conclusive or self._is_scanned):
            self._is_scanned = True
            for scanned, texts in self._scan():
                self._add_evidence(scanned, texts)
        if own:
            return own
        merged: Evidence = defaultdict(set)
        for other in self._encoder.columns:
            if other.kind is column.kind and other.notation == column.notation:
                for notation, values in self._evidence.get(other.name, {}).items():
                    merged[notation] |= values
        return merged

    def _add_evidence(self, column: Column, texts: TextColumn) -> None:
        parses = texts.get_parses(column.kind) if texts.strings else {}
        if len(parses) < 2:
            return
        n_valid = sum(~np.isnan(values) * 1 for values in parses.values())
        for notation, values in parses.items():
            is_proof = (n_valid == 1) & ~np.isnan(values)
            if proofs := set(islice(compress(texts.strings, is_proof), _MIN_PROOF_VALUES)):
                self._evidence[column.name].setdefault(notation, set()).update(proofs)

    def _make_error(self, column: Column, example: str, evidence: Evidence) -> InvalidInput:
        trained = self.get_trained(column)
        problem = "which is ambiguous, and neither training nor another value resolves it"
        if contrary := [min(values) for key, values in evidence.items() if key != trained]:
            problem = f"whose notation is in doubt because of {format_samples(contrary)}"
            problem = "in another notation" if contrary == [example] else problem
        origin = f" In training, its notation was {trained!r}." if trained else ""
        return InvalidInput(
            f"Column {column.name!r} has {format_samples([example])}, {problem}.{origin} Write "
            f"the column in one notation, and set {_REMEDIES[column.kind]}."
        )
