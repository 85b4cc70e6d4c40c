"""Events put in order and cut into sessions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from hgru_gym.data.blocks import by_blocks, count_used, in_threads, tally
from hgru_gym.data.ledger import Ledger
from hgru_gym.data.log import offsets, ranges
from hgru_gym.data.reading.dates import DAY, SECOND, TELLING_ROWS
from hgru_gym.data.reading.events import Events
from hgru_gym.data.reading.times import EARLIEST_SECOND
from hgru_gym.data.rules import EventRules
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import require

# Session ids are being reused if sessions of over a day hold more than this share of the events.
LONG_SESSIONS_SHARE = 0.02
NIGHT = DAY // 2  # a session with no pause so long is one visit, however long it lasts
LONE_EVENTS_SHARE = 0.9  # with more sessions per event, a guessed unit is likely too large


@dataclass(frozen=True, eq=False)
class Sessions(Events):
    """Events ordered by user, then by session start, then by time. No session is empty."""

    lengths: np.ndarray  # [sessions]
    users: np.ndarray  # [sessions] int32
    starts: np.ndarray  # [sessions] int64, the time of the first event, even if that is dropped

    @cached_property
    def firsts(self) -> np.ndarray:
        """The position of each session's first event."""
        return offsets(self.lengths)[:-1]

    @cached_property
    def support(self) -> np.ndarray:
        """How many events each item has."""
        return self.support_of(slice(None))

    def support_of(self, events: np.ndarray | slice) -> np.ndarray:
        """Return how many events of the mask `events` each item has."""
        return tally(self["item"][events], len(self.names["item"]))

    def lengths_of(self, events: np.ndarray) -> np.ndarray:
        """Return how many events of the mask `events` each session has."""
        return np.add.reduceat(events, self.firsts, dtype=np.int32)

    def keep_events(self, kept: np.ndarray) -> "Sessions":
        """Return these sessions with only the events in the mask `kept`."""
        lengths = self.lengths_of(kept)
        left = lengths > 0
        columns = dict(in_threads(lambda role: (role, self[role][kept]), self.columns))
        return Sessions(columns, self.names, lengths[left], self.users[left], self.starts[left])

    def changes(self, role: str) -> np.ndarray:
        """Return which events start a session, or differ in `role` from the event before."""
        differs = self[role] != np.roll(self[role], 1)
        differs[self.firsts] = True
        return differs

    def first_times(self, role: str) -> np.ndarray:
        """Return the time of the first event with each id of `role`."""
        times = np.full(len(self.names[role]), np.iinfo(np.int64).max)
        np.minimum.at(times, self[role], self["time"])
        return times

    def count(self, label: str, ledger: Ledger) -> None:
        """Record the present size as a step in the ledger."""
        users, items = map(count_used, (np.bincount(self.users), self.support))
        ledger.step(label, users, items, len(self.lengths), len(self["item"]))


def as_sessions(events: Events, lengths: np.ndarray) -> Sessions:
    """Return events that are already in order as sessions of these `lengths`."""
    columns, firsts = dict(events.columns), offsets(lengths)[:-1]
    columns.pop("session", None)
    starts = columns.pop("start", columns["time"])
    return Sessions(columns, events.names, lengths, columns.pop("user")[firsts], starts[firsts])


