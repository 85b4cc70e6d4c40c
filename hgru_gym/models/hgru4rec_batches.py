"""User-parallel mini-batches (thesis Fig. 6).

A lane is one row of the batch, which runs through some users' sessions in order. A step takes one
piece of a session from each lane.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import Log, offsets, ranges
from hgru_gym.models.losses import NegativeSampler, distinct_rows
from hgru_gym.models.ops import Packing
from hgru_gym.models.settings import ModelSettings

_STEP_EVENTS = 600  # about how many events a step takes, unless the settings give the lanes
_MAX_PADDED_EVENTS = 16 * _STEP_EVENTS  # the default pieces fit, however short the sessions are


class Batch(NamedTuple):
    """One training step's packed pieces. Items are indices into `rows`."""

    rows: Tensor  # [rows] the distinct items that the step touches, negatives first
    lanes: Tensor  # [slots] the lane of each slot
    same_user: Tensor  # [slots, 1] the lane's previous piece was this user's
    new_session: Tensor  # [slots, 1] and that piece ended a session
    batch_sizes: Tensor  # [steps] on the host, where cuDNN wants it
    slots: Tensor  # [events] the slot of each event
    lasts: Tensor  # [slots] the event that ends each slot
    inputs: Tensor  # [events]
    scored: Tensor  # [targets] the events that have a next item
    targets: Tensor  # [targets]
    negative_counts: Tensor  # [negatives] how often each was drawn
    negative_expected: Tensor  # [negatives] how often it is drawn on average
    n_rows: int  # any later rows are padding
    target_mask: Tensor | None = None  # [targets] 0 for padding; None if the batch is not padded


class UserParallelBatches:
    """Concatenates the users in a random order, and cuts that sequence into equal lanes.

    So every lane is busy until the last step, however few or uneven the users are. A user who
    is cut in two starts the second lane from zero states.
    """

    def __init__(
        self,
        log: Log,
        sessions: np.ndarray,
        settings: ModelSettings,
        seed: int,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self._items = log.items
        self._seed = seed
        self._rank = rank
        self._sampler = NegativeSampler(log.support(sessions), settings)
        self._epoch = -1

        # A session is cut into equal pieces, which leaves no stub at its end.
        counts = -(-log.session_lengths[sessions] // settings.piece_length)
        numbers = ranges(np.zeros_like(counts), counts)
        sessions = sessions.repeat(counts)
        counts = counts.repeat(counts)
        lengths = log.session_lengths[sessions]
        begins = numbers * lengths // counts
        self._lengths = (numbers + 1) * lengths // counts - begins
        self._starts = log.session_offsets[sessions] + begins
        self._session_ends = log.session_offsets[sessions + 1]
        self._opens = numbers == 0
        self._users = log.session_users[sessions]

        n_pieces = len(sessions)
        wanted = settings.lanes or max(1, round(_STEP_EVENTS / self._lengths.mean()))
        self.lanes = min(wanted, n_pieces // world_size)
        all_lanes = self.lanes * world_size
        lane_offsets = np.arange(all_lanes + 1) * n_pieces // all_lanes
        lane_lengths = np.diff(lane_offsets)
        self.steps = int(lane_lengths.max())
        # Lanes are dealt by length, so each process holds a longest one whenever there are enough.
        own = np.argsort(-lane_lengths, kind="stable")[rank::world_size]
        self._lane_starts = lane_offsets[own]
        self._lane_lengths = lane_lengths[own]

        self._longest = int(self._lengths.max())
        events = self._longest * self.lanes
        self._max_negatives = settings.negatives + settings.in_batch_negatives * events
        self._can_pad = events <= max(_MAX_PADDED_EVENTS, 4 * self._lengths.mean() * self.lanes)

    def get(self, epoch: int, step: int, device: torch.device, pad: bool = False) -> Batch | None:
        """Return the batch of one step, or None if this process's lanes have just run out.

        With `pad`, all steps in which every lane is busy have one shape, as a CUDA graph needs,
        unless a few long pieces would make that shape huge.
        """
        if epoch != self._epoch:
            counts = np.bincount(self._users)
            users = np.random.default_rng([self._seed, epoch]).permutation(len(counts))
            self._shuffled = ranges(offsets(counts)[users], counts[users])
            self._epoch = epoch
        lanes = np.flatnonzero(step < self._lane_lengths)
        if not len(lanes):
            return None
        positions = self._lane_starts[lanes] + step
        pieces = self._shuffled[positions]
        packing = Packing(self._lengths[pieces])
        events = packing.positions(self._starts[pieces])
        pieces = pieces[packing.order]
        previous = self._shuffled[positions[packing.order] - 1]
        same_user = (self._users[pieces] == self._users[previous]) & (step > 0)

        scored = np.flatnonzero(events + 1 < self._session_ends[pieces][packing.slots])
        targets = self._items[events[scored] + 1]
        rng = np.random.default_rng([self._seed, epoch, step, self._rank])
        negatives, counts, expected = self._sampler.draw(targets, rng)
        rows, indices = distinct_rows(negatives, np.append(self._items[events], targets))
        arrays = {
            "rows": rows,
            "lanes": lanes[packing.order],
            "same_user": same_user[:, None],
            "new_session": (same_user & self._opens[pieces])[:, None],
            "batch_sizes": packing.batch_sizes,
            "slots": packing.slots,
            "lasts": packing.lasts,
            "inputs": indices[: len(events)],
            "scored": scored,
            "targets": indices[len(events) :],
            "negative_counts": counts,
            "negative_expected": expected,
        }
        if pad and self._can_pad and len(lanes) == self.lanes:
            arrays |= self._padded(arrays, packing)
        tensors = {
            name: torch.from_numpy(values).to(
                "cpu" if name == "batch_sizes" else device, non_blocking=True
            )
            for name, values in arrays.items()
        }
        return Batch(n_rows=len(rows), **tensors)

    def _padded(self, arrays: dict[str, np.ndarray], packing: Packing) -> dict[str, np.ndarray]:
        """Return the arrays that change when every piece is padded to the longest one's length."""
        events = self._longest * self.lanes
        negatives = self._max_negatives
        positions = packing.steps * self.lanes + packing.slots
        inputs = np.zeros(events, np.int64)
        inputs[positions] = arrays["inputs"]
        return {
            "rows": _pad(arrays["rows"], negatives + events + self.lanes),
            "batch_sizes": np.full(self._longest, self.lanes),
            "slots": np.arange(events) % self.lanes,
            "lasts": positions[packing.lasts],
            "inputs": inputs,
            "scored": _pad(positions[arrays["scored"]], events),
            "targets": _pad(arrays["targets"], events),
            "target_mask": _pad(np.ones_like(arrays["targets"], np.float32), events),
            # The rows that follow the negatives join them, with a count of zero.
            "negative_counts": _pad(arrays["negative_counts"], negatives),
            "negative_expected": _pad(arrays["negative_expected"], negatives, 1),
        }


def _pad(values: np.ndarray, size: int, filler: int = 0) -> np.ndarray:
    # This is several times faster than `np.pad`, and the host is what limits training on a GPU.
    return np.append(values, np.full(size - len(values), filler, values.dtype))
