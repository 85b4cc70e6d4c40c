"""A prepared log, as flat arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from hgru_gym.data.items import Catalogue
from hgru_gym.errors import InputError, require_choice

NO_TIMES = (
    "This needs each event's time, which a run of format 1 does not hold: make a new run from the "
    "log itself, with `hgru run LOG --out NEW_DIR`."
)


class Split(IntEnum):
    """What a session is used for. Within a user, the values never decrease over time."""

    ENVIRONMENT = 0
    AGENT = 1
    VALID = 2
    TEST = 3


SPLITS = {split.name.lower(): (split,) for split in Split} | {
    "train": (Split.ENVIRONMENT, Split.AGENT, Split.VALID)
}


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, start + length)` over all pairs."""
    bounds = offsets(lengths)
    return (starts - bounds[:-1]).repeat(lengths) + np.arange(bounds[-1])


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Return where each of some consecutive groups starts, and where the last one ends."""
    bounds = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=bounds[1:])
    return bounds


def enumerate_groups(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the group of each element of some consecutive groups, and its place in that group."""
    return np.arange(len(lengths)).repeat(lengths), ranges(0 * lengths, lengths)


def chunks(costs: np.ndarray, budget: float) -> Iterator[slice]:
    """Yield consecutive slices that cost at most `budget`, or hold one element that costs more."""
    bounds = offsets(costs)
    start = 0
    while start < len(costs):
        stop = max(start + 1, int(np.searchsorted(bounds, bounds[start] + budget, "right")) - 1)
        yield slice(start, stop)
        start = stop


