"""From columns of ids to integer codes, with the ids kept as they were written."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from hgru_gym.data.blocks import take
from hgru_gym.data.ledger import Ledger
from hgru_gym.errors import InputError

MISSING = -1
# Plain integers below this index a table, which is several times faster than hashing them.
SMALL_IDS = 10_000_000
WHOLE_NUMBER = r"^-?(0|[1-9]\d*)([.,]0)?$"
SHORTENED = r"^\d(\.\d{1,5})?[eE]\+[1-9]\d$"  # six digits of an id with more than ten
THOUSANDS = r"^\d{1,3}([,. ]\d{3})+$"


@dataclass(frozen=True, eq=False)
class Ids:
    """A column of ids."""

    codes: np.ndarray  # [rows] int32, into names, or MISSING
    names: pl.Series  # distinct, and sorted as strings


def as_text(frame: pl.LazyFrame, role: str) -> pl.Expr:
    """A column of ids as strings. Whole floats lose their point: 17850.0 is "17850"."""
    ids, dtype = pl.col(role), frame.collect_schema()[role]
    if not dtype.is_float():
        return ids.cast(pl.String)
    exact_below = 2 ** (53 if dtype == pl.Float64 else 24)
    if role != "event" and frame.select((ids.abs() >= exact_below).any()).collect().item():
        raise InputError(
            f"The {role} ids are floats too large to be exact, so different ids may have merged: "
            "export them again as text or as integers."
        )
    whole = pl.when(ids == ids.floor()).then(ids.cast(pl.Int64, strict=False).cast(pl.String))
    return pl.coalesce(whole, ids.fill_nan(None).cast(pl.String))


def pack(role: str) -> pl.Expr:
    """A column of strings in eight bytes a row, for `unpack`."""
    text = pl.col(role)
    number = text.cast(pl.UInt32, strict=False)
    # "007" and "+7" parse too, but they sort before "1".
    is_small = ((number < SMALL_IDS - 1) & ((text >= "1") | (text == "0"))).fill_null(False)
    hashed = pl.when(~is_small).then(text).cast(pl.Categorical(pl.Categories.random()))
    return pl.struct(number=pl.when(is_small).then(number + 1).otherwise(0), text=hashed).alias(
        role
    )


def unpack(packed: pl.Series, missing_values: Sequence[str], ledger: Ledger) -> Ids:
    """The ids of a collected `pack` column. Only distinct ids are ever handled as strings."""
    number, text = packed.struct.unnest()
    texts = text.drop_nulls().unique()
    keys = ((text.to_physical() + SMALL_IDS).fill_null(number) if len(texts) else number).to_numpy()
    is_used = np.zeros(SMALL_IDS + len(texts), bool)
    is_used[keys] = True
    numbers = np.flatnonzero(is_used[1:SMALL_IDS]) + 1  # key 0 is an empty field, 1 is "0"
    spellings = pl.concat([pl.Series(numbers - 1).cast(pl.String), texts.cast(pl.String)])
    names = _clean(spellings.alias(packed.name), missing_values, ledger)

    codes = np.empty(len(is_used), np.int32)  # pages that no id falls in are never touched
    used_keys = np.concatenate([numbers, texts.to_physical().to_numpy() + SMALL_IDS])
    codes[0] = codes[used_keys] = MISSING
    order = names.arg_sort().slice(names.null_count())  # nulls sort first
    sorted_names = names.gather(order)
    is_new = sorted_names.ne_missing(sorted_names.shift())
    codes[used_keys[order.to_numpy()]] = is_new.cum_sum().to_numpy() - 1
    return Ids(take(codes, keys), sorted_names.filter(is_new))


def _clean(spellings: pl.Series, missing_values: Sequence[str], ledger: Ledger) -> pl.Series:
    role = spellings.name
    names = spellings.str.strip_chars()
    names = names.set(names.is_in(["", *missing_values]), None)
    if role != "event" and names.str.contains("\n", literal=True).any():
        raise InputError(
            f"One of the {role} ids holds a line break, which a stray quote can cause: "
            "remove it or, if quotes are plain characters in this log, pass --data.quoted false."
        )
    # pandas writes a column of integers this way as soon as it has a gap, in any one part.
    if names.str.contains("[.,]0$").any() and names.str.contains(WHOLE_NUMBER).all():
        ledger.notice(f"The {role} ids are whole numbers, so a final '.0' is dropped.")
        return names.str.replace("[.,]0$", "")
    if role != "event":
        _notice_spoiled(names, ledger)
    return names


def _notice_spoiled(names: pl.Series, ledger: Ledger) -> None:
    """Tells of ids that a spreadsheet or an editor may have merged, or split in two."""
    role = names.name
    unusual = names.filter(names.str.contains(r"[.,+ [:^ascii:]]"))
    if len(rounded := unusual.filter(unusual.str.contains(r"^\d(\.\d+)?[eE]\+\d+$"))):
        if len(cut := rounded.filter(rounded.str.contains(SHORTENED))) > 1:
            raise InputError(
                f"A spreadsheet has rounded {role} ids to such as {cut.min()!r}, so different ids "
                "may have merged: export them again as text."
            )
        ledger.notice(
            f"Some {role} ids, such as {rounded.min()!r}, are in exponent notation. They are kept "
            "as written, but a spreadsheet may have rounded different ids to one."
        )
    plain = unusual.str.normalize("NFKC").str.replace(r"^(\d+)\.0$", "$1")
    plain = plain.zip_with(~plain.str.contains(THOUSANDS), plain.str.replace_all(r"\D", ""))
    respelled = plain != unusual
    if respelled.any() and len(twins := unusual.filter(respelled & plain.is_in(names.implode()))):
        ledger.notice(
            f"Some {role} ids, such as {twins.min()!a}, look like another id in a second spelling. "
            "Ids are kept as written, so each spelling counts on its own."
        )
