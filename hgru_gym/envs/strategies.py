"""How an action in [-1, 1] changes the session state. Zero changes nothing."""

import torch
from torch import Tensor

STATE_GAIN = 0.75
READ_GAIN = 2.5


def add_noise(state: Tensor, action: Tensor) -> Tensor:
    """Thesis Eq 4.1, kept within the range of a GRU's state."""
    return (state + action).clamp(-1, 1)


def gate(state: Tensor, action: Tensor, predicted: Tensor) -> Tensor:
    """Thesis Eq 4.2, whose gate is one minus this one."""
    return torch.lerp(state, predicted, action.clamp(min=0))


def mix_reads(state: Tensor, action: Tensor, reads: Tensor) -> Tensor:
    """Rescale the state by the first value, and add `reads` [rows, reads, H] by the others."""
    mixed = torch.bmm(action[:, None, 1:], reads)[:, 0]
    return torch.add((1 + STATE_GAIN * action[:, :1]) * state, mixed, alpha=READ_GAIN)
