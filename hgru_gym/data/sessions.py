"""Events put in order and cut into sessions."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from hgru_gym.data.blocks import by_blocks, take, tally
from hgru_gym.data.ledger import Ledger, count_distinct
from hgru_gym.data.log import offsets, ranges
from hgru_gym.data.reading.dates import DAY, SECOND, TELLING_ROWS
from hgru_gym.data.reading.events import Events
from hgru_gym.data.reading.times import EARLIEST_SECOND, resolution
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import require

# Session ids are being reused if sessions of over a day hold more than this share of the events.
LONG_SESSIONS_SHARE = 0.02
NIGHT = DAY // 2  # a session with no pause so long is one visit, however long it lasts
LONE_EVENTS_SHARE = 0.9  # with more sessions per event, a guessed unit is likely too large


@dataclass(frozen=True, eq=False)
class Sessions:
    """Events ordered by user, then by session start, then by time. No session is empty."""

    items: np.ndarray  # [events] int32, into item_ids
    columns: dict[str, np.ndarray]  # [events] each, by their field of `Log`
    lengths: np.ndarray  # [sessions] int64
    users: np.ndarray  # [sessions] int32, into user_ids
    starts: np.ndarray  # [sessions] int64, the time of the first event, even if that is dropped
    support: np.ndarray  # [item_ids] int64, how many events each item has
    user_ids: pl.Series
    item_ids: pl.Series
    type_names: list[str] | None

    def keep_events(self, kept: np.ndarray) -> "Sessions":
        lengths = self.lengths_of(kept)
        left = lengths > 0
        return replace(
            self,
            items=self.items[kept],
            columns={name: column[kept] for name, column in self.columns.items()},
            lengths=lengths[left],
            users=self.users[left],
            starts=self.starts[left],
            support=self.support - self.support_of(~kept),  # the fewer events, as a rule
        )

    def lengths_of(self, events: np.ndarray) -> np.ndarray:
        return np.add.reduceat(events, offsets(self.lengths)[:-1], dtype=np.int32).astype(np.int64)

    def support_of(self, events: np.ndarray) -> np.ndarray:
        return tally(self.items[events], len(self.item_ids))

    def arrivals(self, codes: np.ndarray, size: int) -> np.ndarray:
        """The time of the first event with each of `size` codes."""
        times = np.full(size, np.iinfo(np.int64).max)
        np.minimum.at(times, codes, self.columns["event_times"])
        return times

    def count(self, label: str, ledger: Ledger) -> None:
        users = count_distinct(self.users, len(self.user_ids))
        items = int(np.count_nonzero(self.support))
        ledger.step(label, users, items, len(self.lengths), len(self.items))


def cut_sessions(events: Events, settings: DataSettings, ledger: Ledger) -> Sessions:
    """Sessions by the log's own session ids if it has any, else by idle gaps."""
    tick = resolution(events.times)
    if tick == DAY:
        ledger.notice(
            "The log has dates but no times of day, so a day's events keep their file order."
        )
    order = stable_order(events.users, events.times, tick)
    users = take(events.users, order)
    if events.sessions is None:
        times = take(events.times, order)
        lengths = _run_lengths(_is_idle(times, settings) | (users[1:] != users[:-1]))
        require(
            len(lengths) <= max(LONE_EVENTS_SHARE * len(times), TELLING_ROWS)
            or _is_unit_known(times, settings),
            "If the times are seconds, nearly every event is a session of its own: "
            "pass --data.time_unit to say what they count.",
        )
        label = f"sessions by {settings.idle_minutes:g}-minute gaps"
    else:
        regrouped, lengths = _group_by_session(users, take(events.sessions, order))
        by_time, order = order, take(order, regrouped)
        times = take(events.times, order)
        if (visits := _cut_reused_ids(times, lengths, settings, ledger)) is not None:
            regrouped, lengths = _by_start(regrouped, visits)
            order = take(by_time, regrouped)
            times = take(events.times, order)
        label = "sessions by id"
    firsts = offsets(lengths)[:-1]
    items = take(events.items, order)
    sessions = Sessions(
        items=items,
        columns={"event_times": times}
        | {name: take(x, order) for name, x in events.columns.items()},
        lengths=lengths,
        users=users[firsts],
        starts=times[firsts],
        support=tally(items, len(events.item_ids)),
        user_ids=events.user_ids,
        item_ids=events.item_ids,
        type_names=events.type_names,
    )
    sessions.count(label, ledger)
    if events.kinds is not None:
        numbers = np.repeat(np.arange(len(lengths)), lengths)
        keys = pl.DataFrame({"session": numbers, "item": items, "kind": events.kinds[order]})
        sessions = sessions.keep_events(keys.to_struct().is_first_distinct().to_numpy())
        sessions.count("drop repeats of an item and a type", ledger)
    return sessions


