"""User-parallel batches (thesis Fig. 6), with a piece of a session from each lane in a step."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import Log, offsets, ranges
from hgru_gym.model.hgru4rec.packing import Packing
from hgru_gym.model.settings import ModelSettings
from hgru_gym.model.training.negatives import NegativeSampler, distinct_rows

_STEP_EVENTS = 600
_MOST_PADDED_EVENTS = 16 * _STEP_EVENTS  # the default pieces fit, however short the sessions


class Batch(NamedTuple):
    """One step. Items are given as indices into `rows`, whose first entries are the negatives."""

    rows: Tensor  # [rows] the distinct items that the step touches
    lanes: Tensor  # [slots] the lane of each slot
    resumes: Tensor  # [slots, 1] the lane's last piece was this user's
    opens: Tensor  # [slots, 1] ... and it ended a session
    batch_sizes: Tensor  # [steps] on the host, where the fused GRU wants it
    slots: Tensor  # [events]
    lasts: Tensor  # [slots] the event that ends each
    inputs: Tensor  # [events]
    scored: Tensor  # [targets] the events that have a next item
    targets: Tensor  # [targets]
    negative_counts: Tensor  # [negatives] how often each was drawn
    negative_expected: Tensor  # [negatives] how often it is drawn on average
    real_rows: int  # any after these are padding
    real_targets: Tensor | None  # [targets] 0 for padding, if there is any


class Batches:
    """Lays the users end to end in a random order, and cuts that line into equal lanes.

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
        self._items, self._seed, self._rank = log.items, seed, rank
        self._sampler = NegativeSampler(log.support(sessions), settings)
        lengths = log.session_lengths[sessions]
        counts = -(-lengths // settings.piece_length)
        owner = np.repeat(np.arange(len(sessions)), counts)
        number = np.arange(len(owner)) - offsets(counts)[owner]
        # Equal pieces leave no stub at the end of a session.
        begin = number * lengths[owner] // counts[owner]
        self._lengths = (number + 1) * lengths[owner] // counts[owner] - begin
        self._starts = log.session_offsets[sessions][owner] + begin
        self._session_ends = log.session_offsets[sessions + 1][owner]
        self._opens = number == 0
        self._users = log.session_users[sessions][owner]
        self._user_pieces = np.bincount(self._users)
        wanted = settings.lanes or max(1, round(_STEP_EVENTS / self._lengths.mean()))
        self.lanes = min(wanted, len(owner) // world_size)
        lanes = self.lanes * world_size
        bounds = np.arange(lanes + 1) * len(owner) // lanes
        self.steps = int(np.diff(bounds).max())
        # Dealt by length, so that each rank holds a longest lane whenever there are enough.
        own = np.argsort(-np.diff(bounds), kind="stable")[rank::world_size]
        self._lane_starts, self._lane_lengths = bounds[own], np.diff(bounds)[own]
        self._epoch, self._line = -1, owner
        self._longest = int(self._lengths.max())
        events = self._longest * self.lanes
        self._most_negatives = settings.negatives + settings.in_batch_negatives * events
        self._can_pad = events <= max(_MOST_PADDED_EVENTS, 4 * self._lengths.mean() * self.lanes)

    def get(self, epoch: int, step: int, device: torch.device, pad: bool = False) -> Batch | None:
        """The batch of one step, or None if this rank's lanes have just run out.

        With `pad`, all steps in which every lane is busy have one shape, unless a few long pieces
        would make that shape huge.
        """
        if epoch != self._epoch:
            users = np.random.default_rng([self._seed, epoch]).permutation(len(self._user_pieces))
            self._line = ranges(offsets(self._user_pieces)[users], self._user_pieces[users])
            self._epoch = epoch
        lanes = np.flatnonzero(step < self._lane_lengths)
        if not len(lanes):
            return None
        places = self._lane_starts[lanes] + step
        pieces = self._line[places]
        packing = Packing.of(self._lengths[pieces])
        events = packing.positions(self._starts[pieces])
        lanes, places, pieces = (x[packing.order] for x in (lanes, places, pieces))
        resumes = (self._users[pieces] == self._users[self._line[places - 1]]) & (step > 0)
        scored = np.flatnonzero(events + 1 < self._session_ends[pieces][packing.slots])
        inputs, targets = self._items[events], self._items[events[scored] + 1]
        rng = np.random.default_rng([self._seed, epoch, step, self._rank])
        negatives, counts, expected = self._sampler.draw(targets, rng)
        rows, indices = distinct_rows(negatives, np.concatenate([inputs, targets]))
        arrays = {
            "rows": rows,
            "lanes": lanes,
            "resumes": resumes[:, None],
            "opens": (resumes & self._opens[pieces])[:, None],
            "batch_sizes": packing.batch_sizes,
            "slots": packing.slots,
            "lasts": packing.lasts,
            "inputs": indices[: len(inputs)],
            "scored": scored,
            "targets": indices[len(inputs) :],
            "negative_counts": counts,
            "negative_expected": expected,
        }
        if pad and self._can_pad and len(lanes) == self.lanes:
            arrays |= self._padding(arrays, packing)
        tensors = {
            name: torch.from_numpy(values).to(
                "cpu" if name == "batch_sizes" else device, non_blocking=True
            )
            for name, values in arrays.items()
        }
        return Batch(real_rows=len(rows), real_targets=tensors.pop("real_targets", None), **tensors)

    def _padding(self, arrays: dict[str, np.ndarray], packing: Packing) -> dict[str, np.ndarray]:
        """Every piece runs on to the longest's length, and nothing scores what it then does."""
        events, negatives = self._longest * self.lanes, self._most_negatives
        places = packing.steps * self.lanes + packing.slots
        inputs = np.zeros(events, np.int64)
        inputs[places] = arrays["inputs"]
        return {
            "rows": _filled(arrays["rows"], negatives + events + self.lanes),
            "batch_sizes": np.full(self._longest, self.lanes),
            "slots": np.arange(events) % self.lanes,
            "lasts": places[packing.lasts],
            "inputs": inputs,
            "scored": _filled(places[arrays["scored"]], events),
            "targets": _filled(arrays["targets"], events),
            "real_targets": _filled(np.ones(len(arrays["targets"]), np.float32), events),
            # The rows after the negatives join them, as drawn no times.
            "negative_counts": _filled(arrays["negative_counts"], negatives),
            "negative_expected": _filled(arrays["negative_expected"], negatives, 1),
        }


def _filled(values: np.ndarray, size: int, filler: int = 0) -> np.ndarray:
    return np.concatenate([values, np.full(size - len(values), filler, values.dtype)])
