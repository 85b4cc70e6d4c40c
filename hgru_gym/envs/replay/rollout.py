"""A policy's pass over whole sessions."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hgru_gym._support.devices import batch_size
from hgru_gym.envs.replay.dynamics import Cursor, Outcome, Replay
from hgru_gym.ranking import require_finite

Policy = Callable[[Replay, Cursor], Tensor]
_BLOCK_TARGETS = 8192


class Ranks(NamedTuple):
    policy: Tensor  # [targets]
    neutral: Tensor  # [targets]
    opening: Tensor  # [sessions] the policy's, or empty if it takes no decision there


def actor_policy(actor: Callable[[Tensor], Tensor]) -> Policy:
    return lambda replay, cursor: actor(replay.actor_inputs(cursor))


@torch.no_grad()
def play(replay: Replay, policy: Policy) -> Iterator[tuple[Cursor, Tensor, Outcome]]:
    """Take each decision of `replay` once, in batches: where, the action, and what came of it."""
    settings, cursors = replay.settings, replay.decisions()
    # Without carry no decision depends on an earlier one, so all can be taken at once.
    if settings.carry:
        cursors = cursors.take(cursors.seen == settings.first_step)
    rows = max(1, batch_size(_BLOCK_TARGETS, replay.model.device) // settings.interval)
    for start in range(0, len(cursors.slot), rows):
        cursor = cursors.take(slice(start, start + rows))
        while len(cursor.slot):
            action = policy(replay, cursor)
            require_finite(action)
            outcome = replay.advance(cursor, action)
            yield cursor, action, outcome
            cursor = outcome.cursor.take(~outcome.terminated & settings.carry)


def rollout(replays: Iterable[Replay], policy: Policy) -> Ranks:
    """The ranks of every target, with a decision before it or not."""
    parts = []
    for replay in replays:
        ranks = replay.neutral_ranks.clone()
        ahead = torch.arange(replay.settings.interval, device=ranks.device)
        for cursor, _, outcome in play(replay, policy):
            scored = outcome.ranks > 0
            ranks[(replay.event(cursor)[:, None] + ahead)[scored]] = outcome.ranks[scored]
        targets = replay.scored_events
        parts.append((ranks[targets], replay.neutral_ranks[targets], ranks[replay.openings]))
    return Ranks(*map(torch.cat, zip(*parts, strict=True)))
