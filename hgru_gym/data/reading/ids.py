"""From columns of ids to integer codes, with the ids kept as they were written."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from hgru_gym.data.blocks import take, tally
from hgru_gym.data.rules import MALFORMED_IDS, PLACEHOLDER
from hgru_gym.errors import InputError

MISSING = -1
# Integers of up to seven digits index a table, which saves a quarter of preparing a large log.
SMALL_IDS = 10**7 + 1
# By its length, the least plain integer. "007" and "+7" parse too, but are less.
_LEAST = pl.Series([None, 0, 10, 100, 1000, 10_000, 100_000, 1_000_000, None], dtype=pl.UInt32)
WHOLE_NUMBER = r"^-?(0|[1-9]\d*)([.,]0)?$"
# The id 0 is a filler if it has this many events, and so many times those of the next id.
MANY_EVENTS, ZERO_RATIO = 50, 5


class Ids(NamedTuple):
    """A column of ids."""

    codes: np.ndarray  # [rows] int32, into names, or MISSING
    names: pl.Series  # distinct


def encode(text: pl.Series, names: pl.Series | None = None) -> Ids:
    """Return a column of strings as codes into `names`, which by default are its own, sorted."""
    if names is None:
        names = text.drop_nulls().unique().cast(pl.String).sort()
    codes = text.cast(pl.Enum(names), strict=False).to_physical().cast(pl.Int32)
    return Ids(codes.fill_null(MISSING).to_numpy(), names)


def find_fillers(codes: np.ndarray, names: pl.Series) -> list[str]:
    """Return the ids, -1 or 0, that stand for no id in a column, judging by their counts."""
    is_minus_one = (names == "-1").to_numpy()
    is_zero = names.str.contains("^0+$").to_numpy()
    # Counting takes a pass over all rows, which most logs do not need.
    counts = tally(codes if (is_minus_one | is_zero).any() else codes[:0], len(names))
    others = counts[~is_minus_one & ~is_zero]
    busiest = others.max(initial=0)
    is_zero = is_zero & (counts >= max(MANY_EVENTS, ZERO_RATIO * busiest)) & (len(others) > 1)
    # Where the ids run through 0 or below it, -1 may be just one of them.
    is_in_line = names.filter(~is_minus_one).str.contains(r"^(0|-\d+)$").any()
    is_filler = not is_in_line or counts[is_minus_one].sum() > busiest
    return [*names.filter(is_zero), *(["-1"] if is_filler else [])]


def clean_text(column: pl.Series, missing_values: Sequence[str]) -> pl.Series:
    """Return a column as text without surrounding spaces, and null where it has no value."""
    text = column.cast(pl.String).str.strip_chars()
    return text.set(text.is_in(["", *missing_values]), None)


def as_text(frame: pl.LazyFrame, role: str) -> pl.Expr:
    """Return a column of ids as strings. Whole floats lose their point: 17850.0 is "17850"."""
    ids, dtype = pl.col(role), frame.collect_schema()[role]
    if not dtype.is_float():
        return ids.cast(pl.String)
    ids = ids.fill_nan(None)
    exact_below = 2 ** (53 if dtype == pl.Float64 else 24)
    if role != "event" and frame.select((ids.abs() >= exact_below).any()).collect().item():
        raise InputError(
            f"The {role} ids are floats too large to be exact, so different ids may have merged: "
            "export them again as text or as integers."
        )
    whole = pl.when(ids == ids.floor()).then(ids.cast(pl.Int64, strict=False).cast(pl.String))
    return pl.coalesce(whole, ids.cast(pl.String))


class IdPacker:
    """Holds a column of ids in four bytes a row while it is loaded, and then encodes it.

    The key of an empty field is 0, and that of a small integer is one more than itself. All other
    ids are numbered from `SMALL_IDS` on, by a categorical type.
    """

    def __init__(self, role: str) -> None:
        self.role = role
        # Polars forgets a type's categories once no series has that type.
        self._texts = pl.Series(dtype=pl.Categorical(pl.Categories.random()))

    def pack(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        """Replace this role's column of strings with its keys."""
        text, small = pl.col(self.role), pl.col("small")
        number = text.cast(pl.UInt32, strict=False)
        least = pl.lit(_LEAST).gather(text.str.len_bytes().clip(upper_bound=8))
        other = pl.when(small.is_null()).then(text).cast(self._texts.dtype).to_physical()
        return (
            frame.with_columns(small=pl.when(number >= least).then(number + 1))
            .with_columns(pl.coalesce(small, other + SMALL_IDS, 0).alias(self.role))
            .drop("small")
        )

    def unpack(self, keys: np.ndarray, missing_values: Sequence[str]) -> Ids:
        """Return the ids with these keys. Only the distinct ids are handled as strings."""
        is_used = np.zeros(keys.max(initial=0) + 1, bool)
        is_used[keys] = True
        used = np.flatnonzero(is_used[1:]) + 1
        numbers = clean_text(pl.Series(used[used < SMALL_IDS] - 1), missing_values)
        texts = pl.Series(used[len(numbers) :] - SMALL_IDS, dtype=pl.UInt32).cat.to(
            self._texts.dtype
        )
        ids = encode(pl.concat([numbers, _clean(texts, self.role, missing_values)]))
        codes = np.empty(len(is_used), np.int32)  # pages that no id falls in are never touched
        codes[0] = MISSING
        codes[used] = ids.codes
        return Ids(take(codes, keys), ids.names)


def _clean(spellings: pl.Series, role: str, missing_values: Sequence[str]) -> pl.Series:
    """Return the id that each spelling stands for, or null if it stands for none."""
    names = clean_text(spellings, missing_values)
    if missing_values and role not in ("user", "event"):  # a user's placeholder means a guest
        names = names.set(names.str.contains(PLACEHOLDER), None)
    for pattern, complaint in MALFORMED_IDS.items() if role != "event" else ():
        if len(spoiled := names.filter(names.str.contains(pattern))):
            raise InputError(f"The {role} id {spoiled.min()!r:.80} {complaint}.")
    if names.str.contains("[[:^ascii:]]").any():
        # An accent may be one character or two. Where an id occurs in both forms, they are merged.
        composed = names.str.normalize("NFC")
        names = composed.zip_with(composed.is_in(names.implode()), names)
    # pandas writes a column of integers this way as soon as it has a gap, in any one part.
    if names.str.contains("[.,]0$").any() and names.str.contains(WHOLE_NUMBER).all():
        return names.str.replace("[.,]0$", "")
    return names
