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
    times: np.ndarray | None  # [events] int64, epoch microseconds; only the time split needs them
    lengths: np.ndarray  # [sessions] int64
    users: np.ndarray  # [sessions] int32, into user_ids
    starts: np.ndarray  # [sessions] int64, the time of the first event, even if that is dropped
    support: np.ndarray  # [item_ids] int64, how many events each item has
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
            times=None if self.times is None else self.times[events],
            lengths=lengths[left],
            users=self.users[left],
            starts=self.starts[left],
            support=self.support - self.support_of(~events),  # the fewer events, as a rule
        )

    def support_of(self, events: np.ndarray) -> np.ndarray:
        return np.bincount(self.items[events], minlength=len(self.item_ids))

    def count(self, label: str, report: Report) -> None:
        users = count_distinct(self.users, len(self.user_ids))
        items = int(np.count_nonzero(self.support))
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
        items=items,
        times=times if settings.split == "time" else None,
        lengths=lengths,
        users=users[firsts],
        starts=times[firsts],
        support=np.bincount(items, minlength=len(events.item_ids)),
        user_ids=events.user_ids,
        item_ids=events.item_ids,
    )
    sessions.count(label, report)
    return sessions


def stable_order(major: np.ndarray, minor: np.ndarray) -> np.ndarray:
    """`np.lexsort((minor, major))` for integers with `major >= 0`, many times faster."""
    lowest = int(minor.min())
    span = int(minor.max()) - lowest + 1
    if (int(major.max()) + 1) * span >= 2**63:
        order = _argsort(minor.astype(np.int64) - lowest)
        return order[_argsort(major[order].astype(np.int64))]
    keys = major * np.int64(span)
    keys += minor
    keys -= lowest
    return _argsort(keys)


def _argsort(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of non-negative int64 keys, which it overwrites.

    NumPy's plain sort of values is far faster than its stable argsort. So sort words that hold
    the key above the position, which also breaks the ties. Wide keys take a pass for each part.
    """
    position_bits = len(keys).bit_length()
    key_bits = 63 - position_bits
    if keys.max() >> key_bits:
        order = _argsort(keys & ((1 << key_bits) - 1))
        return order[_argsort(keys[order] >> key_bits)]
    keys <<= position_bits
    keys |= np.arange(len(keys), dtype=np.int32)
    keys.sort()
    keys &= (1 << position_bits) - 1
    return keys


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
