"""Vectorized parsing of numbers, missing values, durations and dates from strings."""

import re
from decimal import Decimal
from functools import lru_cache

import numpy as np
import polars as pl

from curvecast.tabular.options import DateOrder, DecimalMark, ReadOptions

FLOAT32_MAX = float(np.finfo(np.float32).max)
DECIMAL_MARKS: tuple[DecimalMark, ...] = (".", ",")
LEADING_ZERO = r"^0[0-9]+$"
"""A leading zero indicates a nominal code, such as a postcode, and not a quantity."""

_THOUSANDS = {".": ",", ",": r"\."}
"""The pattern of the thousands separator, by decimal mark."""
_CURRENCY = r"^(-?)\p{Sc}\s?|\s?\p{Sc}$"
_GROUP_SEPARATORS = "[ '\u2019\u00a0\u202f\u2009]"
"""Space, both apostrophes, and the no-break, narrow no-break and thin spaces."""

NA_VALUES = (
    *("", "?", "NA", "na", "N/A", "n/a", "N/a", "N.A.", "n.a.", "<NA>", r"\N"),
    *("NULL", "Null", "null", "(null)", "NaN", "nan", "NAN", "NaT", "#N/A", "#NA"),
    *("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"),
)
PLACEHOLDERS = (
    *("-", "--", "---", "\N{EN DASH}", "\N{EM DASH}", ".", ".."),
    *("None", "none", "NONE", "nil", "missing", "Missing", "unknown", "Unknown"),
)
"""Missing values in a numeric or date column, but ordinary levels in a nominal one."""
NUMERIC_NA = NA_VALUES + PLACEHOLDERS

DURATION_UNIT = "seconds"
_DURATION = (
    r"^(?:(?<days>-?[0-9]+) days?,? ?)?"
    r"(?:(?<sign>[+-])?(?<hour>[0-9]+):(?<minute>[0-5][0-9]):(?<second>[0-5][0-9](?:[.,][0-9]+)?))?$"
)
_EXACT_NUMBER = r"^-?[0-9]+e-0[0-9]{3}$"

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = f"(?:{'|'.join(_MONTHS)})[a-z]*"
_YEAR = "(?:19|20)[0-9]{2}"
_MONTH_NAME = (
    "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?"
)
"""Stricter than `_MONTH`, for forms that a code such as MARK-23 would match."""
_DATE_REWRITES = {
    r"^([0-9]{4})([0-9]{2})([0-9]{2})$": "${1}-${2}-${3}",
    r"^(?:0 days,? )?([0-9]{1,2}:)": "1970-01-01 ${1}",  # A time with no date.
    rf"^([0-9]{{1,2}})({_MONTH_NAME})([0-9]{{4}}|[0-9]{{2}})(?:$|[: ])": "${1} ${2} ${3} ",  # SAS.
    rf"^({_YEAR})(?:[-/m]([0-9]{{2}})|m([0-9])|[-/ ]?({_MONTH_NAME}))$": "${1}-${2}${3}${4}-01",
    rf"^(?:([0-9]{{1,2}})[-/]|({_MONTH_NAME})[-/., ]{{0,2}})({_YEAR})$": "${3}-${1}${2}-01",
    rf"^({_MONTH_NAME})(?:[-/]| ?')([0-9]{{2}})$": "${1} 01 ${2}",  # Excel's May-23.
    **{
        rf"^(?:({_YEAR})[- ]?q{quarter}|q{quarter}[- ]?({_YEAR}))$": f"${{1}}${{2}}-{month}-01"
        for quarter, month in enumerate((1, 4, 7, 10), start=1)
    },
    r"^([0-9]{4}-[0-9]{2}-[0-9]{2})/[0-9]{4}-[0-9]{2}-[0-9]{2}$": "${1}",  # A week, in pandas.
}
"""Replacements that turn other forms into `_DATE_PATTERN`. A period becomes its first day."""
_ZONE_HOURS = {"est": -5, "edt": -4, "pst": -8, "pdt": -7, "cet": 1, "cest": 2, "jst": 9}
_DATE_PATTERN = (
    r"(?i-u)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?<a>\d{{4}}|\d\d?|{_MONTH})(?:st|nd|rd|th)?(?<separator>[-/. ]) ?"
    rf"(?<b>\d\d?|{_MONTH})(?:st|nd|rd|th)?[-/., ] ?(?<c>\d{{4}}|\d\d?)"
    r"(?:(?:T|,? +)(?<hour>[01]?\d|2[0-4]):(?<minute>[0-5]\d)"
    r"(?::(?<second>[0-6]\d(?:[.,]\d+)?))? ?(?<meridiem>[ap]m)?)?"
    rf" ?(?:Z|UTC|GMT|(?<zone>{'|'.join(_ZONE_HOURS)}))?"
    r"(?:(?<sign>[+-])(?<zone_hour>[01]\d):?(?<zone_minute>[0-5]\d)?)?$"
)


