"""A position in a replay, and what comes of a decision there."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from hgru_gym.envs.replay.dynamics import Replay


class Cursor(NamedTuple):
    """Where each row stands."""

    slot: Tensor  # [rows] its session, as an index into the replay's
    seen: Tensor  # [rows] how many of its events have happened
    state: Tensor  # [rows, H]

    def take(self, rows: Tensor | slice) -> "Cursor":
        return Cursor(self.slot[rows], self.seen[rows], self.state[rows])

    def where(self, mask: Tensor, other: "Cursor") -> "Cursor":
        return Cursor(
            torch.where(mask, self.slot, other.slot),
            torch.where(mask, self.seen, other.seen),
            torch.where(mask[:, None], self.state, other.state),
        )


@dataclass(frozen=True)
class Step:
    """A decision's result. Ranks are of the targets up to the next decision, padded with 0.

    The reward is computed when it is read, so what needs ranks alone never calls or imports it.
    """

    replay: "Replay"
    start: Cursor
    action: Tensor  # [rows, action]
    events: Tensor  # [rows, interval] the table rows that the targets follow
    carried: Tensor | None  # [rows, interval - 1, H] the states that rank the later targets
    cursor: Cursor
    terminated: Tensor  # [rows]
    ranks: Tensor  # [rows, interval]
    neutral_ranks: Tensor  # [rows, interval]

    @cached_property
    def earned(self) -> Tensor:
        """[rows, interval] What each target earns."""
        return self.replay.earn(self.events, self.ranks, self.slates)

    @cached_property
    def reward(self) -> Tensor:
        """[rows]"""
        earned = self.earned
        if self.replay.settings.paired:
            earned = earned - self.replay.neutral_earnings(self.events)
        return earned.sum(1) / (self.ranks > 0).sum(1).clamp(min=1)

    def slates(self, k: int) -> Tensor:
        """[rows, interval, k] The top items before each target."""
        cursor = self.replay.after(self.events.flatten())
        states = cursor.state.unflatten(0, self.events.shape)
        states[:, 0] = self.start.state
        if self.carried is not None:
            states[:, 1:] = self.carried
        actions = self.action.new_zeros(*self.events.shape, 1, self.action.shape[1])
        actions[:, 0, 0] = self.action
        slates = self.replay.strategy.slates(self.replay, cursor, actions.flatten(0, 1), k)
        return slates[:, 0].unflatten(0, self.events.shape)
