"""Tables with a header, in any kind of file, as lazy frames with one column per role."""

import csv
import glob
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import fastexcel
import polars as pl

from hgru_gym.data.columns import Columns
from hgru_gym.data.ledger import Ledger
from hgru_gym.data.reading.files import as_utf8, content_suffix, uncompressed
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError

SEPARATORS = ",\t;| "
HEADER_LINES = 50  # how far down a title may push the header
EMPTY_LOG = "The log is empty: it needs one row per event, with a user, an item and a time."
JSON_KEY_LINES = 10_000  # how many records are searched for keys


@dataclass(frozen=True)
class TableReader:
    """Opens the parts of one log. Its frames may read from `scratch` until they are collected."""

    settings: DataSettings
    columns: Columns
    scratch: Path
    ledger: Ledger

    def file(self, path: Path) -> pl.LazyFrame:
        suffix = content_suffix(path)
        if suffix in (".parquet", ".pq"):
            return self.frame(pl.scan_parquet(uncompressed(path, self.scratch), glob=False))
        if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
            return self._workbook(uncompressed(path, self.scratch))
        if suffix in (".jsonl", ".ndjson", ".json"):
            return self._json_lines(self.text(path))
        return self._delimited(self.text(path))

    def text(self, path: Path) -> Path:
        """A plain UTF-8 file with the text of `path`."""
        plain = uncompressed(path, self.scratch)
        return as_utf8(plain, self.settings.encoding, self.scratch, self.ledger)

    def frame(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        return frame.select(self._select(frame.collect_schema().names()))

    def pandas_frame(self, frame: Any) -> pl.LazyFrame:
        # Column by column, as polars refuses objects of mixed types even where we never look.
        columns = {}
        for role, position in self._find([str(name) for name in frame.columns]).items():
            column = frame.iloc[:, position]
            columns[role] = pl.from_pandas(
                column.astype("string") if column.dtype == "O" else column
            )
        return pl.LazyFrame(columns)

    def _find(self, header: Sequence[str]) -> dict[str, int]:
        positions, notices = self.columns.find(header)
        for notice in notices:
            self.ledger.notice(notice)
        return positions

    def _select(self, header: Sequence[str]) -> list[pl.Expr]:
        return [pl.nth(position).alias(role) for role, position in self._find(header).items()]

    def _likeness(self, row: Sequence[str]) -> tuple[int, bool]:
        """How much a row looks like the header."""
        return len(self.columns.candidates(row)), sum(map(bool, row)) > 1

    def _delimited(self, path: Path) -> pl.LazyFrame:
        with path.open(encoding="utf-8", newline="\n") as file:
            lines = [line.strip("\r\n") for line in islice(file, HEADER_LINES)]
        rows = [
            (number, separator, next(csv.reader([line], delimiter=separator)))
            for separator in SEPARATORS
            for number, line in enumerate(lines)
            if line.strip() and (separator in line or separator == ",")
            # "user id, item id" is not a header of four columns.
            if separator != " " or not any(other in line for other in SEPARATORS[:-1])
        ]
        if not rows:
            raise InputError(EMPTY_LOG)
        number, separator, header = max(rows, key=lambda row: self._likeness(row[2]))
        # Polars checks the width of a row only if every column is read, so read one too many.
        overflow = (pl.nth(len(header)) > " ").alias("overflow")  # a final ", " is harmless
        return pl.scan_csv(
            path,
            has_header=False,
            skip_lines=number + 1,
            separator=separator,
            quote_char='"' if self.settings.quoted else None,
            schema={str(position): pl.String for position in range(len(header) + 1)},
            missing_columns="insert",
            extra_columns="ignore",
            truncate_ragged_lines=True,
            glob=False,
        ).select(*self._select(header), overflow)

    def _json_lines(self, path: Path) -> pl.LazyFrame:
        with path.open(encoding="utf-8") as file:
            records = [json.loads(line) for line in islice(file, JSON_KEY_LINES) if line.strip()]
        if not all(isinstance(record, dict) for record in records):
            raise InputError("A JSON log must be JSON Lines: write one object on each line.")
        # Read as text, so that no id passes through a float.
        schema = {key: pl.String for record in records for key in record}
        return self.frame(pl.scan_ndjson(glob.escape(str(path)), schema=schema))

    def _workbook(self, path: Path) -> pl.LazyFrame:
        """Every sheet with the log's columns, since a sheet holds only a million rows."""
        workbook = fastexcel.read_excel(path.read_bytes())
        tables = []
        for name in workbook.sheet_names:
            sheet = workbook.load_sheet(name, header_row=None, dtypes="string").to_polars()
            if rows := sheet.head(HEADER_LINES).fill_null("").rows():
                header = max(rows, key=self._likeness)
                tables.append((header, sheet.lazy().slice(rows.index(header) + 1)))
        if not tables:
            raise InputError(EMPTY_LOG)
        best = max(self._likeness(header) for header, _ in tables)
        tables = [table for table in tables if self._likeness(table[0]) == best]
        if len(workbook.sheet_names) > 1:
            self.ledger.notice(
                f"Read {len(tables)} of the workbook's {len(workbook.sheet_names)} sheets: "
                "those with the log's columns."
            )
        return pl.concat(
            [body.select(self._select(header)) for header, body in tables], how="diagonal"
        )
