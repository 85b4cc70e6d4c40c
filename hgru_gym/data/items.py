"""The items of a log, with what its catalogue says of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from hgru_gym.errors import require

if TYPE_CHECKING:
    from hgru_gym.data.content import ContentIndex

VALUE_SEPARATOR = "|"  # between an item's categories, or the values of one of its attributes
# One row of a catalogue: the id under `item`, and any of the keys of `_DETAILS`.
ItemRow = Mapping[str, Any]
# For each key of a row, the field that holds it, and the value that means "not given".
_DETAILS: dict[str, tuple[str, Any]] = {
    "name": ("item_names", ""),
    "description": ("item_descriptions", ""),
    "category": ("item_categories", ""),
    "attributes": ("item_attributes", {}),
    "embedding": ("item_embeddings", np.float32(0)),
    "value": ("item_values", np.float32("nan")),
    "available": ("item_available", np.True_),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Catalogue:
    """The items' ids and details, by item number. A `Log` has all these fields and methods."""

    if TYPE_CHECKING:  # `Log` declares this field, among its positional ones
        item_ids: list[str]

    # Each only if the catalogue has such a column.
    item_names: list[str] | None = None  # "" if unknown
    item_categories: list[str] | None = None  # "" if unknown; several are joined by "|"
    item_values: np.ndarray | None = None  # [items] float32, NaN if unknown
    item_descriptions: list[str] | None = None  # "" if unknown
    item_attributes: list[dict[str, str]] | None = None  # by column; joined as categories are
    item_embeddings: np.ndarray | None = None  # [items, size] float32, zeros if unknown
    item_available: np.ndarray | None = None  # [items] bool, true if unknown

    def label(self, item: int) -> str:
        """Return an item's id, with its name if it has one. Escape this text before showing it."""
        name = _text_at(self.item_names, item)
        return f"{self.item_ids[item]} ({name})" if name else self.item_ids[item]

    def categories(self, item: int) -> list[str]:
        """Return an item's categories, casefolded."""
        names = _text_at(self.item_categories, item).casefold().split(VALUE_SEPARATOR)
        return list(filter(None, map(str.strip, names)))

    @cached_property
    def category_items(self) -> dict[str, np.ndarray]:
        """The items of each category, by its casefolded name."""
        members: dict[str, list[int]] = {}
        for item in range(len(self.item_categories or ())):
            for name in self.categories(item):
                members.setdefault(name, []).append(item)
        return {name: np.array(items) for name, items in members.items()}

    @cached_property
    def content(self) -> "ContentIndex":
        """The vectors of what the catalogue says of each item."""
        from hgru_gym.data.content import ContentIndex  # `hgru prepare` starts without SciPy

        return ContentIndex(
            self.item_ids,
            (self.item_names, self.item_descriptions),
            self.item_categories,
            self.item_attributes,
            self.item_embeddings,
            vars(self).setdefault("_counted", {}),  # it outlives a change to the catalogue
        )

    def item_rows(self) -> list[ItemRow]:
        """Return the catalogue as rows for `update_items`. There are none without a catalogue."""
        rows: list[Any] = [{"item": item} for item in self.item_ids]
        for key, (name, _) in _DETAILS.items():
            if (column := getattr(self, name)) is not None:
                for row, value in zip(rows, column, strict=False):
                    row[key] = value
        return [row for row in rows if len(row) > 1]

    def update_items(self, rows: Sequence[ItemRow]) -> None:
        """Add new items and change the details of others, in place. A later row wins.

        A detail that a row lacks, or gives as None, stays as it is. Of the fields, only `item_ids`
        is mutated, so a copy of a log needs its own list there and may share the rest.
        """
        numbers = {item: number for number, item in enumerate(self.item_ids)}
        items = [numbers.setdefault(row["item"], len(numbers)) for row in rows]
        changed = {}
        for key, (name, blank) in _DETAILS.items():
            pairs = zip(items, rows, strict=True)
            if given := [(item, row[key]) for item, row in pairs if row.get(key) is not None]:
                changed[name] = _updated_column(getattr(self, name), blank, len(numbers), given)
        self.item_ids.extend(list(numbers)[len(self.item_ids) :])
        vars(self).update(changed)
        if changed.keys() - {"item_values", "item_available"}:
            vars(self).pop("content", None)
            vars(self).pop("category_items", None)


def _text_at(column: list[str] | None, item: int) -> str:
    # A recommender's log gains items that no column has an entry for.
    return column[item] if column and item < len(column) else ""


def _updated_column(old: Any, blank: Any, size: int, given: list[tuple[int, Any]]) -> Any:
    """Return a copy of one of the catalogue's columns, with `size` entries and the `given` ones."""
    old = [] if old is None else old
    column: Any
    if isinstance(blank, np.generic):
        shape = np.shape(old[0] if len(old) else given[0][1])
        require(
            all(np.shape(value) == shape for _, value in given),
            "The items' embeddings differ in length: give each the same number of values.",
        )
        column = np.full((size, *shape), blank)
    else:
        column = [blank] * size
    if len(old):
        column[: len(old)] = old
    for item, value in given:
        column[item] = column[item] | value if isinstance(blank, dict) else value
    return column
