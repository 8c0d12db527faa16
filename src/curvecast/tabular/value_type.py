"""The type of a column in a typed table, to restore labels and kept columns from strings."""

from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING

import polars as pl

from curvecast.tabular.sources.source import Source

if TYPE_CHECKING:
    import pandas as pd

_NUMBER_TYPES = {
    str(dtype): dtype
    for dtype in (
        *(pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64),
        *(pl.Float32, pl.Float64),
    )
}


@dataclass(frozen=True)
class ValueType:
    """A column's type, in a form that JSON can store. The default is plain text."""

    dtype: str = "String"
    """The name of a Polars type. For a categorical, it is the type of its categories."""
    time_zone: str | None = None
    categories: tuple[str, ...] | None = None
    """None unless the column is categorical. Empty if it does not declare its categories."""
    is_ordered: bool = False

    def restore(self, texts: pl.Series) -> pl.Series:
        """Return `texts` as `dtype`, or unchanged if some have no value of that type."""
        values = self._parse(texts)
        return values if values.null_count() == texts.null_count() else texts

    def to_pandas(self, texts: pl.Series) -> pd.Series:
        """Like `restore`, as a pandas series that is categorical if the column was."""
        import pandas as pd

        values = self.restore(texts)
        series = values.to_pandas()
        if values.has_nulls() and (values.dtype.is_integer() or values.dtype == pl.Boolean):
            series = pd.Series(pd.array(values.to_list()), name=texts.name)  # Nullable, not float.
        if self.categories is None:
            return series
        categories = self.restore(pl.Series(self.categories, dtype=pl.String)).to_list()
        is_declared = series.dropna().isin(categories).all()
        dtype = pd.CategoricalDtype(categories if is_declared else None, self.is_ordered)
        return series.astype(dtype)

    def _parse(self, texts: pl.Series) -> pl.Series:
        if self.dtype in _NUMBER_TYPES:
            return texts.cast(_NUMBER_TYPES[self.dtype], strict=False)
        match self.dtype:
            case "Boolean":
                booleans = {"false": False, "true": True}
                return texts.str.to_lowercase().replace_strict(booleans, default=None)
            case "Date":
                return texts.str.to_date("%Y-%m-%d", strict=False)
            case "Datetime":
                layout = "%Y-%m-%d %H:%M:%S%.f" + ("%#z" if self.time_zone else "")
                return texts.str.to_datetime(layout, time_zone=self.time_zone, strict=False)
            case "Time":
                return texts.str.to_time("%H:%M:%S%.f", strict=False)
            case "Duration":
                microseconds = texts.cast(pl.Float64, strict=False) * 1e6
                return microseconds.round().cast(pl.Int64).cast(pl.Duration("us"))
            case "Decimal":
                return pl.Series(texts.name, [text and Decimal(text) for text in texts])
            case _:
                return texts


def get_value_type(source: Source, index: int) -> ValueType:
    """Return the type of column `index` of `source`. It is text unless the format declares one."""
    if source.dtypes is None:
        return ValueType()
    dtype = source.dtypes[index]
    categories, is_ordered = source.categories.get(index, (None, False))
    time_zone = dtype.time_zone if isinstance(dtype, pl.Datetime) else None
    return ValueType(str(dtype.base_type()), time_zone, categories, is_ordered)
