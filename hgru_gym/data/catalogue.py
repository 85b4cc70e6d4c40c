"""A table of items, with their names, categories or values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from hgru_gym.data.ledger import Ledger
from hgru_gym.data.log import Log
from hgru_gym.data.reading.columns import (
    ITEM_NAMES,
    Columns,
    MissingColumnsError,
    combine,
    plain_name,
)
from hgru_gym.data.reading.formats import FORMATS
from hgru_gym.data.reading.ids import MISSING, unpack
from hgru_gym.data.reading.source import Source, load_table
from hgru_gym.data.reading.tables import EMPTY_LOG
from hgru_gym.data.reading.values import parse_values
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError, require

CATEGORY_SEPARATOR = "|"
MAX_BAD_VALUES = 0.5  # as a share of the values; beyond it, the column holds something else
_FIELDS = {"name": "item_names", "category": "item_categories", "value": "item_values"}
_OWNERS = "- item product track movie article book unit"


class _CatalogueColumns(Columns):
    """Finds the columns of a catalogue. The log's own names for the id and the value come first."""

    required = ("item",)
    key = "item"
    flag_prefix = "catalogue_"

    def __init__(self, settings: DataSettings, defaults: Mapping[str, str]) -> None:
        item = settings.item_column or FORMATS[settings.format].columns.get("item")
        # An unnamed column gives "none" here, and a position its digits: neither is a real name.
        item, value = (plain_name(str(name)) for name in (item, settings.value_column))
        categories = combine("category categories cat genre genres department", "- name code id")
        self.usual = {
            "item": [item, *ITEM_NAMES, "id", "brandid", "artistid"],
            "category": [*combine(_OWNERS, " ".join(categories)), "producttype", "producttypename"],
            "name": combine(_OWNERS, "name title description"),
            "value": [value, *combine(_OWNERS, "value price")],
        }
        super().__init__(settings, defaults)

    def infer(
        self, positions: dict[str, int], header: Sequence[str], sample: list[pl.Series]
    ) -> None:
        """If no name fits a detail, take distinct text as the name and another as the category."""
        self.require(["item"], positions, header)
        if len(positions) > 1:
            return
        for at, values in enumerate(sample):
            if at != positions["item"] and values.dtype in (pl.String, pl.Int32, pl.Int64):
                text = values.drop_nulls().cast(pl.String)
                is_distinct = 2 * text.n_unique() > len(text)
                if is_distinct and text.str.contains(r"\pL").any():
                    positions.setdefault("name", at)
                elif len(text) and not text.str.contains(r"\d[.,]\d|\p{Sc}").any():  # no price
                    positions.setdefault("category", at)
        if len(positions) == 1:
            self.require(list(_FIELDS), positions, header)


def read_catalogue(source: Source, settings: DataSettings, ledger: Ledger) -> pl.DataFrame:
    """Return a row for each `item`, with those of `name`, `category` and `value` that exist."""
    own = Ledger()
    try:
        catalogue = _one_row_each(_read(source, settings, own))
    except InputError as error:
        message = str(error).replace(EMPTY_LOG, "There are no items.")
        raise InputError(f"In the catalogue (--items): {message}") from None
    ledger.notices += [f"In the catalogue: {notice}" for notice in own.notices]
    return catalogue


def _read(source: Source, settings: DataSettings, ledger: Ledger) -> pl.DataFrame:
    plain = replace(settings, format=None)
    try:
        table = load_table(source, plain, ledger, _CatalogueColumns(settings, {}))
    except MissingColumnsError:
        # Try the first column as the ids. `with_catalogue` refuses them if they are not the log's.
        table = load_table(source, plain, ledger, _CatalogueColumns(settings, {"item": "0"}))
    ids = unpack(table["item"], settings.missing_values)
    require(len(ids.names) > 0, EMPTY_LOG)
    has_id = ids.codes != MISSING
    ledger.skip("rows with no item", int((~has_id).sum()))
    table = table.filter(has_id).with_columns(item=ids.names.gather(ids.codes[has_id]))
    for role in {"name", "category"} & set(table.columns):
        text = table[role].str.replace_all(r"\s+", " ").str.strip_chars()
        table = table.with_columns(text.set(text.is_in(["", *settings.missing_values]), None))
    if "value" in table:
        values = parse_values(table["value"], settings, ledger, MAX_BAD_VALUES)
        table = table.with_columns(value=pl.Series(values, nan_to_null=True))
    return table.select("item", *(role for role in _FIELDS if role in table))


def _one_row_each(table: pl.DataFrame) -> pl.DataFrame:
    """Join the categories of each item, and refuse one that has two names or two values."""
    details = table.group_by("item", maintain_order=True).agg(
        pl.all().drop_nulls().unique(maintain_order=True)
    )
    for role in details.columns[1:]:
        if role == "category":
            details = details.with_columns(pl.col(role).list.join(CATEGORY_SEPARATOR))
            continue
        if len(conflicts := details.filter(pl.col(role).list.len() > 1)):
            item, (one, other, *_) = conflicts["item", role].row(0)
            raise InputError(
                f"The item {item!r} has both the {role} {one!r:.60} and {other!r:.60}: "
                "keep one row for each item."
            )
        details = details.with_columns(pl.col(role).list.first())
    return details


def with_catalogue(log: Log, catalogue: pl.DataFrame, ledger: Ledger) -> Log:
    """Return the log with its items' details. An event with no value takes its item's."""
    items = pl.DataFrame({"item": log.item_ids})
    matched = items["item"].is_in(catalogue["item"].implode()).sum()
    require(
        matched > 0,
        f"The catalogue (--items) has none of the log's items: its ids are such as "
        f"{catalogue['item'][0]!r}, and the log's such as {log.item_ids[0]!r}. Write them alike, "
        "or name their column with --data.catalogue_item_column.",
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
