"""A replay buffer that lives on the device."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Transitions(NamedTuple):
    observation: Tensor  # [rows, inputs]
    action: Tensor  # [rows, actions]
    reward: Tensor  # [rows, 1]
    continues: Tensor  # [rows, 1] 0 where the episode ended
    next_observation: Tensor  # [rows, inputs], or [rows, 0] if nothing is discounted


class TransitionBuffer:
    """A ring of rows. A transition is one row, so a batch costs one gather."""

    def __init__(
        self, capacity: int, inputs: int, actions: int, keep_next: bool, device: torch.device
    ) -> None:
        self._widths = [inputs, actions, 1, 1, inputs * keep_next]
        self._rows = torch.empty(capacity, sum(self._widths), device=device)
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, len(self._rows))

    def add(self, transitions: Transitions) -> None:
        rows = torch.cat([part for part, n in zip(transitions, self._widths, strict=True) if n], 1)
        places = torch.arange(self._added, self._added + len(rows), device=rows.device)
        self._rows.index_copy_(0, places % len(self._rows), rows)
        self._added += len(rows)

    def clear(self) -> None:
        self._added = 0

    def take(self, indices: Tensor) -> Transitions:
        return Transitions(*self._rows.index_select(0, indices).split(self._widths, dim=1))

    def draw(self, size: int, generator: torch.Generator) -> Tensor:
        """Random indices to `take`."""
        return torch.randint(len(self), (size,), generator=generator, device=self._rows.device)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._rows[: len(self)].clone(), "added": self._added}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._added = saved["added"]
        self._rows[: len(self)] = saved["rows"]
