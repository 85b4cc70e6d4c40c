"""The ways to train an actor: DDPG, and a policy gradient from groups of actions."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hgru_gym._support.devices import one_thread
from hgru_gym._support.graphs import graphed, set_rate
from hgru_gym._support.seeding import derive_seed
from hgru_gym.agents.ddpg import DDPG, descend
from hgru_gym.agents.experience import Collector, ReplayBuffer, Transitions
from hgru_gym.agents.normalizer import UNSCALED, RewardNormalizer
from hgru_gym.envs.dynamics import Episodes
from hgru_gym.envs.observations import actor_inputs
from hgru_gym.envs.tensor_env import EpisodePool
from hgru_gym.errors import require
from hgru_gym.sessions import SessionBatch

CONSTANT_SHARE = 0.1  # the share of the rounds in which only the actor's output bias learns
_CONSTANT_RATE = 15  # that bias's learning rate, as a multiple of the actor's
_AMPLE_DECISIONS = 32_000


class Learner:
    """One process's share of training. A round is a collection and the updates that follow it."""

    def __init__(
        self,
        ddpg: DDPG,
        optimizers: Sequence[torch.optim.Optimizer],
        pool: EpisodePool,
        seed: int,
        rank: int = 0,
        world_size: int = 1,
        normalizer: RewardNormalizer = UNSCALED,
    ) -> None:
        self.ddpg = ddpg
        self.settings = ddpg.settings
        self.pool = pool
        self.steps = 0
        self.updates = 0
        self.rounds = 0
        self._optimizers = optimizers
        self._normalizer = normalizer
        self._device = pool.trace.model.device
        self._generator = torch.Generator(self._device).manual_seed(derive_seed(seed, rank))
        self._set_up(rank, world_size)

    def _set_up(self, rank: int, world_size: int) -> None:
        raise NotImplementedError

    def run_round(self) -> Tensor:
        """Train for one round, and return its mean reward, critic loss and actor loss."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint needs, besides the networks and the optimizers."""
        return {
            "counts": [self.steps, self.updates, self.rounds],
            "generator": self._generator.get_state(),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Resume from what `state_dict` returned."""
        self.steps, self.updates, self.rounds = saved["counts"]
        self._generator.set_state(saved["generator"].cpu())

    def _scaled(self, rewards: Tensor) -> Tensor:
        return self._normalizer.scaled(rewards) * self.settings.reward_scale

    def _anneal(self, done: float, *rates: float) -> float:
        """Set the learning rates to a share of `rates` that falls with `done`, and return it."""
        share = max(0.0, 1 - self.settings.anneal * done)
        for optimizer, rate in zip(self._optimizers, rates, strict=False):
            set_rate(optimizer, rate * share, self.settings.cuda_graphs)
        return share

    def _group_around(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return groups [rows, n, action] of antithetic noise, and the actions that it gives."""
        settings = self.settings
        noise = action.new_empty(len(action), settings.group_size // 2, action.shape[1])
        noise = torch.cat([noise.normal_(generator=self._generator), -noise], 1)
        return noise, torch.add(action[:, None].nan_to_num(), noise, alpha=settings.group_noise)

    def _follow_groups(
        self, action: Tensor, noise: Tensor, returns: Tensor, weights: Sequence[Tensor] = ()
    ) -> Tensor:
        """Move the actor's `action` up the slope of its group's `returns`, and return the loss."""
        gradient = estimate_gradient(returns, noise, self.settings.group_noise)
        loss = ((self.settings.action_penalty * action - gradient) * action).sum(1).mean()
        return descend(loss, self._optimizers[0], weights)


class DDPGLearner(Learner):
    """Off-policy DDPG, from a replay buffer."""

    def _set_up(self, rank: int, world_size: int) -> None:
        settings, actor, log = self.settings, self.ddpg.actor, self.pool.trace.log
        capacity = min(settings.buffer_size, settings.rounds * settings.rows)
        if settings.schedule == "thesis":
            # The pool may be a sample, and a pass takes in the whole split.
            episodes = Episodes.playable(log, "agent", settings.env)
            require(
                len(episodes) >= world_size, "There are fewer episodes than devices: use fewer."
            )
            decisions = episodes.total(settings.env.decisions(log, episodes.sessions))
            self._pass_sessions = episodes.take(slice(rank, None, world_size))
            self._updates_per_pass = -(-int(decisions.sum()) // (world_size * settings.batch_size))
            capacity = int(decisions[rank::world_size].sum())
        sizes = capacity, self.ddpg.inputs, actor.outputs
        self.buffer = ReplayBuffer(*sizes, settings.gamma > 0, self._device)
        self.collector = Collector(actor, self.pool, settings, self._generator)
        self._updates = [
            graphed(partial(self._update, with_actor), self._generator, settings.cuda_graphs)
            for with_actor in (False, True)
        ]

    def run_round(self) -> Tensor:
        settings = self.settings
        self._anneal(self.rounds / settings.rounds, settings.actor_rate, settings.critic_rate)
        self.rounds += 1
        if settings.schedule == "steady":
            rewards = self.store(self.collector.step())
            return torch.cat([rewards.mean(0), self.learn(settings.updates)])
        rewards = torch.cat(list(map(self.store, self.collector.whole_pass(self._pass_sessions))))
        losses = self.learn(settings.buffer_passes * self._updates_per_pass)
        self.buffer.clear()
        return torch.cat([rewards.mean(0), losses])

    def store(self, transitions: Transitions) -> Tensor:
        """Add transitions to the buffer, and return their unscaled rewards."""
        self.buffer.add(transitions._replace(reward=self._scaled(transitions.reward)))
        self.steps += len(transitions.action)
        return transitions.reward

    def learn(self, updates: int) -> Tensor:
        """Make some updates, and return the mean loss of the critic and of the actor."""
        settings, actor_updates, losses = self.settings, 0, self.pool.trace.model.zeros(2)
        for _ in range(updates):
            self.updates += 1
            due = self.updates > settings.critic_warmup and not self.updates % settings.policy_delay
            losses += self._updates[due](self.buffer.draw(settings.batch_size, self._generator))
            actor_updates += due
        return torch.stack([losses[0] / updates, losses[1] / max(actor_updates, 1)])

    def _update(self, with_actor: bool, indices: Tensor) -> Tensor:
        ddpg, batch = self.ddpg, self.buffer.take(indices)
        actor_optimizer, critic_optimizer = self._optimizers
        critic_loss = descend(ddpg.critic_loss(batch, self._generator), critic_optimizer)
        actor_loss = torch.zeros_like(critic_loss)
        if with_actor:
            actor_loss = descend(ddpg.actor_loss(batch.observation), actor_optimizer)
            ddpg.move_targets()
        return torch.stack([critic_loss, actor_loss])

    def state_dict(self) -> dict[str, Any]:
        own = {"buffer": self.buffer.state_dict()}
        return super().state_dict() | self.collector.state_dict() | own

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        super().load_state_dict(saved)
        self.collector.load_state_dict(saved)
        self.buffer.load_state_dict(saved["buffer"])


def rate_factor(decisions: int) -> float:
    """Return a factor on the actor's learning rate, so that it cannot memorise a few decisions."""
    return min(1.0, decisions / _AMPLE_DECISIONS)


def estimate_gradient(rewards: Tensor, noise: Tensor, spread: float) -> Tensor:
    """Return the gradient [rows, action] of `rewards` [rows, n], taken `spread * noise` away."""
    advantages = rewards - rewards.mean(1, keepdim=True)
    return (advantages[:, None] @ noise)[:, 0] / (spread * noise.shape[1])


class GroupLearner(Learner):
    """A contextual bandit with no critic: it tries a group of antithetic actions on each decision.

    Their rewards give the gradient with respect to the action, as in evolution strategies. A reward
    varies far more between decisions than between actions, which drowns a learned critic. Within a
    group that variance cancels. It suits only actions that have no later effect.
    """

    def _set_up(self, rank: int, world_size: int) -> None:
        self._decisions = self.pool.replay.decisions()
        self._updates = [
            graphed(partial(self._update, weights), self._generator, self.settings.cuda_graphs)
            for weights in (list(self.ddpg.actor.parameters()), [self.ddpg.actor.offset])
        ]

    @one_thread()
    def run_round(self) -> Tensor:
        settings, count = self.settings, len(self._decisions)
        # Whole epochs, if there are several, so that the constant action is validated.
        epochs = (
            math.ceil(CONSTANT_SHARE * settings.epochs) if settings.epochs > 1 else CONSTANT_SHARE
        )
        constant_rounds = int(epochs * settings.rounds / settings.epochs)
        constant = self.rounds < constant_rounds
        if constant:
            self._anneal(self.rounds / constant_rounds, settings.group_rate * _CONSTANT_RATE)
        else:
            self._anneal(self.rounds / settings.rounds, settings.group_rate * rate_factor(count))
        size = min(settings.rows, settings.batch_size)
        shape = settings.rows // size, size
        batches = torch.randint(count, shape, generator=self._generator, device=self._device)
        self.rounds += 1
        self.updates += len(batches)
        self.steps += batches.numel()
        return torch.stack([self._updates[constant](rows).clone() for rows in batches]).mean(0)

    def _update(self, weights: Sequence[Tensor], rows: Tensor) -> Tensor:
        sessions = self._decisions.take(rows)
        action = self.ddpg.actor(actor_inputs(sessions))
        with torch.no_grad():
            noise, tried = self._group_around(action)
            rewards = self.pool.replay.try_actions(sessions, tried)
        loss = self._follow_groups(action, noise, self._scaled(rewards), weights)
        return torch.stack([rewards.mean(), torch.zeros_like(loss), loss])


class BranchingLearner(Learner):
    """An actor-critic for the simulator, which branches each decision into a group of actions.

    A branch's return is its reward plus the discounted value of its afterstate: the decision's
    observation, with a summary of the user once they have responded. The two actions of an
    antithetic pair meet the same random numbers, so most of the user's noise cancels.
    """

    def _set_up(self, rank: int, world_size: int) -> None:
        self.collector = Collector(self.ddpg.actor, self.pool, self.settings, self._generator)
        # Each env's latest afterstate, and then whether its episode went on from there.
        self._afterstates = self.pool.trace.model.zeros(self.settings.rows, self.ddpg.inputs + 1)

    def run_round(self) -> Tensor:
        settings, env = self.settings, self.collector.env
        self._anneal(self.rounds / settings.rounds, settings.group_rate, settings.critic_rate)
        losses = torch.stack([self._update(env.sessions) for _ in range(settings.updates)])
        step, inputs = self.collector.step(), self.ddpg.actor.inputs
        summaries = self.pool.simulator.summarise(env.sessions)
        self._afterstates = torch.cat([step.observation[:, :inputs], summaries, step.continues], 1)
        self.rounds += 1
        self.updates += settings.updates
        self.steps += settings.rows
        return torch.cat([step.reward.mean(0), losses.mean(0)])

    def _update(self, sessions: SessionBatch) -> Tensor:
        settings, simulator, actor = self.settings, self.pool.simulator, self.ddpg.actor
        encoded = actor.encode(actor_inputs(sessions))
        action = actor.act(encoded)
        with torch.no_grad():
            noise, tried = self._group_around(action)
            draws = action.new_empty(
                len(action), settings.group_size // 2, simulator.slate_size + 1
            )
            draws = draws.uniform_(generator=self._generator).repeat(1, 2, 1)
            rewards, continues, summaries = simulator.try_actions(sessions, tried, draws)
            returns = self._scaled(rewards)
            if settings.gamma:
                afterstates = torch.cat([encoded[:, None].expand(*rewards.shape, -1), summaries], 2)
                returns += settings.gamma * continues * self._values(afterstates)
        critic_loss = returns.new_zeros(())
        if settings.gamma:
            errors = self._values(self._afterstates[:, :-1]) - returns.mean(1)
            errors = errors * self._afterstates[:, -1]
            critic_loss = descend(errors.square().mean(), self._optimizers[1])
        return torch.stack([critic_loss, self._follow_groups(action, noise, returns)])

    def _values(self, afterstates: Tensor) -> Tensor:
        rows = afterstates.flatten(0, -2)
        return self.ddpg.critic(rows, rows[:, :0])[:, 0].view(afterstates.shape[:-1])

    def state_dict(self) -> dict[str, Any]:
        own = {"afterstates": self._afterstates}
        return super().state_dict() | self.collector.state_dict() | own

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        super().load_state_dict(saved)
        self.collector.load_state_dict(saved)
        self._afterstates = saved["afterstates"].to(self._device)