def parse_numbers(texts: pl.Series, decimal: DecimalMark) -> pl.Series:
    """Parse `texts` as float64 with the `decimal` mark. An unparsable string becomes null.

    Accepts forms such as 1.5, 1,5, 1 234,50, $1,200, (30) and 12%.
    """
    if decimal == ".":
        parsed = texts.cast(pl.Float64, strict=False)
        if parsed.null_count() == texts.null_count():
            return parsed
    text = pl.first()
    normalized = (
        text.str.replace("\N{MINUS SIGN}", "-", literal=True)
        .str.replace(r"^\((.*[0-9].*)\)$|^(.*[0-9])-$", "-${1}${2}")
        .str.replace(_CURRENCY, "${1}")
    )
    without_percent = text.str.replace(r"\s?%$", "")
    separators = f"{_GROUP_SEPARATORS}|{_THOUSANDS[decimal]}"
    digits = without_percent.str.replace_all(separators, "").str.replace(",", ".")
    percent = pl.when(text.str.ends_with("%")).then(digits + "e-2").otherwise(digits)
    number = pl.when(without_percent.str.contains(_make_number_pattern(decimal))).then(percent)
    frame = texts.to_frame().lazy().select(normalized).select(number.cast(pl.Float64, strict=False))
    return frame.collect().to_series().alias(texts.name)


def _make_number_pattern(decimal: DecimalMark) -> str:
    point, comma = re.escape(decimal), _THOUSANDS[decimal]
    grouped = f"[1-9][0-9]{{0,2}}(?:(?:{comma}[0-9]{{3}})+|(?:{_GROUP_SEPARATORS}[0-9]{{3}})+)"
    lakhs = f"[1-9][0-9]?(?:{comma}[0-9]{{2}})+{comma}[0-9]{{3}}"
    mantissa = f"(?:{grouped}|{lakhs}|[0-9]+)(?:{point}[0-9]*)?|{point}[0-9]+"
    return f"^[+-]?(?:(?:{mantissa})(?:[eE][+-]?[0-9]+)?|(?i:inf|infinity))$"


def format_exact_number(number: float | Decimal) -> str:
    """Return `number` with no decimal mark, as 1125e-0003, so that it parses alike under both."""
    exact = Decimal(str(number))
    sign, digits, exponent = exact.as_tuple()
    if isinstance(exponent, str):  # Infinity.
        return str(number)
    if exact == exact.to_integral_value():
        return str(int(exact))
    return f"{'-' * sign}{''.join(map(str, digits))}e{exponent:05}"


def restore_decimal_points(texts: pl.Series) -> pl.Series:
    """Return `texts` with each number from `format_exact_number` in its usual form."""
    is_exact = texts.str.contains(_EXACT_NUMBER)
    return texts.cast(pl.Float64, strict=False).cast(pl.String).zip_with(is_exact, texts)


def parse_durations(texts: pl.Series) -> pl.Series:
    """Parse `texts` such as 26:00:00 or 1 days 02:00:00 as seconds. Other strings become null."""
    clock = _parse_field("hour") * 3600 + _parse_field("minute") * 60 + _parse_field("second")
    signed = pl.when(pl.col("sign") == "-").then(-clock).otherwise(clock)
    is_valid = pl.col("days").is_not_null() | pl.col("hour").is_not_null()
    seconds = pl.when(is_valid).then(_parse_field("days") * 86_400 + signed)
    return texts.str.extract_groups(_DURATION).struct.unnest().select(seconds).to_series()


def get_na_values(options: ReadOptions) -> tuple[str, ...]:
    """Return the cells that are missing in any column."""
    if options.missing_values is None:
        return NA_VALUES
    # -999 is written as -999.0 once its column has a fraction or, in pandas, a missing value.
    integers = (re.fullmatch(r"(-?(?:0|[1-9][0-9]*))(?:\.00?)?", v) for v in options.missing_values)
    suffixes = ("", ".0", ".00", ",0", ",00")
    variants = (match[1] + suffix for match in integers if match for suffix in suffixes)
    return ("", *options.missing_values, *variants)


