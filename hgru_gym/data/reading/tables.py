"""The tables in any kind of file or frame, each as a header and a lazy body."""

import csv
import glob
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import fastexcel
import numpy as np
import polars as pl

from hgru_gym.data.ledger import Ledger
from hgru_gym.data.reading import files
from hgru_gym.data.reading.columns import OPTIONAL_ROLES, Columns, look_alike
from hgru_gym.data.reading.formats import scan_lines, split_line
from hgru_gym.errors import InputError, NoEventsError, require

SEPARATORS = ("::", ",", "\t", ";", "|", " ")
HEADER_LINES = 50  # how far down a title may push the header
JSON_KEY_LINES = 10_000  # how many records are searched for keys
EMPTY_LOG = "The log is empty: it needs one row per event, with a user, an item and a time."


class Table(NamedTuple):
    """A file, a sheet or a frame."""

    header: Sequence[str]
    body: pl.LazyFrame  # its first columns are those of the header
    name: str = ""
    first_line: int | None = None  # for text, if one more column holds each row's surplus fields


def frame_table(frame: pl.LazyFrame, name: str = "") -> Table:
    """Return a frame as a table in which each field of an object is a column, such as `a.b`."""
    leaves = dict(
        leaf
        for at, (column, dtype) in enumerate(frame.collect_schema().items())
        for leaf in _leaves(column, pl.nth(at), dtype)
    )
    body = frame.select(leaf.alias(str(at)) for at, leaf in enumerate(leaves.values()))
    return Table(list(leaves), body, name)


def _leaves(name: str, column: pl.Expr, dtype: Any) -> Iterator[tuple[str, pl.Expr]]:
    if dtype == pl.Struct:
        for at, field in enumerate(dtype.fields):
            yield from _leaves(f"{name}.{field.name}", column.struct[at], field.dtype)
    elif dtype == pl.List and dtype.inner.is_nested():
        for path, leaf in _leaves(name, pl.element(), dtype.inner):
            yield path, column.list.eval(leaf)
    elif dtype != pl.Object:
        yield name, column


def from_pandas(frame: Any) -> pl.LazyFrame:
    """Convert a pandas frame. `pl.from_pandas` needs pyarrow, and refuses mixed types."""
    columns = {}
    for name, column in frame.items():
        if getattr(column.dtype, "tz", None):
            column = column.dt.tz_convert(None)
        if isinstance(column.dtype, np.dtype) and column.dtype != object:
            values = column.to_numpy("M8[us]" if column.dtype.kind == "M" else None)
        else:
            values = column.astype(object).where(column.notna(), None).tolist()
        with suppress(TypeError, ValueError, pl.exceptions.PolarsError):  # it may hold anything
            columns[str(name)] = pl.Series(values, strict=False)
    return pl.LazyFrame(columns)


