"""Running a policy over every decision of a replay."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hgru_gym._support.devices import batch_size
from hgru_gym.envs.observations import actor_inputs
from hgru_gym.envs.replay import Replay, ReplayStep
from hgru_gym.models.ranking import require_finite
from hgru_gym.sessions import SessionBatch

Policy = Callable[[SessionBatch], Tensor]
_BLOCK_TARGETS = 8192
_BLOCK_FEATURES = 1 << 21  # the ranker reads thousands for each decision


class Rollout(NamedTuple):
    """The ranks of a policy's pass over some sessions."""

    policy: Tensor  # [targets]
    neutral: Tensor  # [targets]
    opening: Tensor  # [sessions] the policy's rank of each first item
    neutral_opening: Tensor  # [sessions]
    rewards: Tensor  # [targets, 2] of the policy and of the neutral one


def actor_policy(actor: Callable[[Tensor], Tensor]) -> Policy:
    """Return the policy of an actor that reads `actor_inputs`."""
    return lambda sessions: actor(actor_inputs(sessions))


@torch.no_grad()
def play(replay: Replay, policy: Policy) -> Iterator[ReplayStep]:
    """Take each decision of `replay` once, and yield the steps in batches."""
    settings, decisions = replay.settings, replay.decisions()
    # Without carry no decision depends on an earlier one, so all can be taken at once.
    if settings.carry:
        episodes = replay.episode_of[decisions.slot] + 1
        decisions = decisions.take(episodes.diff(prepend=episodes.new_zeros(1)) > 0)
    size = min(_BLOCK_TARGETS, _BLOCK_FEATURES // (len(replay.strategy.features) + 1))
    size = max(1, batch_size(size, replay.model.device) // settings.interval)
    for start in range(0, len(decisions), size):
        sessions = decisions.take(slice(start, start + size))
        while len(sessions):
            action = policy(sessions)
            require_finite(action)
            yield (step := replay.advance(sessions, action))
            sessions = step.after.take(~step.terminated & settings.carry)


def rollout(
    replays: Iterable[Replay],
    policy: Policy | None,
    rewarded: bool = False,
    watch: Callable[[ReplayStep], None] | None = None,
) -> Rollout:
    """Rank every target under `policy`, whether or not a decision precedes it.

    Args:
        replays: The sessions.
        policy: None is the neutral policy.
        rewarded: Compute the rewards too. If off they are zero, and the reward is never called.
        watch: Is called with each step.
    """
    parts = []
    for replay in replays:
        neutral, targets, openings = replay.neutral_ranks, replay.target_rows, replay.first_rows
        ranks, rewards = neutral.clone(), replay.model.zeros(len(neutral), 2)
        for rows in filter(len, targets.split(_BLOCK_TARGETS)) if rewarded else ():
            rewards[rows] = replay.neutral_rewards(rows)[:, None]
        for step in play(replay, policy) if policy else ():
            if watch:
                watch(step)
            ranks[step.rows] = step.ranks
            if rewarded:
                rewards[step.rows, 0] = step.target_rewards
        both = (table[rows] for rows in (targets, openings) for table in (ranks, neutral))
        parts.append((*both, rewards[targets]))
    if not parts:  # a device's share of a split may hold no episode
        none = torch.zeros(0, dtype=torch.long)
        return Rollout(none, none, none, none, torch.zeros(0, 2))
    return Rollout(*map(torch.cat, zip(*parts, strict=True)))
