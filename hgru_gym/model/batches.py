"""User-parallel batches (thesis Fig. 6), with a piece of a session from each lane in a step."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import Log, offsets, ranges
from hgru_gym.model.negatives import NegativeSampler
from hgru_gym.model.packing import Packing
from hgru_gym.model.settings import ModelSettings

_STEP_EVENTS = 600


@dataclass(frozen=True)
class Batch:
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

    def get(self, epoch: int, step: int, device: torch.device) -> Batch | None:
        """The batch of one step, or None if this rank's lanes have just run out."""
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
        rows, indices = _distinct_rows(negatives, np.concatenate([inputs, targets]))

        def tensor(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(device, non_blocking=True)

        return Batch(
            rows=tensor(rows),
            lanes=tensor(lanes),
            resumes=tensor(resumes[:, None]),
            opens=tensor((resumes & self._opens[pieces])[:, None]),
            batch_sizes=torch.from_numpy(packing.batch_sizes),
            slots=tensor(packing.slots),
            lasts=tensor(packing.lasts),
            inputs=tensor(indices[: len(inputs)]),
            scored=tensor(scored),
            targets=tensor(indices[len(inputs) :]),
            negative_counts=tensor(counts),
            negative_expected=tensor(expected),
        )


def _distinct_rows(negatives: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted, distinct `negatives` and then the other `items`; and where each item is."""
    indices = np.searchsorted(negatives, items)
    other = np.append(negatives, -1)[indices] != items
    others, inverse = np.unique(items[other], return_inverse=True)
    indices[other] = len(negatives) + inverse
    return np.concatenate([negatives, others]), indices
