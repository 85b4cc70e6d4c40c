"""Moves events and items between the store and tables: saved files, frames and catalogues."""

import io
import json
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from filelock import FileLock

from hgru_gym._support.files import is_remote, local_path, write_bytes
from hgru_gym._support.forks import call_with_polars
from hgru_gym.data.rules import EventRules, user_digest
from hgru_gym.errors import InputError, require
from hgru_gym.recommender.database import is_database_url
from hgru_gym.recommender.events import KnownEvents
from hgru_gym.recommender.queries import Event, as_datetime, warn
from hgru_gym.recommender.store import EventStore, StoredEvent

if TYPE_CHECKING:
    import polars as pl

_OPTIONAL = Event._fields[4:]  # a file has these columns only if an event has a value there
_FORGOTTEN_KEY = "hgru_gym.forgotten"  # in a file's metadata
_SQLITE_HEADER = b"SQLite format 3\0"
_CHUNK_ROWS = 50_000


class Observed(NamedTuple):
    """The contents of a store or of a saved file."""

    events: "pl.DataFrame"  # the columns of `Event`, in order of arrival
    items: list[dict[str, Any]]  # the changes to items, in order, for `Log.update_items`
    forgotten: set[str]  # the `user_digest` of each forgotten user


def read_observed(source: Any) -> Observed | None:
    """Return what a store or a saved file holds, or None if `source` is anything else."""
    import polars as pl  # slow to import, and only files need it

    if not is_database_url(source):
        if not isinstance(source, str | Path) or is_remote(source):
            return None
        if not (path := local_path(source)).is_file():
            return None
        if not _is_sqlite(path):
            # Reading a bad file as a log will name the cause.
            with suppress(OSError, pl.exceptions.PolarsError):
                columns = pl.scan_parquet(path, glob=False).collect_schema()
                if {*Event._fields[:4]} <= {*columns} and columns.items() <= _schema().items():
                    return _read_file(path)
            return None
    with closing(EventStore(source, create=False)) as store:
        head = store.head()[0]
        starts = range(0, head + 1, _CHUNK_ROWS)
        parts = [_as_frame(store.events(x, min(x + _CHUNK_ROWS, head))) for x in starts]
        return Observed(pl.concat(parts), store.item_changes(0, head), store.forgotten())


def import_events(known: KnownEvents, path: Path) -> None:
    """Add a saved file's events to the store, which skips those that it has."""
    require(not _is_sqlite(path), f"{path} is an event store: give it as `store`, or --store.")
    rows, forgotten = _read_rows(known, path)
    if forgotten := forgotten - known.store.forgotten():
        users = {user_digest(user): user for user in known.store.users()}
        for digest in sorted(forgotten):
            known.store.forget(digest, users.get(digest))
    for start in range(0, len(rows), _CHUNK_ROWS):
        known.store.add_events(rows[start : start + _CHUNK_ROWS])


def export_events(known: KnownEvents, path: Path, was_imported: bool) -> None:
    """Write the stored events that the run lacks, together with any others in the file.

    The file is replaced only once the new one is whole, and by one process at a time.
    """
    require(not _is_sqlite(path), f"{path} is a database: save to another path.")
    stored, forgotten = known.store.events(), set(known.forgotten)
    in_log = known.in_log(stored)
    events = [event for event in stored if event.position not in in_log]
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():
            require(
                was_imported or call_with_polars(_was_exported, path),
                f"{path} exists, and this recommender does not hold its events: load them with "
                "`observed=`, or choose another path.",
            )
            theirs, also_forgotten = _read_rows(known, path)
            keys = {event.key for event in stored}
            events[:0] = [event for event in theirs if event.key not in keys]
            forgotten |= also_forgotten
        if forgotten:
            events = [event for event in events if user_digest(event.user) not in forgotten]
        write_bytes(path, call_with_polars(_as_parquet, events, sorted(forgotten)))


def read_item_changes(source: Any, rules: EventRules) -> list[dict[str, Any]]:
    """Return a catalogue, or a list of its rows, as rows that JSON can hold."""
    import polars as pl

    from hgru_gym.data.catalogue import read_catalogue
    from hgru_gym.data.ledger import Ledger

    if isinstance(source, list):
        require(all(isinstance(row, dict) for row in source), "Give each item as a dict.")
        source = pl.DataFrame(source, infer_schema_length=None, strict=False)
    rows = read_catalogue(source, rules.settings, Ledger(), rules.catalogue_roles)
    return json.loads(json.dumps(rows, default=np.ndarray.tolist))


def _is_sqlite(path: Path) -> bool:
    # Closing a file frees this process's locks on it, so a database in use must not be opened.
    if Path(f"{path.resolve()}-wal").exists():
        return True
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
    return False


def _read_rows(known: KnownEvents, path: Path) -> tuple[list[StoredEvent], set[str]]:
    """Return a saved file's events as rows of the store, and its forgotten users."""
    events, forgotten = call_with_polars(_read_events, path)
    rows, repeats, errors = [], Counter[Any](), []
    for user, item, time, *others in events:
        try:
            rows.append(known.as_row(Event(user, item, as_datetime(time), *others), repeats))
        except InputError as error:  # an earlier release saved any text as an id
            errors.append(error)
    if errors:
        warn(UserWarning(f"Skipped {len(errors)} event(s) of {path}. {errors[0]}"))
    return rows, forgotten


def _read_events(path: Path) -> tuple[list[tuple], set[str]]:
    events, _, forgotten = _read_file(path)
    return events.with_columns(events["time"].dt.epoch("us")).rows(), forgotten


def _read_file(path: Path) -> Observed:
    import polars as pl

    try:
        content = path.read_bytes()
        events = pl.read_parquet(content)
        absent = dict.fromkeys({*_OPTIONAL} - {*events.columns})
        events = events.with_columns(**absent).select(Event._fields).cast(_schema())
        forgotten = pl.read_parquet_metadata(io.BytesIO(content)).get(_FORGOTTEN_KEY, "[]")
    except (OSError, pl.exceptions.PolarsError) as error:
        raise InputError(
            f"{path} is not a file that `Recommender.save` wrote: check the path."
        ) from error
    is_whole = not any(events["user", "item", "time"].null_count().row(0))
    require(is_whole, f"{path} has an event with no user, item or time: remove that row.")
    return Observed(events, [], set(json.loads(forgotten)))


def _was_exported(path: Path) -> bool:
    import polars as pl

    with suppress(OSError, pl.exceptions.PolarsError), path.open("rb") as file:
        return _FORGOTTEN_KEY in pl.read_parquet_metadata(file)
    return False


def _as_parquet(events: list[StoredEvent], forgotten: list[str]) -> bytes:
    frame, content = _as_frame(events), io.BytesIO()
    frame = frame.drop(name for name in _OPTIONAL if frame[name].is_null().all())
    frame.write_parquet(content, metadata={_FORGOTTEN_KEY: json.dumps(forgotten)})
    return content.getvalue()


def _as_frame(events: list[StoredEvent]) -> "pl.DataFrame":
    import polars as pl

    rows = [event[1:-1] for event in events]
    return pl.DataFrame(rows, _schema() | {"time": pl.Int64}, orient="row").cast(_schema())


def _schema() -> dict[Any, Any]:
    import polars as pl

    types = {"time": pl.Datetime("us", "UTC"), "value": pl.Float64}
    return dict.fromkeys(Event._fields, pl.String) | types
