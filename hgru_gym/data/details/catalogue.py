"""A table of items, with their names, categories or values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from hgru_gym.data.columns import USUAL_NAMES, Columns, MissingColumnsError
from hgru_gym.data.details.values import parse_values
from hgru_gym.data.ledger import Ledger
from hgru_gym.data.log import Log
from hgru_gym.data.reading.formats import FORMATS
from hgru_gym.data.reading.ids import MISSING, unpack
from hgru_gym.data.reading.source import Source, load_table
from hgru_gym.data.reading.tables import EMPTY_LOG
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError, require

_MAKERS = ("brandid", "artistid")  # the items of some logs, but more often a fact about an item
_OWNERS = ("", "item", "product", "track", "movie", "article", "book")
# By role, best first.
_NAMES = {
    "item": [*(name for name in USUAL_NAMES["item"] if name not in _MAKERS), "id", *_MAKERS],
    "name": [owner + word for word in ("name", "title", "description") for owner in _OWNERS],
    "category": [
        *(f"{owner}category{end}" for end in ("", "name", "code", "id") for owner in _OWNERS),
        *("categories", "catid", "genre", "genres", "department", "producttype"),
    ],
    "value": [owner + word for word in ("value", "price") for owner in (*_OWNERS, "unit")],
}
_FIELDS = {"name": "item_names", "category": "item_categories", "value": "item_values"}
_NEEDS = "a header with a column `item`, and any of `name`, `category` and `value`"


class _CatalogueColumns(Columns):
    """No flag names a catalogue's columns, so its messages offer none."""

    def missing(self, header: Sequence[str]) -> list[str]:
        found = self.candidates(header)
        return ["item"] if "item" not in found else [] if len(found) > 1 else list(_FIELDS)

    def find(self, header: Sequence[str]) -> tuple[dict[str, int], list[str]]:
        positions: dict[str, int] = {}
        for role, found in self.candidates(header).items():
            if free := [at for at in found if at not in positions.values()]:
                positions[role] = free[0]
        if "item" not in positions or len(positions) < 2:
            present = ", ".join(repr(cell[:40]) for cell in header[:20])
            raise MissingColumnsError(f"Its columns are {present}: it needs {_NEEDS}.")
        read = ", ".join(f"{role} from {header[at]!r}" for role, at in positions.items())
        return positions, [f"Columns are read as {read}."]


def read_catalogue(source: Source, settings: DataSettings, ledger: Ledger) -> pl.DataFrame:
    """A row for each `item`, with the `name`, `category` and `value` columns that there are."""
    own = Ledger()
    try:
        catalogue = _one_row_each(_read(source, settings, own))
    except InputError as error:
        message = str(error).replace(EMPTY_LOG, f"There are no items: it needs {_NEEDS}.")
        raise InputError(f"In the catalogue (--items): {message}") from None
    ledger.notices += [f"In the catalogue: {notice}" for notice in own.notices]
    return catalogue


def _read(source: Source, settings: DataSettings, ledger: Ledger) -> pl.DataFrame:
    # The names of the log's own columns come first.
    item = settings.item_column or FORMATS[settings.format].columns.get("item")
    names = dict(_NAMES)
    for role, name in (("item", item), ("value", settings.value_column)):
        if isinstance(name, str) and not name.isdecimal():
            names[role] = [name, *names[role]]
    columns = _CatalogueColumns(names, ("item",), key="item")
    table = load_table(source, replace(settings, format=None), ledger, columns)
    ids = unpack(table["item"], settings.missing_values, ledger)
    require(len(ids.names) > 0, EMPTY_LOG)
    has_id = ids.codes != MISSING
    ledger.skip("rows with no item", int((~has_id).sum()))
    table = table.filter(has_id).with_columns(item=ids.names.gather(ids.codes[has_id]))
    for role in {"name", "category"} & set(table.columns):
        text = table[role].str.replace_all(r"\s+", " ").str.strip_chars()
        table = table.with_columns(text.set(text.is_in(["", *settings.missing_values]), None))
    if "value" in table:
        values = pl.Series(parse_values(table["value"], settings), nan_to_null=True)
        table = table.with_columns(value=values)
    return table.select("item", *(role for role in _FIELDS if role in table))


def _one_row_each(table: pl.DataFrame) -> pl.DataFrame:
    for role in table.columns[1:]:
        given = table["item", role].drop_nulls().unique(maintain_order=True)
        if len(twice := given.filter(pl.col("item").is_duplicated())):
            item = twice["item"][0]
            one, other = twice.filter(pl.col("item") == item)[role].cast(pl.String).head(2)
            raise InputError(
                f"The item {item!r} has both the {role} {one[:60]!r} and {other[:60]!r}: "
                "keep one row for each item."
            )
    return table.group_by("item", maintain_order=True).agg(pl.all().drop_nulls().first())


def with_catalogue(log: Log, catalogue: pl.DataFrame, ledger: Ledger) -> Log:
    """The log with its items' details. An event with no value takes its item's."""
    items = pl.DataFrame({"item": log.item_ids})
    matched = items["item"].is_in(catalogue["item"].implode()).sum()
    require(
        matched > 0,
        f"The catalogue (--items) has none of the log's items: its ids are such as "
        f"{catalogue['item'][0]!r}, and the log's such as {log.item_ids[0]!r}. Write them alike.",
    )
    ledger.notice(f"The catalogue has {matched:,} of the log's {log.n_items:,} items.")
    details: dict[str, Any] = {
        _FIELDS[column.name]: (
            column.to_numpy(writable=True)
            if column.name == "value"
            else column.fill_null("").to_list()
        )
        for column in items.join(catalogue, "item", "left", maintain_order="left").drop("item")
    }
    if "item_values" in details:
        own, usual = log.event_values, details["item_values"][log.items]
        details["event_values"] = usual if own is None else np.where(np.isnan(own), usual, own)
    return replace(log, **details)
