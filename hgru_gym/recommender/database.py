"""A connection to SQLite or PostgreSQL, for the statements that both understand.

It calls their drivers directly, as SQLAlchemy's own work would be a fifth of a served request.
"""

import os
import re
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from weakref import WeakSet

from hgru_gym._support.files import is_remote, local_path
from hgru_gym.errors import InputError, require

_MEMORY = ":memory:"
_URL = re.compile(r"(sqlite|postgres(?:ql)?)(?:\+\w+)?://(.*)")
_LOCK_SECONDS = 60  # how long to wait for another writer of a SQLite file
_POLL_SECONDS = 0.0001
_databases: "WeakSet[Database]" = WeakSet()


class StoreError(Exception):
    """The event store failed, or could not be reached. A write may or may not have been stored."""


class Database:
    """One connection, which threads take turns on. It opens on first use, and after a failure.

    Args:
        source: A SQLite file, or a database URL. None is a database in this process's memory.

    Attributes:
        name: The file's path, `:memory:`, or the URL without its password.
        driver: The DB-API module.
        lock: Held during each statement or transaction.
    """

    def __init__(self, source: str | Path | None) -> None:
        self.name, self._password = (_MEMORY, None) if source is None else _locate(str(source))
        self.is_postgres = is_database_url(self.name)
        self.driver: Any = sqlite3
        if self.is_postgres:
            try:
                import psycopg
            except ImportError as error:
                message = f"{error}: install 'hgru-gym[postgres]' for {self.name}."
                raise InputError(message) from None
            self.driver = psycopg
        self._connection: Any = None
        self.lock = threading.RLock()
        _databases.add(self)

    def query(self, statement: str, *values: Any) -> list[tuple]:
        """Run a statement that has a `?` for each value, and return its rows if it has any."""
        with self.connected():
            cursor = self._execute(statement, values)
            return cursor.fetchall() if cursor.description else []

    def stream(self, statement: str, *values: Any) -> Iterator[tuple]:
        """Yield the rows of a query whose result may not fit in memory."""
        with self.connected() as connection:
            run = connection.cursor().stream if self.is_postgres else self._execute
            yield from run(self._in_dialect(statement), values)

    def insert(self, table: str, rows: Sequence[tuple]) -> None:
        """Insert whole rows within a transaction, except those that repeat a unique key."""
        if rows:
            places = ", ".join("?" * len(rows[0]))
            statement = f"INSERT INTO {table} VALUES ({places}) ON CONFLICT DO NOTHING"
            self._connection.cursor().executemany(self._in_dialect(statement), rows)

    @contextmanager
    def transaction(self, synchronous: str = "FULL") -> Iterator[None]:
        """Commit the block's statements together. `synchronous` is SQLite's setting."""
        with self.connected():
            if not self.is_postgres:
                self.query(f"PRAGMA synchronous = {synchronous}")
            self.query("BEGIN" if self.is_postgres else "BEGIN IMMEDIATE")
            yield
            self.query("COMMIT")

    @contextmanager
    def connected(self) -> Iterator[Any]:
        """Yield the driver's connection. A failure closes it, which rolls back its writes."""
        with self.lock:
            try:
                self._connection = self._connection or self._connect()
                yield self._connection
            except BaseException as error:
                self.close()
                if isinstance(error, self.driver.OperationalError):
                    raise StoreError(error) from error
                raise

    def close(self) -> None:
        """Close the connection to a file or a server. A later call opens a new one."""
        with self.lock:
            if self._connection and self.name == _MEMORY:
                self._connection.rollback()
            elif self._connection:
                self._connection.close()
                self._connection = None

    def _connect(self) -> Any:
        if self.is_postgres:
            return self.driver.connect(self.name, password=self._password, autocommit=True)
        return sqlite3.connect(self.name, timeout=0, isolation_level=None, check_same_thread=False)

    def _in_dialect(self, statement: str) -> str:
        return statement.replace("?", "%s") if self.is_postgres else statement

    def _execute(self, statement: str, values: Sequence) -> Any:
        """Return a statement's cursor, once no other writer has locked the SQLite file.

        SQLite's own busy handler sleeps for 1, 2, 5 and 10 ms, far longer than a write takes.
        """
        start = time.monotonic()
        while True:
            try:
                return self._connection.execute(self._in_dialect(statement), values)
            except sqlite3.OperationalError as error:
                waited = time.monotonic() - start
                if "locked" not in str(error) or waited > _LOCK_SECONDS:
                    raise
                time.sleep(_POLL_SECONDS + waited / 10)


def is_database_url(source: Any) -> bool:
    """Return whether `source` is a URL of SQLite or PostgreSQL."""
    return isinstance(source, str) and bool(_URL.match(source))


def _locate(source: str) -> tuple[str, str | None]:
    """Return a database's path or URL, and apart from it the password, which no error may show."""
    if url := _URL.match(source):
        if url[1] != "sqlite":
            parts = re.fullmatch(
                r"(?:([^:/@]*)(?::([^@]*))?@)?((?:\[.*?]|[^:/?]*)(?::\d*)?(?:[/?].*)?)", url[2]
            )
            if not parts:
                raise InputError("The port in the event store's URL must be a number.")
            user, password, place = parts.groups("")
            return f"postgresql://{user}@{place}", unquote(password) or None
        source = unquote(url[2][1:].partition("?")[0])
    require(
        not is_remote(source) and source not in ("", _MEMORY),
        "An event store is a SQLite file, or a URL such as postgresql://user@host/database.",
    )
    return str(local_path(source).resolve()), None


def _close_all() -> None:
    for database in list(_databases):
        database.close()


# A child must inherit no connection: it would share a socket, or count on SQLite locks that it
# does not hold.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_all)