def cut_sessions(events: Events, settings: DataSettings, ledger: Ledger) -> Sessions:
    """Return the sessions that the log's session ids give or, if it has none, its idle gaps."""
    tick = _resolution(events["time"])
    if tick == DAY:
        ledger.notice("The log has dates but no times of day, so the order within a day is unsure.")
    events = events.reordered(stable_order(events["user"], events["time"], tick))
    times, breaks = events["time"], _differs(events["user"])
    if "session" in events.columns:
        by_id = stable_order(events["user"], events["session"])
        breaks |= _differs(events["session"][by_id])
        breaks |= _cut_reused_ids(times[by_id], _run_lengths(breaks), settings, ledger)
        lengths = _run_lengths(breaks)
        firsts = offsets(lengths)[:-1]
        by_start = np.argsort(by_id[firsts])
        lengths = lengths[by_start]
        events = events.reordered(by_id[ranges(firsts[by_start], lengths)])
        label = "sessions by id"
    else:
        lengths = _run_lengths(breaks | EventRules(settings).starts_session(np.diff(times)))
        require(
            len(lengths) <= max(LONE_EVENTS_SHARE * len(times), TELLING_ROWS)
            or _is_unit_known(times, settings),
            "If the times are seconds, nearly every event is a session of its own: "
            "pass --data.time_unit to say what they count.",
        )
        label = f"sessions by {settings.idle_minutes:g}-minute gaps"
    sessions = as_sessions(events, lengths)
    sessions.count(label, ledger)
    if "interaction" in sessions.columns:
        numbers = np.arange(len(lengths)).repeat(lengths)
        keys = pl.DataFrame([numbers, sessions["item"], sessions.columns.pop("interaction")])
        sessions = sessions.keep_events(keys.to_struct().is_first_distinct().to_numpy())
        sessions.count("drop repeats of an item and a type", ledger)
    return sessions


def _differs(values: np.ndarray) -> np.ndarray:
    return values[1:] != values[:-1]


def _resolution(times: np.ndarray) -> int:
    """Return the longest of a day, a second, a millisecond and a microsecond that divides all."""
    for tick in (DAY, SECOND, SECOND // 1000):
        if all(np.array_equal(part // tick * tick, part) for part in np.array_split(times, 256)):
            return tick
    return 1


def _is_unit_known(times: np.ndarray, settings: DataSettings) -> bool:
    """Return whether the times are dates or were given a unit, rather than taken for seconds."""
    return bool(settings.time_unit or not 0 <= times.min() < EARLIEST_SECOND * SECOND)


def _cut_reused_ids(
    times: np.ndarray, lengths: np.ndarray, settings: DataSettings, ledger: Ledger
) -> np.ndarray | bool:
    """Return between which neighbours to cut sessions that last for days, or False if few do."""
    firsts = offsets(lengths)[:-1]
    ends = firsts + lengths - 1
    gaps = np.diff(times, append=times[-1])
    gaps[ends] = 0
    is_long = (times[ends] - times[firsts] > DAY) & (np.maximum.reduceat(gaps, firsts) > NIGHT)
    is_common = lengths[is_long].sum() > LONG_SESSIONS_SHARE * len(times)
    breaks = EventRules(settings).starts_session(gaps) & is_long.repeat(lengths)
    if not (is_common and breaks.any() and _is_unit_known(times[ends], settings)):
        return False
    ledger.notice(
        f"{is_long.sum():,} session ids span more than a day, so they are taken to be reused, and "
        "are cut at idle gaps; a large --data.idle_minutes keeps them whole."
    )
    return breaks[:-1]


def stable_order(major: np.ndarray, minor: np.ndarray, unit: int = 1) -> np.ndarray:
    """Return `np.lexsort((minor, major))` for integers, many times faster.

    `major` is not negative, and `unit` divides every `minor`. NumPy sorts values far faster than
    it argsorts, so each row becomes one word: both keys, and then its position, which breaks ties.
    This saves a fifth of the time of preparing a large log.
    """
    lowest, bits = np.int64(minor.min()) // unit, len(minor).bit_length()
    span = int(minor.max()) // unit - int(lowest) + 1
    if (int(major.max()) + 1) * span >> (63 - bits):
        keys = pl.DataFrame({"major": major, "minor": minor}).with_row_index()
        return keys.sort("major", "minor", maintain_order=True)["index"].to_numpy()

    def words(block: slice) -> np.ndarray:
        keys = major[block] * np.int64(span) + (minor[block] // unit - lowest)
        return keys << bits | np.arange(block.start, block.stop)

    order = by_blocks(words, len(minor))
    order.sort()
    order &= (1 << bits) - 1
    return order


def _run_lengths(breaks: np.ndarray) -> np.ndarray:
    """Return the lengths of the runs in a sequence, given which neighbours are in two runs."""
    return np.diff(np.flatnonzero(breaks), prepend=-1, append=len(breaks))
