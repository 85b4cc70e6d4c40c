"""The events that were observed since the log ended, cut into sessions."""

import io
from array import array
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hgru_gym._support.files import write_bytes
from hgru_gym.errors import InputError


@dataclass(slots=True)
class Visit:
    """An observed session."""

    start: int
    end: int
    items: array = field(default_factory=lambda: array("q"))
    keys: array = field(default_factory=lambda: array("q"))  # in everyone's events


class Journal:
    """`idle` microseconds with no event end a session that has no name."""

    def __init__(self, idle: float) -> None:
        self.idle = idle
        self.visits: dict[str, list[Visit]] = {}
        self._named: dict[tuple[str, str], Visit] = {}
        self._users: list[str] = []
        self._items: list[str] = []
        self._sessions: list[str | None] = []
        self._times = array("q")

    def add(self, user: str, item: str, time: int, session: str | None) -> Visit:
        """Record an event, and return its session, to which the caller adds the item."""
        for column, value in ((self._users, user), (self._items, item), (self._sessions, session)):
            column.append(value)  # type: ignore[arg-type]
        self._times.append(time)
        visits = self.visits.setdefault(user, [])
        if session is not None:
            visit = self._named.get((user, session))
        else:
            visit = visits[-1] if visits and time - visits[-1].end <= self.idle else None
        if visit is None:
            visits.append(visit := Visit(time, time))
            if session is not None:
                self._named[user, session] = visit
        visit.end = max(visit.end, time)
        return visit

    def write(self, path: Path) -> None:
        """As a log that `hgru update` reads, which replaces the file only once it is whole."""
        import polars as pl  # slow to import, and only saving needs it

        ids = {"user": self._users, "item": self._items, "session": self._sessions}
        frame = pl.DataFrame(ids, dict.fromkeys(ids, pl.String))
        times = pl.Series(self._times.tolist(), dtype=pl.Int64).cast(pl.Datetime("us", "UTC"))
        content = io.BytesIO()
        frame.select("user", "item", times.alias("time"), "session").write_parquet(content)
        write_bytes(path, content.getvalue())


def read_journal(path: Path) -> list[tuple[Any, ...]]:
    """The arguments of each `observe` that `Journal.write` stored."""
    import polars as pl

    try:
        return pl.read_parquet(path, glob=False).select("user", "item", "time", "session").rows()
    except (OSError, pl.exceptions.PolarsError) as error:
        raise InputError(
            f"{path} is not a file that `Recommender.save` wrote: check the path."
        ) from error
