"""Fitting a few parameters on top of a frozen model."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor


def minimise(
    loss: Callable[[], Tensor], parameters: Iterable[Tensor], rate: float, steps: int
) -> None:
    """Run Adam on a `loss` that draws its own batches, as the rate falls linearly to zero."""
    optimizer = torch.optim.Adam(parameters, rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()
