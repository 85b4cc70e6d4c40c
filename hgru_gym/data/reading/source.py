"""From a path or a frame to one compact table in memory."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import polars as pl

from hgru_gym.data.columns import Columns, MissingColumnsError
from hgru_gym.data.ledger import Ledger
from hgru_gym.data.limits import check_rows
from hgru_gym.data.reading import ids
from hgru_gym.data.reading.files import LIKE_A_NOTE, content_suffix, list_parts
from hgru_gym.data.reading.formats import FORMATS, scan_lines
from hgru_gym.data.reading.tables import EMPTY_LOG, Part, TableReader, count_rows
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

Source: TypeAlias = "str | Path | pl.DataFrame | pl.LazyFrame | pd.DataFrame"

ID_ROLES = ("user", "item", "session", "event")
TEXT_ROLES = (*ID_ROLES, "name", "category")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".pq", ".jsonl", ".ndjson", ".xlsx")


def load_table(
    source: Source, settings: DataSettings, ledger: Ledger, columns: Columns | None = None
) -> pl.DataFrame:
    """The rows in file order, with one column per role (by default, a log's) and the ids packed.

    If there are several parts, the column `part` names each row's.
    """
    layout = FORMATS[settings.format]
    name = repr(str(source)) if isinstance(source, str | Path) else "the frame"
    with _explained(name, settings), tempfile.TemporaryDirectory() as scratch:
        columns = columns or Columns.wanted(settings, layout.columns)
        parts = open_parts(source, TableReader(settings, columns, Path(scratch), ledger))
        check_rows(sum(part.rows for part in parts))
        frame = layout.convert(_join(parts))
        if settings.ignore_sessions and "user" in frame.collect_schema():
            frame = frame.drop("session", strict=False)
        packed = [ids.pack(role) for role in ID_ROLES if role in frame.collect_schema()]
        table = frame.with_columns(packed).collect(engine="streaming")
        flags = [flag for flag in ("overflow", "malformed") if flag in table]
        is_flagged = any(table[flag].cast(pl.Boolean).any() for flag in flags)
        if is_flagged or len(table) != sum(part.rows for part in parts):
            for part in parts:
                _audit(part, settings, ledger)
    return table.drop(flags)


def open_parts(source: Source, reader: TableReader) -> list[Part]:
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return [reader.frame(source.lazy())]
    if not isinstance(source, str | Path):
        if not hasattr(source, "iloc"):
            raise InputError(
                f"A log is a path or a polars or pandas frame, not a {type(source).__name__}."
            )
        return [reader.pandas_frame(source)]
    path = Path(source).expanduser()
    files = list_parts(path, reader.scratch, reader.ledger)
    notes = {file for file in files if file != path and LIKE_A_NOTE.match(file.name)}
    suffixes = {*TABLE_SUFFIXES, *(content_suffix(file) for file in set(files) - notes)} - {""}
    parts = []
    for file in files:
        name = str(file.relative_to(path)) if path in file.parents else file.name
        try:
            if file in notes and content_suffix(file) not in suffixes:
                raise MissingColumnsError
            for part in _open_file(file, reader):
                parts.append(replace(part, name=f"{name}: {part.name}" if part.name else name))
        except InputError as error:
            if file not in notes or not isinstance(error, MissingColumnsError):
                raise error if file == path else InputError(f"In {name!r}: {error}") from None
            reader.ledger.skip("notes and markers without the log's columns")
    if not parts:
        raise InputError(EMPTY_LOG)
    return parts


def _open_file(file: Path, reader: TableReader) -> list[Part]:
    if (parse_lines := FORMATS[reader.settings.format].parse_lines) is None:
        return reader.file(file)
    frame = parse_lines(scan_lines(reader.text(file)))
    return [Part(frame, count_rows(frame))]


def _join(parts: list[Part]) -> pl.LazyFrame:
    """The parts end to end, without repeated headers, and with their ids as text."""
    frames = [part.frame for part in parts]
    schemas = [frame.collect_schema() for frame in frames]
    for role in ("user", "session"):
        if len({role in schema for schema in schemas}) > 1:
            raise InputError(
                f"Only some parts of the log have a {role} column: give them all the same columns."
            )
    for role, dtype in (column for schema in schemas for column in schema.items()):
        if dtype.is_nested() or dtype == pl.Object:
            way_out = "give each row one plain value"
            if "time" in schemas[0]:
                way_out += f", or name another column with --data.{role}_column"
            raise InputError(f"The {role} column holds {dtype.base_type()} values: {way_out}.")
    # A common type for numbers and dates would read the one as the other.
    times_differ = len({schema.get("time") for schema in schemas}) > 1
    names = pl.Enum(list(dict.fromkeys(part.name for part in parts)))
    for at, (frame, schema) in enumerate(zip(frames, schemas, strict=True)):
        if "header" in schema:
            frame = frame.filter(~pl.col("header")).drop("header")
        frames[at] = frame.with_columns(
            *(ids.as_text(frame, role) for role in TEXT_ROLES if role in schema),
            *([pl.col("time").cast(pl.String)] if times_differ else []),
            *([pl.lit(parts[at].name, names).alias("part")] if len(parts) > 1 else []),
        )
    return pl.concat(frames, how="diagonal_relaxed")


def _audit(part: Part, settings: DataSettings, ledger: Ledger) -> None:
    """Counts a part's repeated headers, and refuses it if any other row went astray."""
    flags = pl.col("^(row|header|overflow|malformed)$")
    rows = part.frame.with_row_index("row").select(flags).collect(engine="streaming")
    if "overflow" in rows and rows["overflow"].any():
        row = rows["overflow"].arg_true()[0]
        line = "" if part.first_line is None else f" (line {part.first_line + row:,})"
        raise InputError(
            f"Row {row + 1:,} of {part.name!r}{line} has more fields than the header: "
            "put quotes around values that hold the separator."
        )
    if "malformed" in rows and (count := rows["malformed"].count()):
        raise InputError(
            f"Line {rows['malformed'].drop_nulls().sort()[0]:,} of {part.name!r}, and {count:,} in "
            f"all, lack the layout of --format {settings.format}: correct them, or choose another."
        )
    if len(rows) != part.rows:
        raise InputError(
            f"{part.name!r} has {part.rows:,} rows, but {len(rows):,} were read: check its quotes "
            "and its line ends or, if quotes are plain characters, pass --data.quoted false."
        )
    if "header" in rows:
        ledger.skip("header lines among the rows", int(rows["header"].sum()))


@contextmanager
def _explained(name: str, settings: DataSettings) -> Iterator[None]:
    """Turns a library's complaint about a file into one line."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each parser and decompressor has exception types of its own
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:160].rstrip(".")
        if isinstance(error, UnicodeError) or "utf-8" in cause.lower():
            way_out = "if it is a text file, name its encoding with --data.encoding"
        elif "CSV malformed" in cause or "as dtype `str`" in str(error):
            way_out = "close its quotes or, if they are plain characters, pass --data.quoted false"
        elif getattr(error, "errno", None) == errno.ENOSPC:
            way_out = "make room for an unpacked copy, or point TMPDIR to a larger disk"
        elif settings.format:
            way_out = f"check that it is whole and has the layout of --format {settings.format}"
        else:
            way_out = "check that it is a whole, readable CSV, TSV, Parquet, JSON Lines or xlsx log"
        raise InputError(f"Cannot read {name} ({cause}): {way_out}.") from error
