"""A policy's pass over whole sessions."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from hgru_gym._support.devices import batch_size
from hgru_gym.envs.replay.core import Core, Cursor, Outcome
from hgru_gym.ranking import require_finite

Policy = Callable[[Core, Cursor], Tensor]
_BLOCK_TARGETS = 8192


def actor_policy(actor: Callable[[Tensor], Tensor]) -> Policy:
    return lambda core, cursor: actor(core.actor_inputs(cursor))


@torch.no_grad()
def play(core: Core, policy: Policy) -> Iterator[tuple[Cursor, Tensor, Outcome]]:
    """Take each decision of `core` once, in batches: where, the action, and what came of it."""
    settings, cursors = core.settings, core.decisions()
    # Without carry no decision depends on an earlier one, so all can be taken at once.
    if settings.carry:
        cursors = cursors.take(cursors.seen == settings.min_step)
    rows = max(1, batch_size(_BLOCK_TARGETS, core.model.device) // settings.interval)
    for start in range(0, len(cursors.slot), rows):
        cursor = cursors.take(slice(start, start + rows))
        while len(cursor.slot):
            action = policy(core, cursor)
            require_finite(action)
            outcome = core.advance(cursor, action)
            yield cursor, action, outcome
            cursor = outcome.cursor.take(~outcome.terminated & settings.carry)


def rollout(cores: Iterable[Core], policy: Policy) -> tuple[Tensor, Tensor]:
    """The policy's and the neutral rank of every target, with a decision before it or not."""
    all_ranks, neutral_ranks = [], []
    for core in cores:
        ranks = core.neutral_ranks.clone()
        ahead = torch.arange(core.settings.interval, device=ranks.device)
        for cursor, _, outcome in play(core, policy):
            scored = outcome.ranks > 0
            ranks[(core.event(cursor)[:, None] + ahead)[scored]] = outcome.ranks[scored]
        all_ranks.append(ranks[core.scored_events])
        neutral_ranks.append(core.neutral_ranks[core.scored_events])
    return torch.cat(all_ranks), torch.cat(neutral_ranks)
