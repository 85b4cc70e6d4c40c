"""The time-major layout that the fused GRU takes."""

from dataclasses import dataclass

import numpy as np

from hgru_gym.data.log import offsets


@dataclass(frozen=True)
class Packing:
    """Sequences of positive lengths, longest first, laid out one time step after another."""

    order: np.ndarray  # [sequences] which sequence each slot holds
    batch_sizes: np.ndarray  # [longest] how many slots are still running at each step
    slots: np.ndarray  # [events] the slot of each packed event
    steps: np.ndarray  # [events] its position in its sequence
    lasts: np.ndarray  # [sequences] the packed event that ends each slot

    @classmethod
    def of(cls, lengths: np.ndarray) -> "Packing":
        batch_sizes = len(lengths) - np.cumsum(np.bincount(lengths))[:-1]
        steps = np.repeat(np.arange(len(batch_sizes)), batch_sizes)
        bounds, order = offsets(batch_sizes), np.argsort(-lengths, kind="stable")
        lasts = bounds[lengths[order] - 1] + np.arange(len(order))
        return cls(order, batch_sizes, np.arange(len(steps)) - bounds[steps], steps, lasts)

    def positions(self, starts: np.ndarray) -> np.ndarray:
        """Where each packed event lies in a flat array whose sequences begin at `starts`."""
        return starts[self.order][self.slots] + self.steps