class Histories:
    """Users' sessions as flat arrays of item indices, with no ids, times or splits.

    Args:
        items: The item of each event, ordered by user and then by session.
        session_offsets: Where each session starts in `items`, and where the last one ends.
        user_offsets: Where each user's sessions start, and where the last user's end.
        n_items: The size of the catalogue.
        past_counts: How many of the user's first sessions had ended before each one started. By
            default, all the earlier ones had.
    """

    def __init__(
        self,
        items: np.ndarray,
        session_offsets: np.ndarray,
        user_offsets: np.ndarray,
        n_items: int,
        past_counts: np.ndarray | Sequence[int] | None = None,
    ) -> None:
        self.items = items
        self.session_offsets = session_offsets
        self.user_offsets = user_offsets
        self.n_items = n_items
        self.past_counts = np.array(self.session_numbers if past_counts is None else past_counts)

    @staticmethod
    def of(
        users: Sequence[Sequence[np.ndarray]],
        n_items: int,
        past_counts: Sequence[int] | None = None,
    ) -> "Histories":
        """Return the histories of `users`, each of whom is a list of sessions."""
        sessions = [session for user in users for session in user]
        return Histories(
            np.concatenate(sessions, dtype=np.int32),
            offsets(np.array([len(session) for session in sessions])),
            offsets(np.array([len(user) for user in users])),
            n_items,
            past_counts,
        )

    @property
    def n_users(self) -> int:
        return len(self.user_offsets) - 1

    @cached_property
    def session_lengths(self) -> np.ndarray:
        return np.diff(self.session_offsets)

    @cached_property
    def target_offsets(self) -> np.ndarray:
        """The number of targets that come before each session."""
        return offsets(np.maximum(self.session_lengths - 1, 0))

    @cached_property
    def session_of_event(self) -> np.ndarray:
        return np.arange(len(self.session_lengths), dtype=np.int32).repeat(self.session_lengths)

    @cached_property
    def session_users(self) -> np.ndarray:
        return np.arange(self.n_users).repeat(np.diff(self.user_offsets))

    @cached_property
    def session_numbers(self) -> np.ndarray:
        """For each session, the number of sessions that its user had before it."""
        return np.arange(len(self.session_users)) - self.user_offsets[self.session_users]

    def past(self, sessions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and the stop of the range of sessions in each session's history."""
        firsts = self.user_offsets[self.session_users[sessions]]
        return firsts, firsts + self.past_counts[sessions]

    def session_items(self, session: int) -> np.ndarray:
        """Return the items of one session, in order."""
        return self.items[self.session_offsets[session] : self.session_offsets[session + 1]]

    def latest_items(self, starts: np.ndarray, stops: np.ndarray, count: int) -> np.ndarray:
        """Return the last items [ranges, count] of each range, newest first and padded with -1."""
        events = stops[:, None] - np.arange(1, count + 1)
        items, is_real = np.full(events.shape, -1, np.int32), events >= starts[:, None]
        items[is_real] = self.items[events[is_real]]
        return items

    def events(self, sessions: np.ndarray) -> np.ndarray:
        """Return the events of `sessions`, as indices into `items`."""
        return ranges(self.session_offsets[sessions], self.session_lengths[sessions])

    def targets(self, sessions: np.ndarray) -> np.ndarray:
        """Return each event of `sessions` but their first. All ranks come in this order."""
        return ranges(self.session_offsets[sessions] + 1, self.session_lengths[sessions] - 1)

    def with_targets(self, sessions: np.ndarray) -> np.ndarray:
        """Return those of `sessions` that have more than one event."""
        return sessions[self.session_lengths[sessions] > 1]

    def thin(
        self, sessions: np.ndarray, events: int, lengths: np.ndarray | None = None
    ) -> np.ndarray:
        """Return evenly spaced `sessions` that hold about `events` events, or all if fewer.

        With `lengths`, the indices stand for other groups of events, such as users, of those sizes.
        """
        lengths = self.session_lengths if lengths is None else lengths
        total = int(lengths[sessions].sum())
        if total <= events:
            return sessions
        # One huge session would crowd out all the others.
        ordinary = sessions[lengths[sessions] <= events // 10]
        if 0 < len(ordinary) < len(sessions):
            return self.thin(ordinary, events, lengths)
        count = max(1, len(sessions) * events // total)
        return sessions[np.arange(count) * len(sessions) // count]

    def continued(
        self, firsts: np.ndarray, stops: np.ndarray, items: np.ndarray, lengths: np.ndarray
    ) -> "Histories":
        """Return a user for each range of sessions, with one more session after that range.

        The new sessions have these `lengths`, and lie end to end in `items`.
        """
        counts = stops - firsts
        earlier, ends = ranges(firsts, counts), counts.cumsum()
        places = offsets(self.session_lengths[earlier])[ends].repeat(lengths)
        return Histories(
            np.insert(self.items[self.events(earlier)], places, items),
            offsets(np.insert(self.session_lengths[earlier], ends, lengths)),
            offsets(counts + 1),
            self.n_items,
            np.insert(self.past_counts[earlier], ends, counts),
        )


@dataclass(frozen=True, eq=False)
class Log(Histories, Catalogue):
    """Events ordered by user, then by session start, then by time.

    Items are numbered by falling popularity in the training sessions. Under the forward split,
    those that the `environment` model learns come first, then those that the final model adds,
    and then the others by their first event: a model's items are a prefix of the log's. The
    catalogue's items that have no event come last. That order tells the future, so no ranking may
    depend on it.
    """

    items: np.ndarray  # [events] int32
    session_offsets: np.ndarray  # [sessions + 1] int64, into items
    user_offsets: np.ndarray  # [users + 1] int64, into sessions
    session_splits: np.ndarray  # [sessions] int8, a Split
    session_times: np.ndarray  # [sessions] float64, the start in epoch seconds
    user_ids: list[str]
    item_ids: list[str]
    # A run of format 1 has none of the rest.
    event_times: np.ndarray | None = None  # [events] int64, epoch microseconds
    # Only under the forward split: how many of the two models pass each event through the filters.
    event_learners: np.ndarray | None = None  # [events] int8
    # If the log has event types. An outcome may come from a row later than its event's time.
    type_names: list[str] | None = None  # "" is that of rows with no type
    event_types: np.ndarray | None = None  # [events] int8, into type_names: the row's own
    event_outcomes: np.ndarray | None = None  # [events] int8, likewise: what the choice ended as
    # If the log or its catalogue has values.
    event_values: np.ndarray | None = None  # [events] float32, NaN if there is none

    @property
    def is_forward(self) -> bool:
        """Whether the log was split at global times, and not at each user's last session."""
        return self.event_learners is not None

    @property
    def times(self) -> np.ndarray:
        """The time of each event in epoch microseconds. A run of format 1 raises `InputError`."""
        if self.event_times is None:
            raise InputError(NO_TIMES)
        return self.event_times

    @property
    def has_values(self) -> bool:
        return self.event_values is not None or self.item_values is not None

    @property
    def n_items(self) -> int:  # type: ignore[override]
        return len(self.item_ids)

    @cached_property
    def n_logged_items(self) -> int:
        """The number of leading items that cover all events. The others are the catalogue's."""
        return int(self.items.max(initial=-1)) + 1

    @cached_property
    def user_id_array(self) -> np.ndarray:
        return np.array(self.user_ids, object)

    @cached_property
    def past_counts(self) -> np.ndarray:  # type: ignore[override]
        """For each session, the number of its user's first sessions that form its history.

        Under the forward split, those must all have ended before the session starts.
        """
        if not self.is_forward:
            return self.session_numbers.copy()
        bounds = self.times[[self.session_offsets[:-1], self.session_offsets[1:] - 1]]
        distinct, order = np.unique(bounds, return_inverse=True)
        starts, ends = order.reshape(2, -1) + self.session_users * len(distinct)
        ended = np.searchsorted(np.maximum.accumulate(ends), starts)
        return ended - self.user_offsets[self.session_users]

    def learnt(self, split: str) -> "tuple[Log, np.ndarray]":
        """Return the log that the model of `environment` or `train` learns, and its sessions."""
        if self.event_learners is None:
            log = self if self.n_logged_items == self.n_items else self.without_unlogged_items()
            return log, self.sessions(split)
        log = self.keep_events(self.event_learners > (Split.VALID not in SPLITS[split]))
        known = self._cut("item_", slice(log.n_logged_items))
        if log.event_types is not None and log.event_outcomes is not None:
            last = int(np.maximum(log.event_types, log.event_outcomes).max(initial=-1))
            known |= self._cut("type_", slice(last + 1))
        return replace(log, **known), np.arange(len(log.session_times))

    def without_unlogged_items(self) -> "Log":
        """Return this log without the items that only the catalogue has."""
        return replace(self, **self._cut("item_", slice(self.n_logged_items)))

    def _cut(self, prefix: str, kept: np.ndarray | slice) -> dict[str, Any]:
        """Return each field whose name starts with `prefix`, indexed by `kept`."""
        return {
            field.name: column[kept]
            for field in fields(self)
            if field.name.startswith(prefix) and (column := getattr(self, field.name)) is not None
        }

    @cached_property
    def without_test(self) -> "Log":
        """This log without its test sessions."""
        return self.keep_events((self.session_splits != Split.TEST).repeat(self.session_lengths))

    def keep_events(self, kept: np.ndarray) -> "Log":
        """Return a log with only the events in the mask `kept`.

        Sessions and users that are left empty are dropped. Items keep their numbers.
        """
        lengths = np.diff(offsets(kept)[self.session_offsets])
        has_events = lengths > 0
        counts = np.diff(offsets(has_events)[self.user_offsets])
        return replace(
            self,
            items=self.items[kept],
            session_offsets=offsets(lengths[has_events]),
            user_offsets=offsets(counts[counts > 0]),
            session_splits=self.session_splits[has_events],
            session_times=self.session_times[has_events],
            user_ids=self.user_id_array[counts > 0].tolist(),
            **self._cut("event_", kept),
        )

    def sessions(self, split: str) -> np.ndarray:
        """Return the sessions of `environment`, `agent`, `valid`, `test` or `train` (not test)."""
        require_choice("split", split, SPLITS)
        return np.flatnonzero(np.isin(self.session_splits, SPLITS[split]))

    def support(self, sessions: np.ndarray) -> np.ndarray:
        """Return how many events of `sessions` each item has."""
        return np.bincount(self.items[self.events(sessions)], minlength=self.n_items)