def get_numeric_na_values(options: ReadOptions) -> tuple[str, ...]:
    """Return the cells that are missing in a column of numbers, dates or booleans."""
    return NUMERIC_NA if options.missing_values is None else get_na_values(options)


@lru_cache(maxsize=16)
def parse_missing_codes(missing_values: tuple[str, ...], is_date: bool) -> tuple[float, ...]:
    """Return the numbers among `missing_values` or, if `is_date`, the dates as Unix seconds."""
    texts = pl.Series(missing_values, dtype=pl.String)
    if is_date:
        codes = parse_dates(texts.filter(texts.str.contains("^[0-9]{4}")), ("ymd",))["ymd"]
    else:
        codes = parse_numbers(texts, ".").fill_null(parse_numbers(texts, ","))
    return tuple(codes.drop_nulls())


def clean_strings(texts: pl.Series, na_values: tuple[str, ...] = NA_VALUES) -> pl.Series:
    """Strip whitespace from `texts`, and replace those in `na_values` with null."""
    return texts.to_frame().select(clean_expr(pl.first(), na_values)).to_series()


def clean_expr(texts: pl.Expr, na_values: tuple[str, ...] = NA_VALUES) -> pl.Expr:
    """Return `clean_strings` as a Polars expression."""
    stripped = texts.str.strip_chars()
    return pl.when(~stripped.is_in(na_values)).then(stripped)


def parse_dates(texts: pl.Series, orders: tuple[DateOrder, ...]) -> dict[DateOrder, pl.Series]:
    """Parse `texts` as Unix seconds under each of `orders`. An invalid date becomes null.

    A leading four-digit year or a month's name determines the order of that date.
    """
    lowered = texts.str.to_lowercase()
    fields = lowered.str.extract_groups(_DATE_PATTERN).struct.unnest()
    if fields["a"].null_count() > lowered.null_count():
        text = pl.first()
        for pattern, replacement in _DATE_REWRITES.items():
            text = text.str.replace(pattern, replacement)
        fields = lowered.to_frame().select(text.str.extract_groups(_DATE_PATTERN).struct.unnest())
    time = _parse_time_seconds()
    seconds = fields.select((_parse_day_seconds(order) + time).alias(order) for order in orders)
    return {order: seconds[order] for order in orders}


def _parse_day_seconds(order: DateOrder) -> pl.Expr:
    first, second, third = pl.col("a"), pl.col("b"), pl.col("c")
    dmy, mdy = _parse_date(third, second, first), _parse_date(third, first, second)
    ymd = _parse_date(first, second, third)
    date = (
        pl.when(first.str.contains(r"^\d{4}$"))
        .then(ymd)
        .when(first.str.contains("[a-z]"))
        .then(mdy)
        .when(second.str.contains("[a-z]"))
        .then(ymd if order == "ymd" else dmy)
        # 1.2.10 is a version, and 1-2-10 a code. Only 1/2/10 may be short in every field.
        .when((pl.col("separator") == "/") | ((first + second + third).str.len_bytes() >= 6))
        .then({"dmy": dmy, "mdy": mdy, "ymd": ymd}[order])
    )
    return date.cast(pl.Int64) * 86_400.0


def _parse_date(year: pl.Expr, month: pl.Expr, day: pl.Expr) -> pl.Expr:
    numbers = {name: str(number) for number, name in enumerate(_MONTHS, start=1)}
    inferred = pl.when(year < "69").then(pl.lit("20")).otherwise(pl.lit("19"))  # POSIX pivot year.
    century = pl.when(year.str.len_bytes() > 2).then(pl.lit("")).otherwise(inferred)
    iso = pl.concat_str(century + year, month.str.head(3).replace(numbers), day, separator="-")
    return pl.when(year.str.len_bytes() > 1).then(iso.str.to_date("%Y-%m-%d", strict=False))


def _parse_time_seconds() -> pl.Expr:
    meridiem, hour = pl.col("meridiem"), _parse_field("hour")
    hour = (hour % 12 + 12 * (meridiem == "pm")).fill_null(hour)
    zone_hours = pl.col("zone").replace_strict(_ZONE_HOURS, default=0)
    offset = _parse_field("zone_hour") * 3600 + _parse_field("zone_minute") * 60
    offset = pl.when(pl.col("sign") == "-").then(-offset).otherwise(offset)
    minutes = (hour - zone_hours) * 60 + _parse_field("minute")
    return minutes * 60 + _parse_field("second") - offset


def _parse_field(field: str) -> pl.Expr:
    return pl.col(field).str.replace(",", ".").cast(pl.Float64).fill_null(0)
