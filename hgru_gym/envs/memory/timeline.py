"""Lays out the events that each read may attend to, as padded batches of indices."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.devices import batch_size
from hgru_gym.data.log import chunks, enumerate_groups, offsets, ranges
from hgru_gym.sessions import SessionBatch

MEMORY_SIZE = 1024  # (state, next item) pairs from a user's earlier sessions
SESSION_WINDOW = 256  # events of the current session
_SPAN = 32  # events of one session that share a padded row
_BATCH_CELLS = 1 << 18
_SHAPE_RATIO = 1.4  # how much the rows of a batch may differ in either size
_GATHER_COST = 8  # gathering a row's memory costs as much as reading it for this many events
_NEVER = 1 << 40
_TIMELINE_EVENTS = 1 << 19


@dataclass(frozen=True)
class PaddedEvents:
    """B runs of up to T consecutive events, each with its user's memory and its session so far.

    Events index the timeline. Padding repeats a real event, and is masked.
    """

    rows: Tensor  # [real events] each one's row in the batch of sessions
    real: Tensor  # [real events] and where it is among the B * T
    events: Tensor  # [B, T]
    positions: Tensor  # [B, T] from 0, in the session
    history: Tensor  # [B, T, 4] the last item is in memory, is a repeat; the running share of each
    keys: Tensor  # [B] add an item to look it up in `Timeline.first_position`
    memory: Tensor  # [B, M] events that were targets
    remembered: Tensor  # [B, M] not padding
    ages: Tensor  # [B, M] sessions between that one and this
    oldest: int
    seen_before: Tensor  # [B, M] an earlier entry holds the same item
    repeated: Tensor  # [B, M] ... in the same session
    window: Tensor  # [B, W] this session's events, up to the span's last
    lags: Tensor  # [B, T, W] how many events ago; negative in the future and for padding


def timelines(sessions: SessionBatch) -> Iterator["Timeline"]:
    """Yield timelines that between them hold every row with an event.

    Adjacent rows that are successive prefixes of one session form a *run*, which is read at once.
    """
    histories, (_, starts, stops) = sessions.source.histories, sessions.current
    rows = np.flatnonzero(stops > starts)
    continues = np.zeros(len(rows), bool)
    continues[1:] = (np.diff([rows, starts[rows], stops[rows]]).T == [1, 0, 1]).all(1)
    firsts = np.flatnonzero(~continues)
    first_rows, counts = rows[firsts], np.diff(firsts, append=len(rows))
    # A user's consecutive sessions share most of their memory.
    begins, ends = (histories.session_offsets[x] for x in histories.past(sessions.sessions))
    unshared = np.minimum((ends - begins)[first_rows], abs(np.diff(ends[first_rows], prepend=0)))
    for part in chunks(np.minimum(unshared, MEMORY_SIZE) + counts, _TIMELINE_EVENTS):
        yield Timeline(sessions, first_rows[part], counts[part])


class Timeline:
    """The earlier sessions that some runs' memories reach into, and then the runs' own sessions.

    Attributes:
        items: [events] The item of each event.
        states: [events, H] The state after each event.
    """

    def __init__(self, batch: SessionBatch, first_rows: np.ndarray, counts: np.ndarray) -> None:
        source, log = batch.source, batch.source.histories
        self._tensor = source.model.tensor
        longest = batch.take(self._tensor(first_rows + counts - 1))
        self._first_rows = first_rows
        self._lengths = longest.length.numpy(force=True)
        self._skipped = self._lengths - counts
        # With all targets numbered in order, a memory is a range of them.
        numbers = log.target_offsets
        user_firsts, stops = log.past(longest.sessions)
        sizes = np.minimum(numbers[stops] - numbers[user_firsts], MEMORY_SIZE)
        firsts = np.minimum(np.searchsorted(numbers, numbers[stops] - sizes, "right") - 1, stops)
        held = np.unique(ranges(firsts, stops - firsts))
        own_items, own_states = longest.encode()
        items = np.concatenate([log.items[log.events(held)], own_items], dtype=np.int64)
        self.items = self._tensor(items)
        self.states = torch.cat([source.past_states(held), own_states])
        lengths = log.session_lengths[held]
        bounds = offsets(lengths)
        self._starts = bounds[-1] + offsets(self._lengths)[:-1]
        # Both end in a dummy entry, which the padding reads if there is no other.
        self._targets = np.append(np.delete(np.arange(bounds[-1]), bounds[:-1]), 0)
        self._target_sessions = np.append(np.arange(len(lengths)).repeat(lengths - 1), 0)
        self._target_bounds = offsets(lengths - 1)
        self._past_stops = np.searchsorted(held, stops)
        self._memory_ends = self._target_bounds[self._past_stops]
        self._memory_sizes = sizes
        self._memory_starts = self._memory_ends - sizes
        self._index_repeats(items)

    def _index_repeats(self, items: np.ndarray) -> None:
        """Find, for each event, whether its item came earlier in the memory or in its session."""
        remembered, count = items[self._targets], len(self._targets)
        entries = np.arange(count)
        by_item = np.sort(np.append(remembered * count + entries, -count))

        def latest_entry(items: np.ndarray, stops: np.ndarray) -> np.ndarray:
            """Return each item's last entry before its stop, or a negative number for none."""
            return by_item[by_item.searchsorted(items * count + stops) - 1] - items * count

        self._previous = latest_entry(remembered, entries)
        owners, positions = enumerate_groups(self._lengths)
        read = items[self._starts[0] :]
        in_memory = latest_entry(read, self._memory_ends[owners]) >= self._memory_starts[owners]
        keys, firsts = np.unique(owners * _NEVER + read, return_index=True)
        self._keys = self._tensor(np.append(keys, np.iinfo(np.int64).max))
        self._first_positions = self._tensor(np.append(positions[firsts], 0))
        flags = np.stack([in_memory, np.ones(len(read), bool)], 1)
        flags[firsts, 1] = False
        totals = np.cumsum(flags, 0)
        totals -= (totals - flags)[np.arange(len(read)) - positions]
        self._history = np.hstack([flags, totals / (positions[:, None] + 1)]).astype(np.float32)

    def first_position(self, keys: Tensor) -> Tensor:
        """Return where a session first holds an item, or a huge number if it never does."""
        found = torch.searchsorted(self._keys, keys)
        return torch.where(self._keys[found] == keys, self._first_positions[found], _NEVER)

    def batches(self) -> Iterator[PaddedEvents]:
        """Yield the runs' events, in batches of similar shape."""
        skipped = self._skipped
        owners, spans = enumerate_groups(-(-(self._lengths - skipped) // _SPAN))
        begins = skipped[owners] + spans * _SPAN
        sizes = np.minimum(self._lengths[owners] - begins, _SPAN)
        rows = (self._first_rows - skipped)[owners] + begins
        widths = self._memory_sizes[owners] + np.minimum(begins, SESSION_WINDOW) + 2 * _SPAN
        shapes = np.ceil(np.log([sizes, widths]) / np.log(_SHAPE_RATIO)).T @ [100, 1]
        budget = batch_size(_BATCH_CELLS, self.states.device)
        for shape in np.unique(shapes):
            alike = np.flatnonzero(shapes == shape)
            cells = (sizes[alike].max() + _GATHER_COST) * widths[alike].max()
            for part in np.array_split(alike, -(-len(alike) // max(1, budget // cells))):
                yield self._batch(owners[part], begins[part], sizes[part], rows[part])

    def _batch(
        self, owners: np.ndarray, begins: np.ndarray, sizes: np.ndarray, rows: np.ndarray
    ) -> PaddedEvents:
        tensor, starts = self._tensor, self._starts[owners, None]
        positions, real = _padded_ranges(begins, sizes)
        entries, remembered = _padded_ranges(
            self._memory_starts[owners], self._memory_sizes[owners]
        )
        entries *= remembered
        sessions, previous = self._target_sessions[entries], self._previous[entries]
        ages = (self._past_stops[owners, None] - 1 - sessions) * remembered
        seen_before = remembered & (previous >= self._memory_starts[owners, None])
        repeated = seen_before & (previous >= self._target_bounds[sessions])
        first = np.maximum(begins - SESSION_WINDOW + 1, 0)
        window, inside = _padded_ranges(first, begins + sizes - first)
        lags = tensor(positions)[:, :, None] - tensor(np.where(inside, window, _NEVER))[:, None]
        return PaddedEvents(
            rows=tensor(ranges(rows, sizes)),
            real=tensor(np.flatnonzero(real)),
            events=tensor(starts + positions),
            positions=tensor(positions),
            history=tensor(self._history[starts - self._starts[0] + positions]),
            keys=tensor(owners * _NEVER),
            memory=tensor(self._targets[entries]),
            remembered=tensor(remembered),
            ages=tensor(ages),
            oldest=int(ages.max()),
            seen_before=tensor(seen_before),
            repeated=tensor(repeated),
            window=tensor(starts + window),
            lags=lags,
        )


def _padded_ranges(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a row for each range, padded with its start, and a mask of the real entries."""
    steps = np.arange(max(lengths.max(), 1))
    real = steps < lengths[:, None]
    return starts[:, None] + steps * real, real