@dataclass
class TableReader:
    """Opens the files of one log. Its tables may read from `scratch` until they are collected."""

    columns: Columns
    scratch: Path
    ledger: Ledger

    def open(self, path: Path) -> list[Table]:
        """Return the tables in a file, whose suffix tells its kind, or in a Delta table."""
        if path.is_dir():
            return _delta(path)
        suffix, path = files.content_suffix(path), files.uncompressed(path, self.scratch)
        if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
            return self._workbook(path)
        if suffix in (".parquet", ".pq"):
            return [frame_table(pl.scan_parquet(path, glob=False))]
        read = self._json if suffix in (".jsonl", ".ndjson", ".json") else self._delimited
        return [read(self.text(path))]

    def text(self, path: Path) -> Path:
        """Return a plain UTF-8 file with the text of `path`."""
        plain = files.uncompressed(path, self.scratch)
        return files.as_utf8(plain, self.columns.settings.encoding, self.scratch, self.ledger)

    def _header(self, rows: Sequence[Sequence[str]]) -> tuple[Sequence[str], int, int]:
        """Return the header, where the body starts, and the position of the key column."""
        header, start = self.columns.locate(rows)
        key = self.columns.candidates(header).get(self.columns.key, [0])[0]
        above = rows[: start - any(header)]
        for number, row in enumerate(above, 1):
            is_full = sum(map(bool, row)) >= len(self.columns.required)
            if is_full and any(look_alike(row, below, key) for below in rows[start:]):
                raise InputError(
                    f"Line {number} looks like an event, but stands above the header in line "
                    f"{start}: move the header to the top, or remove the line."
                )
        self.ledger.skip("lines above the header", len(above))
        return header, start, key

    def _delimited(self, path: Path) -> Table:
        with path.open(encoding="utf-8", newline="\n") as file:
            lines = [line.strip("\r\n") for line in islice(file, HEADER_LINES)]
        require(any(map(str.strip, lines)), EMPTY_LOG, NoEventsError)
        readings = {mark: [_cells(line, mark) for line in lines] for mark in SEPARATORS}

        def likeness(mark: str) -> tuple[tuple[int, bool], bool]:
            header, start = self.columns.locate(readings[mark])
            is_even = all(len(row) == len(header) for row in readings[mark][start:] if any(row))
            return self.columns.likeness(header), is_even and len(header) > 1

        separator = max(readings, key=likeness)
        header, start, key = self._header(readings[separator])
        # Polars checks the width of a row only if every column is read, so read one too many.
        names = [str(at) for at in range(len(header) + 1)]
        if separator == "::":
            body = scan_lines(path).slice(start).select(split_line("::", names))
        else:
            is_quoted = self.columns.settings.quoted
            if is_quoted and files.has_irregular_quotes(path, separator):
                path = files.with_all_fields_quoted(
                    path, start, separator, len(header), key, self.scratch
                )
            body = pl.scan_csv(
                path,
                has_header=False,
                skip_lines=start,
                separator=separator,
                quote_char='"' if is_quoted else None,
                schema=dict.fromkeys(names, pl.String),
                missing_columns="insert",
                extra_columns="ignore",
                truncate_ragged_lines=True,
                glob=False,
            )
        may_spill = self._ends_in_a_list(header, readings[separator][start:])
        return Table(header, body, first_line=None if may_spill else start + 1)

    def _ends_in_a_list(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
        """Return whether every row's last column spills over, and cannot have moved one we read."""
        used = {role: found[0] for role, found in self.columns.candidates(header).items()}
        last = max(used.values(), default=0)
        # Either no unread column comes earlier, or a shift would leave the times unreadable.
        is_safe = last < len(header) - 1 and last in (len(used) - 1, used.get("time"))
        return is_safe and len(rows) > 1 and all(any(row[len(header) :]) for row in rows if row)

    def _json(self, path: Path) -> Table:
        with path.open(encoding="utf-8") as file:
            lines = [line for line in islice(file, JSON_KEY_LINES) if line.strip()]
        if not lines or re.fullmatch(r"\s*\{.*\}\s*", lines[0]):
            records = json.loads(f"[{','.join(lines)}]")
        else:  # one document, as a rule an array of records
            document = json.loads(path.read_bytes(), parse_constant=lambda nan: None)
            records = document if isinstance(document, list) else [document]
            path = files.new_file(self.scratch)
            path.write_text("\n".join(map(json.dumps, records)), "utf-8")
        record_type = _json_type(records[:JSON_KEY_LINES])
        require(bool(records), EMPTY_LOG, NoEventsError)
        require(record_type == pl.Struct, "Each record in JSON or JSON Lines must be an object.")
        return frame_table(pl.scan_ndjson(glob.escape(str(path)), schema=dict(record_type)))

    def _workbook(self, path: Path) -> list[Table]:
        """Return every sheet with the log's columns, since a sheet holds only a million rows."""
        workbook = fastexcel.read_excel(path.read_bytes())
        sheets = {
            name: workbook.load_sheet(name, header_row=None, dtypes="string").to_polars()
            for name in workbook.sheet_names
        }
        heads = {name: x.head(HEADER_LINES).fill_null("").rows() for name, x in sheets.items()}
        headers = {name: self.columns.locate(rows)[0] for name, rows in heads.items() if rows}
        require(bool(headers), EMPTY_LOG, NoEventsError)
        best = max(headers, key=lambda name: self.columns.likeness(headers[name]))
        found = self.columns.candidates(headers[best])
        roles, event = found.keys() - OPTIONAL_ROLES, heads[best][-1]
        # The columns whose digits tell an event from other rows. Values come in any shape.
        telling = [found[role][0] for role in roles - {"value"}]
        telling = [at for at in telling if look_alike(event, event, at)] or [0]
        tables = []
        for name, header in headers.items():
            is_event = [all(look_alike(row, event, at) for at in telling) for row in heads[name]]
            if roles <= self.columns.candidates(header).keys():
                header, start, _ = self._header(heads[name])
            elif is_event[0] and len(header) == len(event):
                header, start = headers[best], 0  # the rows continue, with no header of their own
            elif any(is_event) and len(header) >= len(event):
                raise InputError(
                    f"The sheet {name!r} has rows like those of {best!r}, but not its header: "
                    "give both the same header, or remove the sheet."
                )
            else:
                continue
            tables.append(Table(header, sheets[name].lazy().slice(start), name))
        self.ledger.skip("sheets without the log's columns", len(sheets) - len(tables))
        return tables


def _delta(path: Path) -> list[Table]:
    """Return the files of a Delta table's latest version, oldest first."""
    require(
        find_spec("deltalake") is not None,
        "A Delta table needs deltalake: install it with `pip install 'hgru-gym[delta]'`.",
    )
    from deltalake import DeltaTable

    # `pl.scan_delta` refuses V2 checkpoints and column mapping. With these options, deltalake
    # gives a batch for each file, newest first, so that tied events keep their order.
    options = {
        "datafusion.execution.target_partitions": "1",
        "datafusion.execution.batch_size": str(2**24),
    }
    batches = list(DeltaTable(path).scan(session_config=options))
    return [
        frame_table(pl.DataFrame(batch).lazy(), f"file {number}")
        for number, batch in enumerate(reversed(batches), 1)
    ]


def _json_type(values: list) -> Any:
    """Return the type of some JSON values, with text at its leaves so that no id is rounded."""
    values = [value for value in values if value is not None]
    kinds = set(map(type, values))
    if kinds == {dict} and (keys := dict.fromkeys(chain(*values))):
        return pl.Struct({key: _json_type([value.get(key) for value in values]) for key in keys})
    return pl.List(_json_type(list(chain(*values)))) if kinds == {list} else pl.String


def _cells(line: str, separator: str) -> list[str]:
    # "user id, item id" is not a header of four columns.
    if separator == " " and any(other in line for other in SEPARATORS[:-1]):
        return [line]
    return line.split("::") if separator == "::" else next(csv.reader([line], delimiter=separator))
