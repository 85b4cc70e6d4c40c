"""From a column of values, such as prices, to numbers."""

import numpy as np
import polars as pl

from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError

_CURRENCY = r"[A-Z]{0,3}\p{Sc}|[A-Z]{3}|(?:kr|Fr|Rs)\.?|zł|Kč|Ft|円|元"
_NEGATIVE = r"^-(.+)$|^(.+)-$|^\((.+)\)$"
# By the name of the decimal mark: that mark, and those that may then group the digits.
_MARKS = {"point": (".", ", '"), "comma": (",", ". '")}


def parse_values(column: pl.Series, settings: DataSettings) -> np.ndarray:
    """The values as float32, with NaN where there is none. One notation must fit them all."""
    if not column.dtype.is_numeric():
        column = column.cast(pl.String)
        spellings = column.drop_nulls().unique(maintain_order=True)
        text = spellings.str.strip_chars()
        spellings = spellings.filter(~text.is_in(["", *settings.missing_values]))
        numbers = _read(spellings, settings.decimal_mark)
        column = column.replace_strict(spellings, numbers, default=None, return_dtype=pl.Float64)
    values = column.cast(pl.Float32)
    if values.is_infinite().any():
        raise InputError(
            f"The value {column.filter(values.is_infinite())[0]} is too large: correct it, or "
            "give the values in a larger unit."
        )
    return values.to_numpy(writable=True)


def _read(spellings: pl.Series, decimal_mark: str | None) -> pl.Series:
    text = spellings.str.replace_all(r"[\s\p{Cf}]+", " ").str.replace_all("[\u2212\u2013]", "-")
    text = text.str.replace_all("\u2019", "'").str.strip_chars()
    currencies = text.str.extract(_CURRENCY, 0).drop_nulls().unique(maintain_order=True)
    text = text.str.replace(rf"^([-+(]?) ?(?:{_CURRENCY}) ?| ?(?:{_CURRENCY})(\)?)$", "$1$2")
    signs = 1 - 2 * text.str.contains(_NEGATIVE).cast(pl.Int8)
    digits = text.str.replace(rf"{_NEGATIVE}|^\+(.+)$", "$1$2$3$4").str.strip_chars()
    point, comma = (signs * _numbers(digits, *marks) for marks in _MARKS.values())
    if len(unread := spellings.filter(point.is_null() & comma.is_null())):
        raise InputError(
            f"The value {unread[0][:40]!r} is no number: correct it, or add it to "
            "--data.missing_values if it means that there is none."
        )
    if len(currencies) > 1:
        raise InputError(
            f"Some values are in {currencies[0]} and some in {currencies[1]}: "
            "write them all in one currency."
        )
    if point.has_nulls() and comma.has_nulls():
        one, other = (spellings.filter(reading.is_null())[0] for reading in (point, comma))
        raise InputError(
            f"The values {one!r} and {other!r} have different decimal marks: write them alike."
        )
    if point.has_nulls() or comma.has_nulls():
        return comma if point.has_nulls() else point
    if decimal_mark is None and len(doubtful := spellings.filter(point != comma)):
        raise InputError(
            f"The mark in the value {doubtful[0]!r} may set off decimals or thousands: "
            "pass --data.decimal_mark point or comma."
        )
    return comma if decimal_mark == "comma" else point


def _numbers(digits: pl.Series, mark: str, grouping: str) -> pl.Series:
    """Null where `digits` do not fit the notation. Groups of two are India's: 1,23,456."""
    whole = rf"[1-9]\d{{0,2}}(([{grouping}]\d\d)*[{grouping}]\d{{3}}|([{grouping}]\d{{3}})+)|\d*"
    fits = digits.str.contains(rf"^({whole})([{mark}]\d*)?([eE][-+]?\d+)?$")
    plain = digits.str.replace_all(f"[{grouping}]", "").str.replace(mark, ".", literal=True)
    return plain.cast(pl.Float64, strict=False).set(~fits, None)
