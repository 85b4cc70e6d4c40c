"""From a path or a frame to one compact table in memory."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import polars as pl

from hgru_gym.data.columns import Columns
from hgru_gym.data.ledger import Ledger
from hgru_gym.data.limits import check_rows
from hgru_gym.data.reading import ids
from hgru_gym.data.reading.files import list_parts
from hgru_gym.data.reading.formats import FORMATS, scan_lines
from hgru_gym.data.reading.tables import EMPTY_LOG, TableReader
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

Source: TypeAlias = "str | Path | pl.DataFrame | pl.LazyFrame | pd.DataFrame"

ID_ROLES = ("user", "item", "session", "event")


def load_table(source: Source, settings: DataSettings, ledger: Ledger) -> pl.DataFrame:
    """The log's rows in file order, with one column per role and the ids packed."""
    layout = FORMATS[settings.format]
    name = repr(str(source)) if isinstance(source, str | Path) else "the frame"
    with _explained(name, settings), tempfile.TemporaryDirectory() as scratch:
        columns = Columns.wanted(settings, layout.columns)
        parts = _open_parts(source, TableReader(settings, columns, Path(scratch), ledger))
        check_rows(sum(part.select(pl.len()).collect().item() for part in parts))
        frame = layout.convert(_join(parts))
        if settings.ignore_sessions:
            frame = frame.drop("session", strict=False)
        packed = [ids.pack(role) for role in ID_ROLES if role in frame.collect_schema()]
        table = frame.with_columns(packed).collect(engine="streaming")
    _check_layout(table, settings)
    return table


def _open_parts(source: Source, reader: TableReader) -> list[pl.LazyFrame]:
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return [reader.frame(source.lazy())]
    if not isinstance(source, str | Path):
        if not hasattr(source, "iloc"):
            raise InputError(
                f"A log is a path or a polars or pandas frame, not a {type(source).__name__}."
            )
        return [reader.pandas_frame(source)]
    path = Path(source).expanduser()
    parse_lines = FORMATS[reader.settings.format].parse_lines
    parts = []
    for file in list_parts(path, reader.scratch):
        try:
            parts.append(
                parse_lines(scan_lines(reader.text(file))) if parse_lines else reader.file(file)
            )
        except InputError as error:
            raise error if file == path else InputError(f"In {file.name!r}: {error}") from None
    if not parts:
        raise InputError(EMPTY_LOG)
    return parts


def _join(parts: list[pl.LazyFrame]) -> pl.LazyFrame:
    """The parts end to end, with their ids as text."""
    schemas = [part.collect_schema() for part in parts]
    if len({"session" in schema for schema in schemas}) > 1:
        raise InputError(
            "Only some parts of the log have a session column: give them all the same columns."
        )
    for role, dtype in (column for schema in schemas for column in schema.items()):
        if dtype.is_nested() or dtype == pl.Object:
            raise InputError(
                f"The {role} column holds {dtype.base_type()} values: give the log one row per "
                f"event, or name another column with --data.{role}_column."
            )
    # A common type for numbers and dates would read the one as the other.
    times_differ = len({schema["time"] for schema in schemas}) > 1
    return pl.concat(
        [
            part.with_columns(
                *(ids.as_text(part, role) for role in ID_ROLES if role in schema),
                pl.col("time").cast(pl.String) if times_differ else pl.col("time"),
            )
            for part, schema in zip(parts, schemas, strict=True)
        ],
        how="diagonal_relaxed",
    )


def _check_layout(table: pl.DataFrame, settings: DataSettings) -> None:
    if "overflow" in table and table["overflow"].any():
        raise InputError(
            f"Row {table['overflow'].arg_true()[0] + 1:,} below the header has more fields than "
            "the header: put quotes around values that hold the separator."
        )
    if "malformed" in table and table["malformed"].any():
        raise InputError(
            f"{table['malformed'].sum():,} of {len(table):,} rows do not have the layout of "
            f"--format {settings.format}: correct them, or choose another format."
        )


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
