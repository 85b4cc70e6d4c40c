"""From a path or a frame to one compact table in memory, with a column for each role."""

import errno
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias
from urllib.parse import unquote

import polars as pl

from hgru_gym._support.files import local_path
from hgru_gym.data.blocks import in_threads
from hgru_gym.data.ledger import Ledger
from hgru_gym.data.reading import ids
from hgru_gym.data.reading.columns import OPTIONAL_ROLES, Columns, MissingColumnsError
from hgru_gym.data.reading.files import LIKE_A_NOTE, content_suffix, first_line, list_parts
from hgru_gym.data.reading.formats import FORMATS, Format, recognise, scan_lines
from hgru_gym.data.reading.tables import EMPTY_LOG, Table, TableReader, frame_table, from_pandas
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError, NoEventsError, require

if TYPE_CHECKING:
    import pandas as pd

Source: TypeAlias = "str | Path | pl.DataFrame | pl.LazyFrame | pd.DataFrame"

MAX_ROWS = 600_000_000
SAMPLE_ROWS = 2000  # how many rows show what each column holds
ID_ROLES = ("user", "item", "session", "device", "event")
NOTE_SUFFIXES = ("", ".md", ".rst", ".html", ".pdf", ".docx")
NEGATIVE = r"^\s*[-\u2212(].*[1-9]|[1-9].*-\s*$"


def load_table(
    source: Source, settings: DataSettings, ledger: Ledger, columns: Columns | None = None
) -> tuple[pl.DataFrame, dict[str, pl.Series]]:
    """Return the rows in file order with a column for each role, and the ids that its codes index.

    The roles are a log's, unless `columns` gives others. If there are several parts, the column
    `part` names each row's.
    """
    name = repr(str(source)) if isinstance(source, str | Path) else "the frame"
    with _explained(name, settings), tempfile.TemporaryDirectory() as scratch:
        layout = FORMATS[settings.format]
        parts = _Parts(columns or Columns(settings, layout.columns), Path(scratch), ledger, layout)
        if isinstance(source, str | Path):
            parts.add_files(local_path(source))
        else:
            parts.add(frame_table(_as_lazy_frame(source)), name, {})
        frame = parts.layout.convert(parts.joined())
        packers = [ids.IdPacker(role) for role in ID_ROLES if role in frame.collect_schema()]
        for packer in packers:
            frame = packer.pack(frame)
        table = frame.collect(engine="streaming")
    if "malformed" in table and table["malformed"].count():
        cause = "does not have the layout of its --format: correct it, or choose another"
        if not parts.layout.parse_lines:  # so far, the column holds the part's first line
            row = pl.int_range(pl.len()).over("part" if "part" in table else pl.lit(0))
            table = table.with_columns(pl.col("malformed") + row)
            cause = "has more fields than the header: put quotes around values with the separator"
        first = table.drop_nulls("malformed").row(0, named=True)
        raise InputError(f"Line {first['malformed']:,} of {first.get('part', name)} {cause}.")
    loaded = table.drop("malformed", strict=False).to_dict()
    del table  # so that each role's keys are freed once they are unpacked
    names = {}

    def unpack(packer: ids.IdPacker) -> None:
        role = packer.role
        codes, names[role] = packer.unpack(loaded[role].to_numpy(), settings.missing_values)
        loaded[role] = pl.Series(codes)

    in_threads(unpack, packers)
    return pl.DataFrame(loaded), names


def _as_lazy_frame(source: object) -> pl.LazyFrame:
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return source.lazy()
    require(
        hasattr(source, "iloc"),
        f"A log is a path or a polars or pandas frame, not a {type(source).__name__}.",
    )
    return from_pandas(source)


