"""Tables in any kind of file, as lazy frames with one column per role."""

import csv
import glob
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import fastexcel
import numpy as np
import polars as pl

from hgru_gym.data.columns import USUAL_NAMES, Columns, look_alike
from hgru_gym.data.ledger import Ledger
from hgru_gym.data.limits import MAX_TYPES
from hgru_gym.data.reading.files import as_utf8, content_suffix, new_file, survey, uncompressed
from hgru_gym.data.reading.guests import refuse_overlooked_users
from hgru_gym.data.reading.quotes import Quoting
from hgru_gym.data.reading.times import finer_columns
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError

SEPARATORS = ",\t;| "
HEADER_LINES = 50  # how far down a title may push the header
EMPTY_LOG = "The log is empty: it needs one row per event, with a user, an item and a time."
JSON_KEY_LINES = 10_000  # how many records are searched for keys
SAMPLE_ROWS = 2000  # how many rows show what the other columns hold


@dataclass(frozen=True, eq=False)
class Part:
    """A file, a sheet or a frame.

    Args:
        frame: A column for each role. Optional flags mark the rows that repeat the `header`, and
            those that `overflow` it.
        rows: How many rows it must give. For text, they are counted apart from the parser.
        name: What messages call it.
        first_line: The number of its first row's line, if each row is one line.
    """

    frame: pl.LazyFrame
    rows: int
    name: str = ""
    first_line: int | None = None


def count_rows(frame: pl.LazyFrame) -> int:
    return int(frame.select(pl.len()).collect().item())


