"""What a recommender knows of its users' events: the run's log, and what it has observed since."""

import io
from array import array
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from itertools import accumulate
from operator import attrgetter
from pathlib import Path

import numpy as np

from hgru_gym._support.files import write_bytes
from hgru_gym._support.forks import call_with_polars
from hgru_gym.data.log import Log, Split
from hgru_gym.errors import InputError, require
from hgru_gym.recommender.queries import Id, is_list, normalize_id
from hgru_gym.runs import Run
from hgru_gym.signals.stream import grown

Event = tuple[str, str, int, str | None]  # user, item, time in microseconds, session
_START = attrgetter("start")
_NEVER = np.iinfo(np.int64).max


@dataclass(slots=True)
class ObservedSession:
    """A session of observed events. `keys` are their positions among everyone's events."""

    start: int
    end: int
    items: array = field(default_factory=lambda: array("i"))
    keys: array = field(default_factory=lambda: array("q"))


class KnownEvents:
    """The run's log, and the events and sessions that were added to it.

    Args:
        idle: This many microseconds with no event end a session that has no id.

    Attributes:
        log: The run's log. Its `item_ids` grow as new items are observed.
        journal: Every observed event, in order of arrival.
        observed: Each user's observed sessions, in order of their starts.
        added: Each user's sessions that were given with no times.
        now: A time just after the latest event.
    """

    def __init__(self, log: Log, idle: float) -> None:
        self.log = replace(log, item_ids=list(log.item_ids))
        self.users = {user: index for index, user in enumerate(log.user_ids)}
        self.items = {item: index for index, item in enumerate(log.item_ids)}
        self.journal: list[Event] = []
        self.observed: dict[str, list[ObservedSession]] = {}
        self.added: dict[str | None, list[np.ndarray]] = {}
        self.now = 0 if log.event_times is None else int(log.times.max()) + 1
        self._idle = idle
        self._named: dict[tuple[str, str | None], ObservedSession] = {}
        self._digests: dict[Path, bytes] = {}  # of the files whose events are all in the journal
        self._first_times = np.full(log.n_items, _NEVER)
        if log.event_times is not None:
            np.minimum.at(self._first_times, log.items, log.times)

    def knows(self, user: str) -> bool:
        """Return whether the user has any event."""
        return user in self.users or user in self.added or user in self.observed

    def first_times(self) -> np.ndarray:
        """Return the time of each item's first event."""
        return self._first_times[: self.log.n_items]

    def encode(self, items: Iterable[Id], unknown: list[str]) -> np.ndarray:
        """Return the indices of the known items, and add the others' ids to `unknown`."""
        require(
            is_list(items),
            "Items come as a list of ids, such as ['A', 'B']; a history is a list of those.",
        )
        ids = [normalize_id(item, self.items) for item in items]
        unknown += [item for item in ids if item not in self.items]
        return np.array([self.items[item] for item in ids if item in self.items], np.int32)

    def encode_all(self, sessions: Iterable[Sequence[Id]], unknown: list[str]) -> list[np.ndarray]:
        """Encode each of `sessions`, and leave out those that have no known item."""
        return [one for one in (self.encode(items, unknown) for items in sessions) if len(one)]

    def add(self, user: str, item: str, time: int, session_id: str | None) -> ObservedSession:
        """Add an event, and return its session."""
        index = self.items.setdefault(item, len(self.items))
        if index == self.log.n_items:
            self.log.item_ids.append(item)
            self._first_times = grown(self._first_times, index + 1, _NEVER)
        self._first_times[index] = min(self._first_times[index], time)
        self.now = max(self.now, time + 1)
        self.journal.append((user, self.log.item_ids[index], time, session_id))
        sessions = self.observed.setdefault(user, [])
        session = self._named.get((user, session_id))
        if session_id is None and (begun := bisect_right(sessions, time + self._idle, key=_START)):
            session = sessions[begun - 1] if time - sessions[begun - 1].end <= self._idle else None
        if session is None:
            insort(sessions, session := ObservedSession(time, time), key=_START)
            if session_id is not None:
                self._named[user, session_id] = session
        elif time < session.start:
            session.start = time
            sessions.sort(key=_START)
        session.end = max(session.end, time)
        session.items.append(index)
        return session

    def logged_sessions(self, user: str | None, at: int | None) -> np.ndarray:
        """Return the user's sessions in the log that had ended by `at`."""
        log, index = self.log, self.users.get(user or "")
        own = np.arange(0) if index is None else np.arange(*log.user_offsets[index : index + 2])
        if at is not None:
            return own[np.maximum.accumulate(log.times[log.session_offsets[own + 1] - 1]) < at]
        # A run of format 1 has no times, so no `at` could hide its test sessions.
        return own[log.session_splits[own] != Split.TEST] if log.event_times is None else own

    def observed_sessions(
        self, user: str | None, current: np.ndarray, at: int | None
    ) -> tuple[list[np.ndarray], list[int]]:
        """Return the user's observed sessions that had ended by `at`, and their past counts.

        The latest has not ended if the `current` items continue it.
        """
        sessions = self.observed.get(user or "", [])
        for number, session in enumerate(sessions):
            # This does not go by `now`, which one other user's fast clock would move.
            is_recent = session is sessions[-1] and (at is None or at - session.end <= self._idle)
            if (at is not None and session.end >= at) or (
                is_recent and np.array_equal(session.items, current[: len(session.items)])
            ):
                sessions = sessions[:number]
                break
        ends = list(accumulate((session.end for session in sessions), max))
        counts = [bisect_left(ends, session.start) for session in sessions]
        return [np.array(session.items) for session in sessions], counts

    def save(self, path: Path) -> None:
        """Write the journal as Parquet. The file is replaced only once the new one is whole."""
        require(
            not path.exists() or self._digests.get(path) == sha256(path.read_bytes()).digest(),
            f"{path} exists, and this recommender does not hold its events: load them with "
            "`observed=`, or choose another path.",
        )
        content = call_with_polars(_to_parquet, self.journal)
        write_bytes(path, content)
        self._digests[path] = sha256(content).digest()

    def read_saved(self, path: Path, run: Run) -> list[Event]:
        """Return the events of a file from `save` that `run` lacks, for the caller to observe.

        The others go straight into the journal, so that a later `save` keeps them.
        """
        self._digests[path], held, new = call_with_polars(_from_parquet, path, run, self.log)
        self.journal += held
        return new


