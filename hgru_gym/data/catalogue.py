"""Reads a catalogue: a table of items with their text, categories, attributes and values."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from hgru_gym.data.items import VALUE_SEPARATOR, ItemRow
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
from hgru_gym.data.reading.ids import MISSING, as_text, clean_text
from hgru_gym.data.reading.source import Source, load_table
from hgru_gym.data.reading.tables import EMPTY_LOG
from hgru_gym.data.reading.values import parse_values
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError, require

MAX_BAD_VALUES = 0.5  # as a share of the values; beyond it, the column holds something else
_MAIN_ROLES = ("name", "category", "value")
_ATTRIBUTE = "attribute "  # an attribute's role is this, and then its column's name
_OWNERS = "- item product track movie article book unit"
# Totals and ratings are taken at the export, so they would tell a run the future.
_NO_ATTRIBUTE = re.compile(
    r"^unnamed|^index$|^(num|total|avg|mean|updated|modified|last)|ratings?|popular|availab"
    r"|(count|sales|sold|views|clicks|plays|likes|votes|rank|score|stock|quantity|qty|price"
    r"|url|link|image)$"
)
_DECIMAL = r"^\W*\d+[.,]\d*[1-9]\d*\W*$"
_AVAILABLE = ("true", "t", "yes", "y", "1", "in stock")
_UNAVAILABLE = ("false", "f", "no", "n", "0", "out of stock")


class _CatalogueColumns(Columns):
    """Finds the columns of a catalogue. The log's own names for the id and the value come first.

    With `roles`, the table is a change to a catalogue whose columns were read as those. It may
    lack any detail, and none is guessed, as a wrong guess would overwrite the items' names.
    """

    required = ("item",)
    key = "item"
    flag_prefix = "catalogue_"

    def __init__(self, settings: DataSettings, roles: Mapping[str, str] | None) -> None:
        self.is_change = roles is not None
        item = settings.item_column or FORMATS[settings.format].columns.get("item")
        # An unnamed column gives "none" here, and a position its digits: neither is a real name.
        item, value = (plain_name(str(name)) for name in (item, settings.value_column))
        categories = combine("category categories cat genre genres department", "- name code id")
        self.usual = {
            "item": [item, *ITEM_NAMES, "id", "brandid", "artistid"],
            "category": [*combine(_OWNERS, " ".join(categories)), "producttype", "producttypename"],
            "name": combine(_OWNERS, "name title" if self.is_change else "name title description"),
            "value": [value, *combine(_OWNERS, "value price")],
            "description": combine(
                _OWNERS, "description desc text summary abstract overview headline"
            ),
            "embedding": ["embedding", "embeddings", "vector", "emb", "vec"],
            "available": ["available", "isavailable"],
        }
        super().__init__(settings, {})
        self.roles: dict[str, str] = {}
        if roles is not None:
            self.roles = {name: role for role, name in self.named.items()} | dict(roles)
            self.named = {}

    def find(
        self, header: Sequence[str], sample: list[pl.Series], ledger: Ledger
    ) -> dict[str, int]:
        """Return the position of each role, and of each attribute."""
        # A role's own name is among its usual ones.
        positions = super().find([self.roles.get(name, name) for name in header], sample, ledger)
        ledger.catalogue_roles = {header[at]: role for role, at in positions.items()}
        free = {
            name or str(at): at for at, name in enumerate(header) if at not in positions.values()
        }
        names = self.settings.catalogue_attributes
        if names is None:
            names = tuple(name for name, at in free.items() if _is_categorical(name, sample[at]))
            if free:
                ledger.notice(
                    f"The attributes are {list(names)}, of the other columns {list(free)}; "
                    "--data.catalogue_attributes chooses others."
                )
        positions |= {_ATTRIBUTE + name: free[name] for name in names if name in free}
        require(
            self.is_change or free.keys() >= set(names),
            f"--data.catalogue_attributes must be among the other columns, {list(free)}.",
        )
        if len(positions) == 1:
            self.require(_MAIN_ROLES, positions, header)
        return positions

    def infer(
        self, positions: dict[str, int], header: Sequence[str], sample: list[pl.Series]
    ) -> None:
        """If no name fits a detail, take distinct text as the name and another as the category."""
        self.require(["item"], positions, header)
        if self.is_change or positions.keys() & set(_MAIN_ROLES):
            return
        for at, values in enumerate(sample):
            if at not in positions.values() and values.dtype in (pl.String, pl.Int32, pl.Int64):
                text = values.drop_nulls().cast(pl.String)
                is_distinct = 2 * text.n_unique() > len(text)
                if is_distinct and text.str.contains(r"\pL").any():
                    positions.setdefault("name", at)
                elif _is_categorical(header[at], values):
                    positions.setdefault("category", at)

    def convert(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        """Return the details as text, with lists joined. Values and embeddings keep their types."""
        if frame.collect_schema()["item"] == pl.List:  # one record that lists all the items
            frame = frame.explode(pl.selectors.list())
        for role, dtype in frame.collect_schema().items():
            if role in ("item", "value", "embedding", "malformed"):
                continue
            if dtype == pl.List:  # it may hold paths of categories, which are lists too
                frame = frame.with_columns(pl.col(role).list.eval(pl.element().explode()))
            if dtype.is_nested():
                text = pl.col(role).cast(pl.List(pl.String)).list.join(VALUE_SEPARATOR)
            else:
                text = as_text(frame, role)
            frame = frame.with_columns(text.alias(role))
        return frame


def _is_categorical(name: str, values: pl.Series) -> bool:
    """Return whether a column holds labels, and not measurements, totals or links."""
    if values.dtype.is_nested() or _NO_ATTRIBUTE.search(plain_name(name)):
        return False
    text = values.drop_nulls().cast(pl.String, strict=False)
    return 4 * text.str.contains(rf"{_DECIMAL}|^\p{{Sc}}|^https?:").sum() <= len(text)


def read_catalogue(
    source: Source, settings: DataSettings, ledger: Ledger, roles: Mapping[str, str] | None = None
) -> list[ItemRow]:
    """Return a row for each item, as `Log.update_items` takes them.

    To read changes to a run's catalogue, give the `roles` that its columns were read as.
    """
    own = Ledger()
    try:
        rows = _one_row_each(_read(source, settings, own, roles))
    except InputError as error:
        message = str(error).replace(EMPTY_LOG, "There are no items.")
        raise InputError(f"In the catalogue (--items): {message}") from None
    ledger.notices += [f"In the catalogue: {notice}" for notice in own.notices]
    ledger.catalogue_roles |= own.catalogue_roles
    return rows


def _read(
    source: Source, settings: DataSettings, ledger: Ledger, roles: Mapping[str, str] | None
) -> pl.DataFrame:
    plain, columns = replace(settings, format=None), _CatalogueColumns(settings, roles)
    try:
        table, names = load_table(source, plain, ledger, columns)
    except MissingColumnsError:
        if columns.is_change:
            raise
        # Try the first column as the ids. `with_catalogue` refuses them if they are not the log's.
        columns.named.setdefault("item", "0")
        table, names = load_table(source, plain, ledger, columns)
    require(len(names["item"]) > 0, EMPTY_LOG)
    ledger.skip("rows with no item", len(table.filter(item=MISSING)))
    table = table.remove(item=MISSING)
    details = table.drop("item", "part", strict=False)
    return pl.select(
        (_parse(column, settings, ledger).alias(column.name) for column in details),
        item=names["item"].gather(table["item"]),
    )


def _parse(column: pl.Series, settings: DataSettings, ledger: Ledger) -> pl.Series:
    """Return one detail of each row in its final type, with null where there is none."""
    if column.name == "value":
        return pl.Series(parse_values(column, settings, ledger, MAX_BAD_VALUES), nan_to_null=True)
    if not column.dtype.is_nested():
        spaced = column.cast(pl.String).str.replace_all(r"\s+", " ")
        column = clean_text(spaced, ["[]", *settings.missing_values])
    if column.name == "embedding":
        return _parse_embeddings(column)
    if column.name == "available":
        words = column.str.to_lowercase().str.replace_all("_", " ").str.strip_suffix(".0")
        if len(unread := column.filter(~words.is_in(_AVAILABLE + _UNAVAILABLE))):
            raise InputError(f"Write true or false for what is available, not {unread[0]!r:.40}.")
        return words.is_in(_AVAILABLE)
    if column.name in ("name", "description"):
        return column
    # pandas writes a list into a text file as ['a', 'b'].
    listed = column.str.extract(r"""^\[["'](.*)["']\]$""")
    return listed.str.replace_all(r"""["'],? ?["']""", VALUE_SEPARATOR).fill_null(column)


def _parse_embeddings(column: pl.Series) -> pl.Series:
    if column.dtype == pl.String:
        column = column.str.extract_all(r"[^\s,;|\[\]()]+")
    vectors = column.cast(pl.List(pl.Float32), strict=False)
    lengths = vectors.list.len().replace(0, None)
    size = int(lengths.max() or 1)  # type: ignore[arg-type]
    require(
        (lengths == size).all()
        and vectors.filter(lengths > 0).explode().is_finite().fill_null(False).all(),
        "Each embedding must be a list of finite numbers, and all must have the same length.",
    )
    return vectors.set(lengths.is_null(), None).list.to_array(size)


def _one_row_each(table: pl.DataFrame) -> list[ItemRow]:
    """Join the categories and attributes of each item, and refuse two names or two values."""
    attributes = [role for role in table.columns if role.startswith(_ATTRIBUTE)]
    details = table.group_by("item", maintain_order=True).agg(
        pl.exclude("embedding").drop_nulls().unique(maintain_order=True)
    )
    for role in ("name", "value", "available"):
        if role in details and len(conflicts := details.filter(pl.col(role).list.len() > 1)):
            item, (one, other, *_) = conflicts["item", role].row(0)
            raise InputError(
                f"The item {item!r} has both the {role} {one!r:.60} and {other!r:.60}: "
                "keep one row for each item."
            )
    several = pl.selectors.matches(f"^category$|^{_ATTRIBUTE}")
    details = details.with_columns(
        several.list.join(VALUE_SEPARATOR).replace("", None),
        (pl.selectors.list() - several).list.first(),
    )
    rows = {row["item"]: row for row in details.iter_rows(named=True)}
    for row in rows.values() if attributes else ():
        values = {role.removeprefix(_ATTRIBUTE): row.pop(role) for role in attributes}
        row["attributes"] = {name: value for name, value in values.items() if value}
    if "embedding" in table:  # as arrays, since Python's floats take eight times the memory
        items, vectors = table["item", "embedding"].drop_nulls()
        for item, vector in zip(items, vectors.to_numpy(), strict=True):
            rows[item]["embedding"] = vector
    return list(rows.values())


def with_catalogue(log: Log, rows: Sequence[ItemRow], ledger: Ledger) -> Log:
    """Return the log with the items and details in `rows`, of which a later one wins.

    An event with no value takes its item's.
    """
    if not rows:
        return log
    listed = {row["item"] for row in rows}
    matched = len(listed.intersection(log.item_ids))
    require(
        matched > 0,
        f"The catalogue (--items) has none of the log's items: its ids are such as "
        f"{rows[0]['item']!r}, and the log's such as {log.item_ids[0]!r}. Write them alike, "
        "or name their column with --data.catalogue_item_column.",
    )
    ledger.notice(
        f"The catalogue has {matched:,} of the log's {log.n_items:,} items, and "
        f"{len(listed) - matched:,} others."
    )
    log = replace(log, item_ids=list(log.item_ids))
    log.update_items(rows)
    if log.item_values is None:
        return log
    own, usual = log.event_values, log.item_values[log.items]
    return replace(log, event_values=usual if own is None else np.where(np.isnan(own), usual, own))