def _is_idle(times: np.ndarray, settings: DataSettings) -> np.ndarray:
    """Whether each gap between neighbours is long enough to start a session."""
    idle = settings.idle_minutes * 60 * SECOND
    return by_blocks(lambda block: times[1:][block] - times[block] > idle, len(times) - 1)


def _is_unit_known(times: np.ndarray, settings: DataSettings) -> bool:
    """Whether the times are dates or were given a unit, rather than taken for seconds."""
    return bool(settings.time_unit or not 0 <= times.min() < EARLIEST_SECOND * SECOND)


def _cut_reused_ids(
    times: np.ndarray, lengths: np.ndarray, settings: DataSettings, ledger: Ledger
) -> np.ndarray | None:
    """If many sessions last for days: the lengths once those are cut at their idle gaps."""
    ends = offsets(lengths)[1:] - 1
    is_long = times[ends] - times[ends - lengths + 1] > DAY
    if not is_long.any() or not _is_unit_known(times[ends], settings):
        return None
    gaps = np.diff(times, append=times[-1])
    gaps[ends] = 0
    is_long &= np.maximum.reduceat(gaps, ends - lengths + 1) > NIGHT
    if lengths[is_long].sum() <= LONG_SESSIONS_SHARE * len(times):
        return None
    breaks = _is_idle(times, settings) & np.repeat(is_long, lengths)[1:]
    breaks[ends[:-1]] = True
    if breaks.sum() == len(lengths) - 1:
        return None
    ledger.notice(
        f"{is_long.sum():,} session ids span more than a day, so they are taken to be reused, and "
        "are cut at idle gaps; a large --data.idle_minutes keeps them whole."
    )
    return _run_lengths(breaks)


def stable_order(major: np.ndarray, minor: np.ndarray, unit: int = 1) -> np.ndarray:
    """`np.lexsort((minor, major))` for integers with `major >= 0`, many times faster.

    `unit` divides every `minor`.
    """
    lowest = np.int64(minor.min()) // unit
    span, majors = int(minor.max()) // unit - int(lowest) + 1, int(major.max()) + 1
    if majors * span >= 2**63:
        order = _argsort(lambda block: minor[block] // unit - lowest, len(minor), span)
        return take(order, _argsort(lambda block: major[order[block]], len(major), majors))
    return _argsort(
        lambda block: major[block] * np.int64(span) + (minor[block] // unit - lowest),
        len(major),
        majors * span,
    )


def _argsort(keys: Callable[[slice], np.ndarray], rows: int, limit: int) -> np.ndarray:
    """A stable argsort of keys in [0, `limit`), which are given a block at a time.

    NumPy's plain sort of values is far faster than its stable argsort. So sort words that hold
    the key above the position, which also breaks the ties. Wide keys take a pass for each part.
    """
    position_bits = rows.bit_length()
    key_bits = 63 - position_bits
    if limit > 1 << key_bits:
        order = _argsort(lambda block: keys(block) & (1 << key_bits) - 1, rows, 1 << key_bits)
        high = by_blocks(lambda block: keys(block) >> key_bits, rows)
        limit = (limit >> key_bits) + 1
        return take(order, _argsort(lambda block: high[order[block]], rows, limit))
    words = by_blocks(
        lambda block: (
            keys(block).astype(np.int64) << position_bits | np.arange(block.start, block.stop)
        ),
        rows,
    )
    words.sort()
    words &= (1 << position_bits) - 1
    return words


def _run_lengths(breaks: np.ndarray) -> np.ndarray:
    """The lengths of the runs in a sequence, given which neighbours lie in different ones."""
    return np.diff(np.flatnonzero(breaks), prepend=-1, append=len(breaks))


def _group_by_session(users: np.ndarray, sessions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For events in (user, time) order: the order that parts overlapping sessions; the lengths."""
    by_id = stable_order(users, sessions)
    sorted_ids = take(sessions, by_id)
    lengths = _run_lengths((sorted_ids[1:] != sorted_ids[:-1]) | (users[1:] != users[:-1]))
    return _by_start(by_id, lengths)


def _by_start(by_id: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Runs of positions and their lengths, put in the order of each run's first position."""
    firsts = offsets(lengths)[:-1]
    by_start = np.argsort(by_id[firsts])
    return by_id[ranges(firsts[by_start], lengths[by_start])], lengths[by_start]