def _to_parquet(events: list[Event]) -> bytes:
    import polars as pl  # slow to import, and only files need it

    from hgru_gym.data.extending.new_log import SAVED

    frame = pl.DataFrame(events, {**SAVED, "time": pl.Int64}, orient="row")  # type: ignore[dict-item]
    frame.cast(SAVED).write_parquet(content := io.BytesIO())  # type: ignore[arg-type]
    return content.getvalue()


def _from_parquet(path: Path, run: Run, log: Log) -> tuple[bytes, list[Event], list[Event]]:
    import polars as pl

    from hgru_gym.data.extending.new_log import SAVED
    from hgru_gym.runs.update import already_held

    try:
        content = path.read_bytes()
        saved = pl.read_parquet(content).select(*SAVED).cast(SAVED)  # type: ignore[arg-type]
    except (OSError, pl.exceptions.PolarsError) as error:
        raise InputError(
            f"{path} is not a file that `Recommender.save` wrote: check the path."
        ) from error
    is_whole = not saved.drop("session").null_count().sum_horizontal().item()
    require(is_whole, f"{path} has an event with no user, item or time: remove that row.")
    is_held = pl.Series(already_held(run, log, saved), dtype=pl.Boolean)
    events = saved.with_columns(pl.col("time").dt.epoch("us"))
    return sha256(content).digest(), events.filter(is_held).rows(), events.filter(~is_held).rows()
