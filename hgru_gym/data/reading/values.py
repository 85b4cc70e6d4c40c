"""From a column of values, such as prices, to numbers."""

import numpy as np
import polars as pl

from hgru_gym.data.ledger import Ledger
from hgru_gym.data.reading.ids import clean_text
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError, require

_CURRENCY = r"[A-Z]{0,3}\p{Sc}|[A-Z]{3}|(?:kr|Fr|Rs)\.?|zł|Kč|Ft|円|元"
_NEGATIVE = r"^-(.+)$|^(.+)-$|^\((.+)\)$"
# By the name of the decimal mark: that mark, and those that may then group the digits.
_MARKS = {"point": (".", ", '"), "comma": (",", ". '")}


def parse_values(
    column: pl.Series, settings: DataSettings, ledger: Ledger, tolerance: float = 0.0
) -> np.ndarray:
    """Return the values as float32, with NaN where there is none.

    One currency and one decimal mark must fit them all, except for a share below `tolerance`,
    which becomes NaN too.
    """
    if not column.dtype.is_numeric():
        text = clean_text(column, settings.missing_values)
        column = _read(text, settings.decimal_mark)
        if len(unread := text.filter(column.is_null()).drop_nulls()):
            cause = (
                f"The value {unread[0][:40]!r} is no number, or has another currency or decimal "
                "mark than the others"
            )
            require(
                len(unread) < tolerance * text.count(),
                f"{cause}: correct it, or add it to --data.missing_values if it stands for none.",
            )
            ledger.notice(f"{cause}. Such values count as missing: {len(unread):,}.")
    values = column.cast(pl.Float32)
    if values.is_infinite().any():
        raise InputError(
            f"The value {column.filter(values.is_infinite())[0]} is too large: correct it, or "
            "give the values in a larger unit."
        )
    return values.to_numpy(writable=True)


def _read(column: pl.Series, decimal_mark: str | None) -> pl.Series:
    """Return the numbers in the commonest currency and notation, and null for all others."""
    spellings, counts = column.drop_nulls().alias("value").value_counts().sort("value")
    text = spellings.str.replace_all(r"[\s\p{Cf}]+", " ").str.replace_all("[\u2212\u2013]", "-")
    text = text.str.replace_all("\u2019", "'").str.strip_chars()
    currencies = text.str.extract(_CURRENCY, 0)
    text = text.str.replace(rf"^([-+(]?) ?(?:{_CURRENCY}) ?| ?(?:{_CURRENCY})(\)?)$", "$1$2")
    signs = 1 - 2 * text.str.contains(_NEGATIVE).cast(pl.Int8)
    digits = text.str.replace(rf"{_NEGATIVE}|^\+(.+)$", "$1$2$3$4").str.strip_chars()
    point, comma = (signs * _numbers(digits, *marks) for marks in _MARKS.values())
    lead = int((counts * (comma.is_null().cast(int) - point.is_null().cast(int))).sum())
    if not lead and decimal_mark is None and len(doubtful := spellings.filter(point != comma)):
        raise InputError(
            f"The mark in the value {doubtful[0]!r} may set off decimals or thousands: "
            "pass --data.decimal_mark point or comma."
        )
    numbers = comma if lead < 0 or (not lead and decimal_mark == "comma") else point
    commonest = currencies.filter(numbers.is_not_null()).drop_nulls().mode().min()
    numbers = numbers.set(currencies != pl.Series([commonest], dtype=pl.String), None)
    return column.replace_strict(spellings, numbers, default=None, return_dtype=pl.Float64)


def _numbers(digits: pl.Series, mark: str, grouping: str) -> pl.Series:
    """Return the numbers in one notation, or null. Groups of two are Indian: 1,23,456."""
    whole = rf"[1-9]\d{{0,2}}(([{grouping}]\d\d)*[{grouping}]\d{{3}}|([{grouping}]\d{{3}})+)|\d*"
    fits = digits.str.contains(rf"^({whole})([{mark}]\d*)?([eE][-+]?\d+)?$")
    plain = digits.str.replace_all(f"[{grouping}]", "").str.replace(mark, ".", literal=True)
    return plain.cast(pl.Float64, strict=False).set(~fits, None)
