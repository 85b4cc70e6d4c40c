"""A policy's pass over whole sessions."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hgru_gym._support.devices import batch_size
from hgru_gym.envs.replay.dynamics import Cursor, Replay, Step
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
def play(replay: Replay, policy: Policy) -> Iterator[tuple[Cursor, Tensor, Step]]:
    """Take each decision of `replay` once, in batches: where, the action, and what came of it."""
    settings, cursors = replay.settings, replay.decisions()
    # Without carry no decision depends on an earlier one, so all can be taken at once.
    if settings.carry:
        episodes = torch.bucketize(
            cursors.slot, replay.model.tensor(replay.spans.firsts), right=True
        )
        cursors = cursors.take(episodes.diff(prepend=episodes.new_zeros(1)) > 0)
    rows = max(1, batch_size(_BLOCK_TARGETS, replay.model.device) // settings.interval)
    for start in range(0, len(cursors.slot), rows):
        cursor = replay.with_users(cursors.take(slice(start, start + rows)))
        while len(cursor.slot):
            action = policy(replay, cursor)
            require_finite(action)
            step = replay.advance(cursor, action)
            yield cursor, action, step
            cursor = step.cursor.take(~step.terminated & settings.carry)


def neutral_earnings(replay: Replay) -> Tensor:
    """What each next-item target earns under the neutral policy."""
    blocks = filter(len, replay.scored_events.split(_BLOCK_TARGETS))
    return torch.cat([replay.model.zeros(0), *map(replay.neutral_earnings, blocks)])


def rollout(replays: Iterable[Replay], policy: Policy) -> Ranks:
    """The ranks of every target, with a decision before it or not."""
    return rewarded_rollout(replays, policy, False)[0]


def rewarded_rollout(
    replays: Iterable[Replay],
    policy: Policy,
    rewarded: bool = True,
    watch: Callable[[Step], None] | None = None,
) -> tuple[Ranks, Tensor]:
    """Those ranks, and what each next-item target earns [2, targets] under the policy and under
    the neutral one. Unless `rewarded` that is zero, and the reward is never called. `watch` is
    shown each step."""
    parts, earnings = [], []
    for replay in replays:
        ranks, targets = replay.neutral_ranks.clone(), replay.scored_events
        earned = replay.model.zeros(2, len(ranks))
        if rewarded:
            earned[:, targets] = neutral_earnings(replay)
        for step in (part for _, _, whole in play(replay, policy) for part in whole.parts):
            if watch:
                watch(step)
            scored = step.ranks > 0
            ranks[step.events[scored]] = step.ranks[scored]
            if rewarded:
                earned[0, step.events[scored]] = step.earned[scored]
        parts.append((ranks[targets], replay.neutral_ranks[targets], ranks[replay.openings]))
        earnings.append(earned[:, targets])
    if not parts:  # a device's share of a split may hold no episode
        return Ranks(*[torch.zeros(0, dtype=torch.long)] * 3), torch.zeros(2, 0)
    return Ranks(*map(torch.cat, zip(*parts, strict=True))), torch.cat(earnings, 1)
