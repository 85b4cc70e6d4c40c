"""The events that were observed since the log ended, cut into sessions."""

import io
from array import array
from bisect import bisect_right, insort
from dataclasses import dataclass, field
from hashlib import sha256
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

from hgru_gym._support.files import write_bytes
from hgru_gym.errors import InputError, require

if TYPE_CHECKING:
    import polars as pl

_START = attrgetter("start")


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
        self._held: dict[Path, bytes] = {}  # the digest of each file whose events are all here

    def record(self, user: str, item: str, time: int, session: str | None) -> None:
        """Keep an event for `write`."""
        for column, value in ((self._users, user), (self._items, item), (self._sessions, session)):
            column.append(value)  # type: ignore[arg-type]
        self._times.append(time)

    def add(self, user: str, item: str, time: int, session: str | None) -> Visit:
        """Record an event, and return its session, to which the caller adds the item."""
        self.record(user, item, time, session)
        visits = self.visits.setdefault(user, [])
        if session is not None:
            visit = self._named.get((user, session))
        else:
            begun = bisect_right(visits, time + self.idle, key=_START)
            visit = (
                visits[begun - 1] if begun and time - visits[begun - 1].end <= self.idle else None
            )
        if visit is None:
            insort(visits, visit := Visit(time, time), key=_START)
            if session is not None:
                self._named[user, session] = visit
        elif time < visit.start:
            visit.start = time
            visits.sort(key=_START)
        visit.end = max(visit.end, time)
        return visit

    def write(self, path: Path) -> None:
        """As a log that `hgru update` reads, which replaces the file only once it is whole."""
        import polars as pl  # slow to import, and only files need it

        require(
            not path.exists() or self._held.get(path) == sha256(path.read_bytes()).digest(),
            f"{path} exists, and this recommender does not hold its events: load them with "
            "`observed=`, or choose another path.",
        )
        ids = {"user": self._users, "item": self._items, "session": self._sessions}
        frame = pl.DataFrame(ids, dict.fromkeys(ids, pl.String))
        times = pl.Series(self._times.tolist(), dtype=pl.Int64).cast(pl.Datetime("us", "UTC"))
        content = io.BytesIO()
        frame.select("user", "item", times.alias("time"), "session").write_parquet(content)
        write_bytes(path, content.getvalue())
        self._held[path] = sha256(content.getvalue()).digest()

    def read(self, path: Path) -> "pl.DataFrame":
        """The arguments of each `observe` that `write` stored. The caller takes them all in."""
        import polars as pl

        from hgru_gym.data.extending.new_log import SAVED

        try:
            content = path.read_bytes()
            saved = pl.read_parquet(content).select(*SAVED).cast(SAVED)  # type: ignore[arg-type]
        except (OSError, pl.exceptions.PolarsError) as error:
            raise InputError(
                f"{path} is not a file that `Recommender.save` wrote: check the path."
            ) from error
        is_whole = not saved.drop("session").null_count().sum_horizontal().item()
        require(is_whole, f"{path} has an event with no user, item or time: remove that row.")
        self._held[path] = sha256(content).digest()
        return saved
