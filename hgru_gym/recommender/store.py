"""The event store: events, slates, item changes and forgotten users, in SQLite or PostgreSQL.

Every row has a `position` in one sequence. A write takes its positions from the single row of
`hgru_meta`, and holds that row's lock until it commits. Writes therefore commit in the order of
their positions, and a reader who has read up to one never misses an earlier row.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hgru_gym.data.rules import user_digest
from hgru_gym.errors import InputError, require
from hgru_gym.recommender.database import Database, StoreError

VERSION = 1
_END = 2**62  # a position after all others
# `last_change` is the position of the latest item change or forgotten user.
_SCHEMA = """
CREATE TABLE hgru_meta (position {0} PRIMARY KEY, version INTEGER, last_change BIGINT);
CREATE TABLE hgru_events (
    position {0} PRIMARY KEY, "user" TEXT, item TEXT, time BIGINT, session TEXT, type TEXT,
    value DOUBLE PRECISION, id TEXT, key {1}
);
CREATE TABLE hgru_slates (
    position {0} PRIMARY KEY, request_id TEXT, "user" TEXT, session TEXT, time BIGINT, items JSON,
    arm TEXT, experiment TEXT, run TEXT
);
CREATE TABLE hgru_items (position {0} PRIMARY KEY, item TEXT, attributes JSON);
CREATE TABLE hgru_forgotten (position {0} PRIMARY KEY, digest TEXT);
CREATE UNIQUE INDEX hgru_events_by_key ON hgru_events (key);
CREATE INDEX hgru_events_by_user ON hgru_events ("user", position);
CREATE INDEX hgru_slates_by_user ON hgru_slates ("user", position);
INSERT INTO hgru_meta VALUES (0, {2}, 0)
"""


class StoredEvent(NamedTuple):
    """A row of `hgru_events`. An event shares its `key` only with its retries."""

    position: int
    user: str
    item: str
    time: int
    session: str | None
    type: str | None
    value: float | None
    id: str | None
    key: bytes


class StoredSlate(NamedTuple):
    """The columns of `hgru_slates` that tell whether a later event is a click."""

    position: int
    session: str | None
    time: int
    items: list[str]

    def is_clicked_by(self, item: str, time: int, session: str | None, idle_gap: int) -> bool:
        """Return whether a later event of the same user is a click on this slate."""
        return (
            item in self.items
            and (session == self.session or None in (session, self.session))
            and time - self.time <= idle_gap
        )


class EventStore(Database):
    """A database that any number of processes read and write.

    Args:
        source: A SQLite file, or a database URL. None keeps the store in this process's memory.
        create: Create the store if it does not exist.

    Attributes:
        refused: The `user_digest` of each user whose id is never written. A write first adds those
            that the store has forgotten.
    """

    def __init__(self, source: str | Path | None = None, create: bool = True) -> None:
        super().__init__(source)
        self._source = source if source is None or self.is_postgres else self.name
        self.refused = set[str]()
        self._forgotten_until = 0
        if source and not self.is_postgres and not Path(self.name).exists():
            require(create, f"There is no event store at {self.name}: check the path.")
            Path(self.name).parent.mkdir(parents=True, exist_ok=True)
        try:
            if "hgru_meta" not in (tables := self._tables()):
                # A server's database may be shared. A file with other tables is somebody else's.
                is_free = self.is_postgres or not tables
                require(create and is_free, f"{self.name} is not an event store: check its name.")
                self._create_tables()
            [(version,)] = self.query("SELECT version FROM hgru_meta")
        except (StoreError, self.driver.Error) as error:
            raise InputError(f"Cannot open the event store {self.name}: {error}") from None
        require(
            version == VERSION,
            f"The event store {self.name} has schema version {version}, and this release reads "
            f"{VERSION}: upgrade hgru-gym.",
        )

    def __reduce__(self) -> tuple:
        with self.connected() as connection:
            content = None if self._source else connection.serialize()
        return EventStore, (self._source, not self._source), (self.refused, content)

    def __setstate__(self, state: tuple) -> None:
        self.refused, content = state
        if content:
            self._connection.deserialize(content)

    def head(self) -> tuple:
        """Return the latest position, and that of the latest item change or forgotten user."""
        return self.query("SELECT position, last_change FROM hgru_meta")[0]

    def events(self, after: int = 0, until: int = _END) -> list[StoredEvent]:
        """Return the events in order, from just `after` one position `until` another."""
        return list(map(StoredEvent._make, self._between("* FROM hgru_events", after, until)))

    def item_changes(self, after: int = 0, until: int = _END) -> list[dict[str, Any]]:
        """Return the changes to items between two positions, as rows for `Log.update_items`."""
        rows = self._between("CAST(attributes AS TEXT) FROM hgru_items", after, until)
        return [json.loads(text) for (text,) in rows]

    def forgotten(self, after: int = 0, until: int = _END) -> set[str]:
        """Return the `user_digest` of each user who was forgotten between two positions."""
        return {digest for (digest,) in self._between("digest FROM hgru_forgotten", after, until)}

    def events_of(self, user: str, count: int, until: int) -> list[StoredEvent]:
        """Return a user's latest `count` events up to a position, oldest first."""
        return list(map(StoredEvent._make, self._latest("* FROM hgru_events", user, until, count)))

    def slates_of(self, user: str, count: int, until: int) -> list[StoredSlate]:
        """Return a user's latest `count` slates up to a position, oldest first."""
        columns = "position, session, time, CAST(items AS TEXT) FROM hgru_slates"
        return [
            StoredSlate(position, session, time, json.loads(items))
            for position, session, time, items in self._latest(columns, user, until, count)
        ]

    def users(self) -> list[str]:
        """Return the users who have an event, in order of their first."""
        rows = self.query('SELECT "user" FROM hgru_events GROUP BY "user" ORDER BY min(position)')
        return [user for (user,) in rows]

    def position_before(self, count: int) -> int:
        """Return the position just before the latest `count` events."""
        query = "SELECT position FROM hgru_events ORDER BY position DESC LIMIT 1 OFFSET ?"
        return self.query(f"SELECT coalesce(({query}), 0)", count)[0][0]

    def add_events(self, events: Sequence[StoredEvent]) -> list[int | None]:
        """Store events in one transaction, and return the positions that they were given.

        An event whose key is in the store, or whose user is forgotten, is left out and has None.
        """
        with self.transaction():
            positions = self._reserve(len(events))
            rows = zip(positions, events, strict=True)
            kept = [(n, *event[1:]) for n, event in rows if not self._is_forgotten(event.user)]
            self.insert("hgru_events", kept)
            stored = set(self._between("position FROM hgru_events", positions.start - 1, _END))
        return [position if (position,) in stored else None for position in positions]

    def add_slates(self, slates: Sequence[tuple]) -> None:
        """Store rows of `hgru_slates` that lack their positions, without forgotten users' ids.

        With SQLite, the latest slates survive a crash but not a power cut.
        """
        with self.transaction(synchronous="NORMAL"):
            rows = []
            for position, slate in zip(self._reserve(len(slates)), slates, strict=True):
                request_id, user, session, *others = slate
                if self._is_forgotten(user):
                    user = session = None
                rows.append((position, request_id, user, session, *others))
            self.insert("hgru_slates", rows)

    def change_items(self, changes: Sequence[dict[str, Any]]) -> None:
        """Store rows for `Log.update_items`."""
        with self.transaction():
            rows = zip(self._reserve(len(changes)), changes, strict=True)
            self.insert("hgru_items", [(n, row["item"], json.dumps(row)) for n, row in rows])
            self.query("UPDATE hgru_meta SET last_change = position")

    def forget(self, digest: str, user: str | None = None) -> None:
        """Refuse the later events of the user with this digest, and delete those of `user`."""
        with self.transaction():
            self.insert("hgru_forgotten", [(*self._reserve(1), digest)])
            self.query("UPDATE hgru_meta SET last_change = position")
            self.query('DELETE FROM hgru_events WHERE "user" = ?', user)
            self.query('DELETE FROM hgru_slates WHERE "user" = ?', user)

    def _between(self, columns: str, after: int, until: int) -> list[tuple]:
        query = f"SELECT {columns} WHERE position > ? AND position <= ? ORDER BY position"
        return self.query(query, after, until)

    def _latest(self, columns: str, user: str, until: int, count: int) -> list[tuple]:
        query = f'SELECT {columns} WHERE "user" = ? AND position <= ? ORDER BY position DESC'
        return self.query(f"{query} LIMIT ?", user, until, count)[::-1]

    def _reserve(self, count: int) -> range:
        """Take the next positions, which excludes other writers, and read who is forgotten."""
        [(last, last_change)] = self.query(
            "UPDATE hgru_meta SET position = position + ? RETURNING position, last_change", count
        )
        if last_change > self._forgotten_until:
            self.refused |= self.forgotten(self._forgotten_until)
            self._forgotten_until = last_change
        return range(last - count + 1, last + 1)

    def _is_forgotten(self, user: str | None) -> bool:
        return bool(self.refused and user and user_digest(user) in self.refused)

    def _tables(self) -> list[str]:
        rows = self.query(
            "SELECT relname FROM pg_class WHERE pg_table_is_visible(oid)"
            if self.is_postgres
            else "SELECT name FROM sqlite_master"
        )
        return [name for (name,) in rows]

    def _create_tables(self) -> None:
        """Create the tables, unless another worker that is starting does so first."""
        # In SQLite only INTEGER, which has 64 bits there, makes the key the table's own order.
        types = ("BIGINT", "BYTEA") if self.is_postgres else ("INTEGER", "BLOB")
        if not self.is_postgres:
            self.query("PRAGMA journal_mode = WAL")  # lets readers work beside a writer
        with self.transaction():
            if self.is_postgres:
                self.query("SELECT pg_advisory_xact_lock(4478)")
            if "hgru_meta" not in self._tables():
                for statement in _SCHEMA.format(*types, VERSION).split(";"):
                    self.query(statement)
