"""Events put in order and cut into sessions."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from hgru_gym.data.events import Events
from hgru_gym.data.log import offsets, ranges
from hgru_gym.data.report import Report, count_distinct
from hgru_gym.data.settings import DataSettings
from hgru_gym.data.times import DAY, SECOND, resolution


@dataclass(frozen=True, eq=False)
class Sessions:
    """Events ordered by user, then by session start, then by time. No session is empty."""

    items: np.ndarray  # [events] int32, into item_ids
    times: np.ndarray  # [events] int64, epoch microseconds
    lengths: np.ndarray  # [sessions] int64
    users: np.ndarray  # [sessions] int32, into user_ids
    starts: np.ndarray  # [sessions] int64, the time of the first event, even if that is dropped
    user_ids: pl.Series
    item_ids: pl.Series

    def keep_events(self, kept: np.ndarray) -> "Sessions":
        lengths = np.add.reduceat(kept, offsets(self.lengths)[:-1], dtype=np.int32)
        return self._keep(kept, lengths.astype(np.int64))

    def keep_sessions(self, kept: np.ndarray) -> "Sessions":
        return self._keep(np.repeat(kept, self.lengths), self.lengths * kept)

    def _keep(self, events: np.ndarray, lengths: np.ndarray) -> "Sessions":
        left = lengths > 0
        return replace(
            self,
            items=self.items[events],
            times=self.times[events],
            lengths=lengths[left],
            users=self.users[left],
            starts=self.starts[left],
        )

    def count(self, label: str, report: Report) -> None:
        users = count_distinct(self.users, len(self.user_ids))
        items = count_distinct(self.items, len(self.item_ids))
        report.step(label, users, items, len(self.lengths), len(self.items))


def cut_sessions(events: Events, settings: DataSettings, report: Report) -> Sessions:
    """Sessions by the log's own session ids if it has any, else by idle gaps."""
    tick = resolution(events.times)
    if tick == DAY:
        report.notice(
            "The log has dates but no times of day, so a day's events keep their file order."
        )
    order = stable_order(events.users, events.times // tick)
    users = events.users[order]
    if events.sessions is None:
        times = events.times[order]
        is_idle = np.diff(times) > settings.idle_minutes * 60 * SECOND
        lengths = _run_lengths(is_idle | (users[1:] != users[:-1]))
        label = f"sessions by {settings.idle_minutes:g}-minute gaps"
    else:
        regrouped, lengths = _group_by_session(users, events.sessions[order])
        order = order[regrouped]
        times = events.times[order]
        label = "sessions by id"
    firsts = offsets(lengths)[:-1]
    items = events.items[order]
    sessions = Sessions(
        items, times, lengths, users[firsts], times[firsts], events.user_ids, events.item_ids
    )
    sessions.count(label, report)
    return sessions


def stable_order(major: np.ndarray, minor: np.ndarray) -> np.ndarray:
    """`np.lexsort((minor, major))` for integers, many times faster.

    NumPy vectorises only its plain sort of values. So each pass sorts words that hold some bits
    of the key above the row's position, which also breaks the ties.
    """
    keys = [(key - key.min()).astype(np.int64, copy=False) for key in (minor, major)]
    minor_bits, major_bits = (int(key.max()).bit_length() for key in keys)
    if minor_bits + major_bits < 64:
        keys = [keys[1] << minor_bits | keys[0]]
    position_bits = len(major).bit_length()
    order = None
    for key in keys:
        for shift in range(0, max(int(key.max()).bit_length(), 1), 64 - position_bits):
            words = (key if order is None else key[order]).view(np.uint64) >> shift
            words <<= position_bits
            words |= np.arange(len(words), dtype=np.uint32)
            words.sort()
            words &= (1 << position_bits) - 1
            order = words.view(np.int64) if order is None else order[words.view(np.int64)]
    assert order is not None
    return order


def _run_lengths(breaks: np.ndarray) -> np.ndarray:
    """The lengths of the runs in a sequence, given which neighbours lie in different ones."""
    return np.diff(np.flatnonzero(breaks), prepend=-1, append=len(breaks))


def _group_by_session(users: np.ndarray, sessions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For events in (user, time) order: the order that parts overlapping sessions; the lengths."""
    by_id = stable_order(users, sessions)
    sorted_ids = sessions[by_id]
    lengths = _run_lengths((sorted_ids[1:] != sorted_ids[:-1]) | (users[1:] != users[:-1]))
    firsts = offsets(lengths)[:-1]
    by_start = np.argsort(by_id[firsts])
    return by_id[ranges(firsts[by_start], lengths[by_start])], lengths[by_start]