@dataclass(frozen=True)
class TableReader:
    """Opens the parts of one log. Its frames may read from `scratch` until they are collected."""

    settings: DataSettings
    columns: Columns
    scratch: Path
    ledger: Ledger

    def file(self, path: Path) -> list[Part]:
        suffix = content_suffix(path)
        if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
            return self._workbook(uncompressed(path, self.scratch))
        if suffix in (".parquet", ".pq"):
            return [self.frame(pl.scan_parquet(uncompressed(path, self.scratch), glob=False))]
        if suffix in (".jsonl", ".ndjson", ".json"):
            return [self._json_lines(self.text(path))]
        return [self._delimited(self.text(path))]

    def text(self, path: Path) -> Path:
        """A plain UTF-8 file with the text of `path`."""
        plain = uncompressed(path, self.scratch)
        return as_utf8(plain, self.settings.encoding, self.scratch, self.ledger)

    def frame(self, frame: pl.LazyFrame) -> Part:
        header = frame.collect_schema().names()
        return Part(frame.select(self._select(header, frame)), count_rows(frame))

    def pandas_frame(self, frame: Any) -> Part:
        # Column by column, as those that we never look at may hold anything.
        positions = self._find(
            [str(name) for name in frame.columns],
            lambda at: _from_pandas(frame.iloc[:SAMPLE_ROWS, at].astype("string")),
        )
        columns = {
            role: _from_pandas(frame.iloc[:, at].rename(role)) for role, at in positions.items()
        }
        return Part(pl.LazyFrame(columns), len(frame))

    def _find(self, header: Sequence[str], sample: Callable[[int], pl.Series]) -> dict[str, int]:
        """Each role's position: by name, and by the first values where names may mislead."""
        positions, notices = self.columns.find(header)
        others = [at for at in range(len(header)) if at not in positions.values()]
        if others and "time" in positions and not self.columns.is_named("time"):
            clocks = self.columns.candidates(header)["time"]
            if finer := finer_columns(positions["time"], others, clocks, sample, self.settings):
                positions |= finer
                notices = [notice for notice in notices if "--data.time_column" not in notice]
                notices.append(f"The time of day is read from column {header[finer['time']]!r}.")
        if "user" in self.columns.required and "user" not in positions:
            rest = {header[at]: sample(at) for at in others if at != positions["time"]}
            session = positions["session"]
            refuse_overlooked_users(sample(session).alias(header[session]), rest)
        taken = [positions.get(role) for role in USUAL_NAMES]
        for at in Columns({"event": self.columns.types}, ()).candidates(header).get("event", ()):
            if at not in taken and _may_be_types(sample(at)):
                positions.setdefault("event", at)
        for notice in notices:
            self.ledger.notice(notice)
        return positions

    def _select(self, header: Sequence[str], body: pl.LazyFrame) -> list[pl.Expr]:
        """The columns by role and, if they are all text, the flag for a repeated header."""
        head = body.head(SAMPLE_ROWS)
        positions = self._find(header, lambda at: head.select(pl.nth(at)).collect().to_series())
        columns = [pl.nth(at).alias(role) for role, at in positions.items()]
        types = body.collect_schema().dtypes()
        if any(header) and all(types[at] == pl.String for at in positions.values()):
            # Files that were joined end to end each bring a byte-order mark.
            marks = {at: ["", "\ufeff"] if at == 0 else [""] for at in positions.values()}
            is_name = (
                pl.any_horizontal(pl.nth(at).eq_missing(mark + header[at]) for mark in marks[at])
                for at in marks
            )
            columns.append(pl.all_horizontal(is_name).alias("header"))
        return columns

    def _header(self, rows: Sequence[Sequence[str]]) -> tuple[Sequence[str], int]:
        """The header and where the body starts. No event may stand above them."""
        header, start = self.columns.locate(rows)
        key = self.columns.find(header)[0][self.columns.key]
        above = rows[: start - any(header)]
        for number, row in enumerate(above, 1):
            is_full = sum(map(bool, row)) >= len(self.columns.required)
            if is_full and any(look_alike(row, below, key) for below in rows[start:]):
                raise InputError(
                    f"Line {number} looks like an event, but stands above the header in line "
                    f"{start}: move the header to the top, or remove the line."
                )
        self.ledger.skip("lines above the header", len(above))
        return header, start

    def _delimited(self, path: Path) -> Part:
        with path.open(encoding="utf-8", newline="\n") as file:
            lines = [line.strip("\r\n") for line in islice(file, HEADER_LINES)]
        if not any(map(str.strip, lines)):
            raise InputError(EMPTY_LOG)
        readings = {
            separator: [_cells(line, separator) for line in lines] for separator in SEPARATORS
        }
        separator = max(
            readings, key=lambda mark: self.columns.likeness(self.columns.locate(readings[mark])[0])
        )
        header, start = self._header(readings[separator])
        line_count, has_quotes = survey(path)
        rows = line_count - start
        first_line: int | None = start + 1
        positions, _ = self.columns.find(header)
        quoting = Quoting(separator, len(header), positions.values(), positions[self.columns.key])
        if self.settings.quoted and has_quotes and not quoting.is_regular(path, start):
            copy = new_file(self.scratch)
            rows, line_count = quoting.rewrite(path, start, copy)
            self.ledger.skip("line breaks inside quoted fields", line_count - rows)
            path, start, first_line = copy, 0, first_line if rows == line_count else None
        body = pl.scan_csv(
            path,
            has_header=False,
            skip_lines=start,
            separator=separator,
            quote_char='"' if self.settings.quoted else None,
            # Polars checks the width of a row only if every column is read, so read one too many.
            schema={str(position): pl.String for position in range(len(header) + 1)},
            missing_columns="insert",
            extra_columns="ignore",
            truncate_ragged_lines=True,
            glob=False,
        )
        overflow = (pl.nth(len(header)) > " ").alias("overflow")  # a final ", " is harmless
        return Part(body.select(*self._select(header, body), overflow), rows, "", first_line)

    def _json_lines(self, path: Path) -> Part:
        with path.open(encoding="utf-8") as file:
            lines = enumerate(islice(file, JSON_KEY_LINES), 1)
            records = [_record(line, number) for number, line in lines if line.strip()]
        # Read as text, so that no id passes through a float.
        schema = {key: pl.String for record in records for key in record}
        part = self.frame(pl.scan_ndjson(glob.escape(str(path)), schema=schema))
        is_full = pl.col("line").str.contains(r"\S")
        counts = pl.scan_lines(path, glob=False).select(full=is_full.sum(), blank=(~is_full).sum())
        rows, blank = counts.collect(engine="streaming").row(0)
        self.ledger.skip("blank rows", blank)
        return replace(part, rows=rows)

    def _workbook(self, path: Path) -> list[Part]:
        """Every sheet with the log's columns, since a sheet holds only a million rows."""
        workbook = fastexcel.read_excel(path.read_bytes())
        sheets = {
            name: workbook.load_sheet(name, header_row=None, dtypes="string").to_polars()
            for name in workbook.sheet_names
        }
        heads = {
            name: sheet.head(HEADER_LINES).fill_null("").rows() for name, sheet in sheets.items()
        }
        headers = {name: self.columns.locate(rows)[0] for name, rows in heads.items() if rows}
        if not headers:
            raise InputError(EMPTY_LOG)
        best = max(headers, key=lambda name: self.columns.likeness(headers[name]))
        positions, _ = self.columns.find(headers[best])
        event = heads[best][-1]
        positions.pop("value", None)  # values come in any shape
        telling = [at for at in positions.values() if look_alike(event, event, at)]
        parts = []
        for name in headers:
            is_event = [all(look_alike(row, event, at) for at in telling) for row in heads[name]]
            if not self.columns.missing(headers[name]):
                header, start = self._header(heads[name])
            elif telling and is_event[0] and sheets[name].width == len(event):
                header, start = headers[best], 0  # the rows go on, with no header of their own
            elif telling and any(is_event) and sheets[name].width >= len(event):
                raise InputError(
                    f"The sheet {name!r} has rows like those of {best!r}, but not its header: "
                    "give both the same header, or remove the sheet."
                )
            else:
                continue
            body = sheets[name].slice(start)
            frame = body.lazy().select(self._select(header, body.lazy()))
            parts.append(Part(frame, len(body), name if len(sheets) > 1 else ""))
        self.ledger.skip("sheets without the log's columns", len(sheets) - len(parts))
        return parts


def _may_be_types(sample: pl.Series) -> bool:
    dtype = sample.dtype
    is_plain = dtype.is_numeric() or dtype in (pl.String, pl.Categorical, pl.Enum, pl.Boolean)
    return is_plain and sample.n_unique() <= MAX_TYPES


def _record(line: str, number: int) -> dict:
    with suppress(ValueError):
        if isinstance(record := json.loads(line), dict):
            return record
    raise InputError(f"Cannot read line {number:,} as JSON Lines: write one object on each line.")


def _cells(line: str, separator: str) -> list[str]:
    # "user id, item id" is not a header of four columns.
    if separator == " " and any(other in line for other in SEPARATORS[:-1]):
        return [line]
    return next(csv.reader([line], delimiter=separator))


def _from_pandas(column: Any) -> pl.Series:
    """`pl.from_pandas` needs pyarrow for text, and refuses objects of mixed types."""
    if getattr(column.dtype, "tz", None):
        column = column.dt.tz_convert(None)
    if column.name == "event" and column.dtype == object:
        column = column.astype("string")  # lists cannot be factorized
    codes, distinct = column.factorize()
    values = np.asarray(distinct)
    if values.dtype.kind in "mM":
        values = values.astype(f"{values.dtype.kind}8[us]")
    series = pl.Series(map(str, values), dtype=pl.String) if values.dtype == object else values
    return pl.Series(series).gather(pl.Series(codes).replace(-1, None))
