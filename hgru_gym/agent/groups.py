"""DDPG's actor update, with the slope of Q measured by a group of actions on each decision.

A reward varies far more between decisions than between actions, which drowns a learnt critic.
Within a group that variance cancels. Where an action has no later effect, Q is the reward itself.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hgru_gym._support.graphs import graphed, set_rate
from hgru_gym._support.seeding import derive_seed
from hgru_gym._support.threads import one_thread
from hgru_gym.agent.ddpg import DDPG
from hgru_gym.agent.probe import UNSCALED, Probe
from hgru_gym.envs.replay.episodes import SessionPool

CONSTANT_SHARE = 0.1  # of the rounds, in which only the actor's constant part learns
_CONSTANT_RATE = 15  # times the actor's
_AMPLE_DECISIONS = 32_000


def pace(decisions: int) -> float:
    """A factor on the actor's rate: at the full one, it would learn a few decisions by heart."""
    return min(1.0, decisions / _AMPLE_DECISIONS)


def measure_slope(rewards: Tensor, noise: Tensor, spread: float) -> Tensor:
    """The slope [rows, action] of the `rewards` [rows, n] of actions `spread * noise` away."""
    advantages = rewards - rewards.mean(1, keepdim=True)
    return (advantages[:, None] @ noise)[:, 0] / (spread * noise.shape[1])


class GroupLearner:
    """One process's share of training, as `Learner`'s. A round tries `rows` random decisions."""

    def __init__(
        self,
        ddpg: DDPG,
        optimizers: Sequence[torch.optim.Optimizer],
        pool: SessionPool,
        seed: int,
        rank: int = 0,
        world_size: int = 1,
        probe: Probe = UNSCALED,
    ) -> None:
        assert pool.replay is not None
        self._actor, self._optimizer, self._replay = ddpg.actor, optimizers[0], pool.replay
        self.settings, self._decisions = ddpg.settings, pool.replay.decisions()
        self._generator = torch.Generator(pool.trace.model.device).manual_seed(
            derive_seed(seed, rank)
        )
        self._probe = probe
        self.steps = self.updates = self.rounds = 0
        self._updates = [
            graphed(partial(self._update, weights), self._generator, self.settings.cuda_graphs)
            for weights in (list(self._actor.parameters()), [self._actor.offset])
        ]

    @one_thread()
    def run_round(self) -> Tensor:
        """The round's mean reward, critic loss (zero) and actor loss."""
        settings, device = self.settings, self._generator.device
        # Whole epochs, if there are several, so that the constant is judged on `valid`.
        epochs = (
            math.ceil(CONSTANT_SHARE * settings.epochs) if settings.epochs > 1 else CONSTANT_SHARE
        )
        constant_rounds = int(epochs * settings.rounds / settings.epochs)
        constant = self.rounds < constant_rounds
        done = self.rounds / (constant_rounds if constant else settings.rounds)
        rate = settings.group_rate * (
            _CONSTANT_RATE if constant else pace(len(self._decisions.slot))
        )
        set_rate(self._optimizer, rate * max(0.0, 1 - settings.anneal * done), settings.cuda_graphs)
        shape = (
            max(1, settings.rows // settings.batch_size),
            min(settings.rows, settings.batch_size),
        )
        batches = torch.randint(
            len(self._decisions.slot), shape, generator=self._generator, device=device
        )
        self.rounds += 1
        self.updates += len(batches)
        self.steps += batches.numel()
        return torch.stack([self._updates[constant](rows).clone() for rows in batches]).mean(0)

    def _update(self, weights: Sequence[Tensor], rows: Tensor) -> Tensor:
        settings, cursor = self.settings, self._decisions.take(rows)
        action = self._actor(self._replay.actor_inputs(cursor))
        with torch.no_grad():
            shape = len(rows), settings.group_size // 2, action.shape[1]
            noise = torch.randn(shape, generator=self._generator, device=rows.device)
            noise = torch.cat([noise, -noise], 1)
            tried = torch.add(action[:, None].nan_to_num(), noise, alpha=settings.group_noise)
            rewards = self._replay.try_actions(cursor, tried)
            scaled = self._probe.scaled(rewards) * settings.reward_scale
            slope = measure_slope(scaled, noise, settings.group_noise)
        loss = ((settings.action_penalty * action - slope) * action).sum(1).mean()
        self._optimizer.zero_grad()
        loss.backward(inputs=weights)
        self._optimizer.step()
        return torch.stack([rewards.mean(), torch.zeros_like(loss), loss.detach()])

    def state_dict(self) -> dict[str, Any]:
        return {
            "counts": [self.steps, self.updates, self.rounds],
            "generator": self._generator.get_state(),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.steps, self.updates, self.rounds = saved["counts"]
        self._generator.set_state(saved["generator"].cpu())
