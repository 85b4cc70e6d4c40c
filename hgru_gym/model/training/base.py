"""What the training loop needs from a backbone's way of training."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from hgru_gym.data.log import Log
from hgru_gym.model.backbone import Backbone


class Training:
    """One rank's steps over some sessions. The loop sums the ranks' gradients."""

    ignores: tuple[str, ...] = ()  # the fields of `ModelSettings` that it does not read
    draws_globally = True  # from torch's global generator, so that nothing may train beside it
    steps: int  # in an epoch, the same on every rank

    def __init__(
        self, network: Backbone, log: Log, sessions: np.ndarray, seed: int, rank: int, ranks: int
    ) -> None:
        self.network, self.seed, self.rank, self.ranks = network, seed, rank, ranks

    def start(self, graphs: bool, saved: Mapping[str, Any] | None) -> None:
        """Called once the network is on its device. `saved` holds an earlier `state`."""

    def state(self) -> dict[str, Any]:
        """What it needs, besides the weights and the optimiser, to go on exactly."""
        return {}

    def backward(self, epoch: int, step: int) -> Tensor:
        """Set the gradient of every weight that trains, and return the summed loss."""
        raise NotImplementedError

    def update(self, optimizer: Any) -> None:
        optimizer.step()

    def settle(
        self, optimizer: Any, known: int, passes: float, backward: Callable[[int], object]
    ) -> None:
        """Slow down a new optimiser for weights that are trained already, on the first `known`
        items, and for as long as `passes` over these sessions would take. `backward` sets
        the gradients of a step, summed over the ranks."""
        raise NotImplementedError
