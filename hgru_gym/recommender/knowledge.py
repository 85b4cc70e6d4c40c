"""Who had what and when: the run's log, and what came after it."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from hgru_gym.data.log import Log, Split
from hgru_gym.errors import require
from hgru_gym.recommender.journal import Journal, Visit
from hgru_gym.recommender.queries import Id, is_list, spelled
from hgru_gym.signals.stream import grown

_NEVER = np.iinfo(np.int64).max


class Knowledge:
    """`log.item_ids` grows as new items are observed. `now` lies just after the latest event."""

    def __init__(self, log: Log, idle: float) -> None:
        self.log, self.journal = replace(log, item_ids=list(log.item_ids)), Journal(idle)
        self.users = {user: index for index, user in enumerate(log.user_ids)}
        self.items = {item: index for index, item in enumerate(log.item_ids)}
        self.added: dict[str | None, list[np.ndarray]] = {}
        self.now = 0 if log.event_times is None else int(log.times.max()) + 1
        self._arrivals = np.full(log.n_items, _NEVER)
        if log.event_times is not None:
            np.minimum.at(self._arrivals, log.items, log.times)

    def knows(self, user: str) -> bool:
        return user in self.users or user in self.added or user in self.journal.visits

    def encode(self, items: Iterable[Id], unknown: list[str]) -> np.ndarray:
        """The numbers of the known items. The others' ids are added to `unknown`."""
        require(
            is_list(items),
            "Items come as a list of ids, such as ['A', 'B']; a history is a list of those.",
        )
        ids = [spelled(item, self.items) for item in items]
        unknown += [item for item in ids if item not in self.items]
        return np.array([self.items[item] for item in ids if item in self.items], np.int64)

    def encode_all(self, sessions: Iterable[Sequence[Id]], unknown: list[str]) -> list[np.ndarray]:
        return [one for one in (self.encode(items, unknown) for items in sessions) if len(one)]

    def add(self, user: str, item: str, time: int, session: str | None) -> Visit:
        """Take in an event, and return its session."""
        if item not in self.items:
            self.items[item] = len(self.items)
            self.log.item_ids.append(item)
            self._arrivals = grown(self._arrivals, len(self.items), _NEVER)
        self._arrivals[self.items[item]] = min(self._arrivals[self.items[item]], time)
        visit = self.journal.add(user, self.log.item_ids[self.items[item]], time, session)
        visit.items.append(self.items[item])
        self.now = max(self.now, time + 1)
        return visit

    def past(
        self, user: str | None, current: np.ndarray, at: int | None
    ) -> tuple[list[np.ndarray], list[int], int]:
        """The user's sessions that had ended by `at`, how many are each one's own past, and how
        many of the first are the log's."""
        log, own = self.log, np.arange(0)
        if user in self.users:
            own = np.arange(*log.user_offsets[self.users[user] :][:2])
        if at is not None:
            own = own[np.maximum.accumulate(log.times[log.session_offsets[own + 1] - 1]) < at]
        elif log.event_times is None:  # with no `at` to hide them, format 1 leaves them out
            own = own[log.session_splits[own] != Split.TEST]
        bounds = zip(
            log.session_offsets[own].tolist(), log.session_offsets[own + 1].tolist(), strict=True
        )
        sessions, counts = [log.items[a:b] for a, b in bounds], log.past_counts[own].tolist()
        visits = self._ended(self.journal.visits.get(user or "", []), current, at)
        ends = list(accumulate((visit.end for visit in visits), max))
        counts += [len(own) + bisect_left(ends, visit.start) for visit in visits]
        return sessions + [np.array(visit.items) for visit in visits], counts, len(own)

    def trained(self, user: str | None) -> int:
        """How many of the user's sessions are in the log's training splits."""
        if user not in self.users:
            return 0
        first, stop = self.log.user_offsets[self.users[user] :][:2]
        return int(self.log.session_splits[first:stop].searchsorted(Split.TEST.value))

    def _ended(self, visits: list[Visit], current: np.ndarray, at: int | None) -> list[Visit]:
        """Those before the first that was still going on, or that `current` goes on from."""
        for number, visit in enumerate(visits):
            # Not by `now`, which one other user's fast clock would move.
            is_recent = at is None or at - visit.end <= self.journal.idle
            if (at is not None and visit.end >= at) or (
                is_recent
                and visit is visits[-1]
                and np.array_equal(visit.items, current[: len(visit.items)])
            ):
                return visits[:number]
        return visits

    def arrivals(self) -> np.ndarray:
        """The time of each item's first event."""
        return self._arrivals[: self.log.n_items]