@dataclass
class _Parts(TableReader):
    """The files, sheets or frames of one log, each reduced to a column for each role."""

    layout: Format
    frames: list[tuple[str, pl.LazyFrame]] = field(default_factory=list)
    positions: dict[tuple, dict] = field(default_factory=dict)  # of the roles, by header
    rows: int = 0

    def add_files(self, root: Path) -> None:
        """Add the tables in the files under `root`, and skip the notes among them."""
        paths = list_parts(root, self.scratch, self.ledger)
        columns = self.columns
        # A log whose time column is not named may be in a format that shows in its first line.
        if columns.key == "time" and "time" not in columns.named and paths and paths[0].is_file():
            self.layout = FORMATS[columns.settings.format or recognise(first_line(paths[0]))]
            columns.named = {**self.layout.columns, **columns.named}
        for path in paths:
            is_note = path != root and LIKE_A_NOTE.match(path.name)
            name = path.relative_to(root).as_posix() if root in path.parents else path.name
            # Hive's partitions, such as event_type=view/, are columns.
            below_root = path.as_posix().removeprefix(root.as_posix())
            partitions = {
                unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
                for key, value in re.findall("([^/=]+)=([^/]*)/", below_root)
            }
            try:
                if is_note and content_suffix(path) in NOTE_SUFFIXES:
                    raise MissingColumnsError
                if self.layout.parse_lines:
                    lines = scan_lines(self.text(path))
                    self.frames.append((name, self.layout.parse_lines(lines)))
                    continue
                for table in self.open(path):
                    self.add(table, f"{name}: {table.name}".removesuffix(": "), partitions)
            except InputError as error:
                if not (is_note and isinstance(error, MissingColumnsError)):
                    raise error if path == root else type(error)(f"In {name!r}: {error}") from None
                self.ledger.skip("notes and markers without the log's columns")

    def add(self, table: Table, name: str, partitions: dict[str, str | None]) -> None:
        """Add a table, with a row for each element of its lists."""
        self.rows += table.body.select(pl.len()).collect().item()
        require(
            self.rows <= MAX_ROWS,
            f"The log has {self.rows:,} rows or more, past the limit of {MAX_ROWS:,}: "
            "keep a sample of its users, or a shorter period.",
        )
        header = (*table.header, *partitions)
        width = len(table.header)
        values = [*map(pl.nth, range(width)), *(pl.lit(x, pl.String) for x in partitions.values())]
        if header not in self.positions:
            numbered = (value.alias(str(at)) for at, value in enumerate(values))
            head = table.body.head(SAMPLE_ROWS).select(numbered).collect()
            sample = [_first_elements(column) for column in head]
            self.positions[header] = self.columns.find(header, sample, self.ledger)
        positions = self.positions[header]
        roles = {role: values[at] for role, at in positions.items()}
        if table.first_line:  # a final ", " is harmless
            roles["malformed"] = pl.when(pl.nth(width) > " ").then(table.first_line)
        frame = table.body.select(**roles)
        schema = frame.collect_schema()
        # A header that is repeated among the rows becomes a blank row. Where files were joined
        # end to end, it may start with a byte-order mark.
        own = {role: header[at] for role, at in positions.items() if at < width}
        if all(own.values()) and all(schema[role] == pl.String for role in own):
            is_header = pl.all_horizontal(
                pl.col(role).str.ends_with(cell) for role, cell in own.items()
            )
            frame = frame.with_columns(
                pl.when(is_header).then(None).otherwise(pl.all()).name.keep()
            )
        frame = self.columns.convert(frame)
        while lists := {role for role, kind in frame.collect_schema().items() if kind == pl.List}:
            if not lists & {"user", "item", "time"}:
                frame = frame.drop(lists & OPTIONAL_ROLES)
                break
            frame = frame.explode(lists, empty_as_null=True)
        self.frames.append((name, frame))

    def joined(self) -> pl.LazyFrame:
        """Return the parts end to end, with their ids as text."""
        require(bool(self.frames), EMPTY_LOG, NoEventsError)
        schemas = [frame.collect_schema() for _, frame in self.frames]
        for role in ("user", "session"):
            require(
                len({role in schema for schema in schemas}) == 1,
                f"Only some parts of the log have a {role} column: give them all the same columns.",
            )
        # A common type for numbers and dates would read the one as the other.
        times_differ = len({schema.get("time") for schema in schemas}) > 1
        frames = []
        for (name, frame), schema in zip(self.frames, schemas, strict=True):
            for role, dtype in schema.items():
                is_flat = role == "embedding" or not dtype.is_nested()
                require(is_flat, f"The {role} column holds lists: give one a row.")
            changes = [ids.as_text(frame, role) for role in ID_ROLES if role in schema]
            if times_differ:
                changes.append(pl.col("time").cast(pl.String))
            if "quantity" in schema:  # only its sign is used
                changes.append(pl.col("quantity").cast(pl.String).str.contains(NEGATIVE))
            if len(schemas) > 1:
                changes.append(pl.lit(name, pl.Categorical).alias("part"))
            frames.append(frame.with_columns(changes))
        return pl.concat(frames, how="diagonal_relaxed")


def _first_elements(column: pl.Series) -> pl.Series:
    return _first_elements(column.list.first()) if column.dtype == pl.List else column


@contextmanager
def _explained(name: str, settings: DataSettings) -> Iterator[None]:
    """Turn a library's complaint about a file into an `InputError` of one line."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each parser and decompressor has exception types of its own
        cause = (str(error).strip() or repr(error)).splitlines()[0][:160].rstrip(".")
        if isinstance(error, UnicodeError) or "utf-8" in cause.lower():
            way_out = "if it is a text file, name its encoding with --data.encoding"
        elif getattr(error, "errno", None) == errno.ENOSPC:
            way_out = "make room for an unpacked copy, or point TMPDIR to a larger disk"
        elif settings.format:
            way_out = f"check that it is whole and has the layout of --format {settings.format}"
        else:
            way_out = "check that it is a whole, readable CSV, TSV, Parquet, JSON or xlsx file"
        raise InputError(f"Cannot read {name} ({cause}): {way_out}.") from error
