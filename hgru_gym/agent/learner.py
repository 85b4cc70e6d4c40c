"""When to collect and when to learn, on either schedule."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hgru_gym._support.graphs import graphed, set_rate
from hgru_gym._support.seeding import derive_seed
from hgru_gym.agent.buffer import TransitionBuffer, Transitions
from hgru_gym.agent.collection import Collector
from hgru_gym.agent.ddpg import DDPG, descend
from hgru_gym.agent.probe import UNSCALED, Probe
from hgru_gym.envs.replay.episodes import SessionPool
from hgru_gym.envs.replay.spans import Spans
from hgru_gym.errors import require


class Learner:
    """One process's share of training. A round is a collection and the updates that follow it."""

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
        self.ddpg, self.pool, self._optimizers = ddpg, pool, optimizers
        self.settings = settings = ddpg.settings
        actor, log, device = ddpg.actor, pool.trace.log, pool.trace.model.device
        self._generator = torch.Generator(device).manual_seed(derive_seed(seed, rank))
        self._probe = probe
        self.steps = self.updates = self.rounds = 0
        capacity = min(settings.buffer_size, settings.rounds * settings.rows)
        if settings.schedule == "thesis":
            # The pool may be a sample, and a pass takes in the whole split.
            spans = Spans.playable(log, "agent", settings.env)
            require(len(spans) >= world_size, "There are fewer episodes than devices: use fewer.")
            decisions = spans.total(settings.env.decisions(log, spans.sessions))
            self._pass_sessions = spans.take(slice(rank, None, world_size))
            self._updates_per_pass = -(-int(decisions.sum()) // (world_size * settings.batch_size))
            capacity = int(decisions[rank::world_size].sum())
        self.buffer = TransitionBuffer(
            capacity, actor.inputs, actor.outputs, settings.gamma > 0, device
        )
        self.collector = Collector(actor, pool, settings, self._generator)
        self._updates = [
            graphed(partial(self._update, with_actor), self._generator, settings.cuda_graphs)
            for with_actor in (False, True)
        ]

    def run_round(self) -> Tensor:
        """The round's mean reward, critic loss and actor loss."""
        settings = self.settings
        share = max(0.0, 1 - settings.anneal * self.rounds / settings.rounds)
        for optimizer in self._optimizers:
            set_rate(optimizer, optimizer.defaults["lr"] * share, settings.cuda_graphs)
        self.rounds += 1
        if settings.schedule == "steady":
            rewards, updates = self.store(self.collector.step()), settings.updates
            return torch.cat([rewards.mean(0), self.learn(updates)])
        rewards = torch.cat(list(map(self.store, self.collector.whole_pass(self._pass_sessions))))
        losses = self.learn(settings.buffer_passes * self._updates_per_pass)
        self.buffer.clear()
        return torch.cat([rewards.mean(0), losses])

    def store(self, made: Transitions) -> Tensor:
        """Add transitions to the buffer, and return their unscaled rewards."""
        scaled = self._probe.scaled(made.reward) * self.settings.reward_scale
        self.buffer.add(made._replace(reward=scaled))
        self.steps += len(made.action)
        return made.reward

    def learn(self, updates: int) -> Tensor:
        """The mean loss of the critic and of the actor over some updates."""
        settings, actor_updates = self.settings, 0
        losses = torch.zeros(2, device=self._generator.device)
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
        return {
            "counts": [self.steps, self.updates, self.rounds],
            "generator": self._generator.get_state(),
            "noise": self.collector.noise,
            "buffer": self.buffer.state_dict(),
            "episodes": self.collector.episodes.state_dict(),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.steps, self.updates, self.rounds = saved["counts"]
        self._generator.set_state(saved["generator"].cpu())
        self.collector.noise = saved["noise"].to(self._generator.device)
        self.buffer.load_state_dict(saved["buffer"])
        self.collector.episodes.load_state_dict(saved["episodes"])
