"""A position in a replay, and what comes of a decision there."""

from collections.abc import Callable, Sequence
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
    users: Tensor | None = None  # those of `Crossing`, or None for the frozen model's own

    @classmethod
    def joined(cls, cursors: Sequence["Cursor"]) -> "Cursor":
        return cls._each(lambda *parts: torch.cat(parts), *cursors)

    def take(self, rows: Tensor | slice) -> "Cursor":
        return self._each(lambda part: part[rows], self)

    def where(self, mask: Tensor, other: "Cursor") -> "Cursor":
        return self._each(lambda x, y: x.where(mask.view(-1, *[1] * (x.ndim - 1)), y), self, other)

    def put(self, rows: Tensor, other: "Cursor") -> "Cursor":
        """With `other` in place of these rows."""
        return self._each(lambda x, y: x.index_copy(0, rows, y), self, other)

    @classmethod
    def _each(cls, function: Callable[..., Tensor], *cursors: "Cursor") -> "Cursor":
        fields = zip(*cursors, strict=True)
        return cls(*(function(*parts) for parts in fields if parts[0] is not None))


@dataclass(frozen=True)
class Step:
    """A decision's result. Ranks are of the session's targets up to the next one, padded with 0.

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
    # The targets of later sessions that come before the next decision: whose row each is, and a
    # step with a row for each.
    later: "tuple[Tensor, Step] | None" = None

    @property
    def parts(self) -> "list[Step]":
        """Between them, they rank all its targets."""
        return [self] if self.later is None else [self, self.later[1]]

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
        total, count = earned.sum(1), (self.ranks > 0).sum(1)
        if self.later is not None:
            rows, step = self.later
            total = total.index_add(0, rows, step.reward)
            count = count.index_add(0, rows, torch.ones_like(rows))
        return total / count.clamp(min=1)

    def slates(self, k: int) -> Tensor:
        """[rows, interval, k] The top items before each target."""
        cursor = self.replay.after(self.events.flatten())
        if self.start.users is not None:
            cursor = cursor._replace(
                users=self.start.users.repeat_interleave(self.events.shape[1], 0)
            )
        states = cursor.state.unflatten(0, self.events.shape)
        states[:, 0] = self.start.state
        if self.carried is not None:
            states[:, 1:] = self.carried
        actions = self.action.new_zeros(*self.events.shape, 1, self.action.shape[1])
        actions[:, 0, 0] = self.action
        slates = self.replay.strategy.slates(self.replay, cursor, actions.flatten(0, 1), k)
        return slates[:, 0].unflatten(0, self.events.shape)
