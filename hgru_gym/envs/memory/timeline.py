"""Which events each read may look at, as padded batches of indices."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.devices import batch_size
from hgru_gym.data.log import Log, offsets, ranges

MEMORY_SIZE = 1024  # (state, next item) pairs from a user's earlier sessions
SESSION_WINDOW = 256  # events of the current session
_PIECE = 32  # events of one session that share a padded row
_BATCH_CELLS = 1 << 18
_NEVER = 1 << 40


def memory_spans(
    lengths: np.ndarray, user_firsts: np.ndarray, sessions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """With all targets numbered in order: where each session's begin, and the memory's start
    and end for each of `sessions`, whose users' first sessions are `user_firsts`."""
    bounds = offsets(lengths - 1)
    ends = bounds[sessions]
    return bounds, np.maximum(ends - MEMORY_SIZE, bounds[user_firsts]), ends


def remembered_sessions(log: Log, sessions: np.ndarray) -> np.ndarray:
    """`sessions` and the earlier ones that their memories reach into, in order."""
    user_firsts = log.user_offsets[log.session_users[sessions]]
    bounds, starts, _ = memory_spans(log.session_lengths, user_firsts, sessions)
    firsts = np.minimum(np.searchsorted(bounds, starts, "right") - 1, sessions)
    return np.unique(ranges(firsts, sessions - firsts + 1))


@dataclass(frozen=True)
class Pieces:
    """B runs of up to T consecutive events, each with its user's memory and its session so far.

    Events index the timeline. Padding repeats a real event, and is masked.
    """

    rows: Tensor  # [real events] where each goes in the result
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
    window: Tensor  # [B, W] this session's events, up to the piece's last
    lags: Tensor  # [B, T, W] how many events ago; negative in the future and for padding


class Timeline:
    """Consecutive sessions of some users, with the state [events, H] after each event.

    `sessions` are those to be read; the others only serve as memory.
    """

    def __init__(
        self,
        items: np.ndarray,
        lengths: np.ndarray,
        users: np.ndarray,
        sessions: np.ndarray,
        states: Tensor,
    ) -> None:
        self.states, self._device = states, states.device
        items = items.astype(np.int64)
        self.items = self._tensor(items)
        bounds = offsets(lengths)
        self._starts, self._lengths, self._sessions = bounds[sessions], lengths[sessions], sessions
        self.events = ranges(self._starts, self._lengths)
        self._targets = np.delete(np.arange(len(items)), bounds[:-1])
        self._target_sessions = np.repeat(np.arange(len(lengths)), lengths - 1)
        self._target_bounds, self._memory_starts, self._memory_ends = memory_spans(
            lengths, np.searchsorted(users, users[sessions]), sessions
        )
        # Sorted by item and then by time, the entry before a key is that item's last occurrence.
        count = len(self._targets) + 1
        by_item = np.concatenate(
            [[-count], np.sort(items[self._targets] * count + np.arange(count - 1))]
        )
        same_item = by_item[1:] // count == by_item[:-1] // count
        self._previous = np.full(count, -1)
        self._previous[by_item[1:][same_item] % count] = by_item[:-1][same_item] % count
        owners = np.repeat(np.arange(len(sessions)), self._lengths)
        read = items[self.events]
        latest = by_item[np.searchsorted(by_item, read * count + self._memory_ends[owners]) - 1]
        in_memory = latest >= read * count + self._memory_starts[owners]
        keys, firsts = np.unique(owners * _NEVER + read, return_index=True)
        positions = self.events - self._starts[owners]
        self._keys = self._tensor(np.append(keys, np.iinfo(np.int64).max))
        self._first_positions = self._tensor(np.append(positions[firsts], 0))
        flags = np.stack([in_memory, np.ones(len(read), bool)], 1)
        flags[firsts, 1] = False
        totals = np.cumsum(flags, 0)
        totals -= (totals - flags)[np.arange(len(read)) - positions]
        self._history = np.hstack([flags, totals / (positions[:, None] + 1)]).astype(np.float32)

    def first_position(self, keys: Tensor) -> Tensor:
        """Where a session first holds an item; a huge number if it never does."""
        found = torch.searchsorted(self._keys, keys)
        return torch.where(self._keys[found] == keys, self._first_positions[found], _NEVER)

    def pieces(self, last_only: bool) -> Iterator[Pieces]:
        """Every event of the sessions to be read, or the last of each, in batches of like shape."""
        counts = np.ones_like(self._lengths) if last_only else -(-self._lengths // _PIECE)
        owners = np.repeat(np.arange(len(counts)), counts)
        if last_only:
            begins, sizes = self._lengths - 1, counts
        else:
            begins = (np.arange(len(owners)) - offsets(counts)[owners]) * _PIECE
            sizes = np.minimum(self._lengths[owners] - begins, _PIECE)
        rows = offsets(sizes)[:-1]
        memory_sizes = (self._memory_ends - self._memory_starts)[owners]
        widths = memory_sizes + np.minimum(begins, SESSION_WINDOW) + 2 * _PIECE
        shapes = np.ceil(np.log(sizes) / np.log(1.4)) * 100 + np.ceil(np.log(widths) / np.log(1.4))
        budget = batch_size(_BATCH_CELLS, self._device)
        for shape in np.unique(shapes):
            alike = np.flatnonzero(shapes == shape)
            # Gathering a row's memory costs about as much as reading it for a few more events.
            cells = (sizes[alike].max() + 8) * widths[alike].max()
            for part in np.array_split(alike, -(-len(alike) // max(1, budget // cells))):
                yield self._batch(owners[part], begins[part], sizes[part], rows[part])

    def _batch(
        self, owners: np.ndarray, begins: np.ndarray, sizes: np.ndarray, rows: np.ndarray
    ) -> Pieces:
        tensor, starts = self._tensor, self._starts[owners, None]
        positions, real = _padded_ranges(begins, sizes)
        ends = self._memory_ends[owners]
        entries, remembered = _padded_ranges(
            self._memory_starts[owners], ends - self._memory_starts[owners]
        )
        entries *= remembered
        targets, sessions = (
            x if len(x) else np.zeros(1, int) for x in (self._targets, self._target_sessions)
        )
        ages = (self._sessions[owners, None] - 1 - sessions[entries]) * remembered
        seen_before = remembered & (self._previous[entries] >= self._memory_starts[owners, None])
        repeated = seen_before & (self._previous[entries] >= self._target_bounds[sessions[entries]])
        first = np.maximum(begins - SESSION_WINDOW + 1, 0)
        window, inside = _padded_ranges(first, begins + sizes - first)
        lags = tensor(positions)[:, :, None] - tensor(np.where(inside, window, _NEVER))[:, None]
        return Pieces(
            rows=tensor(ranges(rows, sizes)),
            real=tensor(np.flatnonzero(real)),
            events=tensor(starts + positions),
            positions=tensor(positions),
            history=tensor(self._history[np.searchsorted(self.events, starts) + positions]),
            keys=tensor(owners * _NEVER),
            memory=tensor(targets[entries]),
            remembered=tensor(remembered),
            ages=tensor(ages),
            oldest=int(ages.max()),
            seen_before=tensor(seen_before),
            repeated=tensor(repeated),
            window=tensor(starts + window),
            lags=lags,
        )

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device)


def _padded_ranges(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A row for each range, padded with its start; and which entries are real."""
    steps = np.arange(max(lengths.max(), 1))
    real = steps < lengths[:, None]
    return starts[:, None] + steps * real, real
