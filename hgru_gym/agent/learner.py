"""Collecting transitions and learning from them, on either schedule."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hgru_gym._support.graphs import Graphed, require_one_gpu
from hgru_gym._support.seeding import derive_seed
from hgru_gym.agent.ddpg import Networks, descender, update_actor, update_critic
from hgru_gym.agent.exploration import next_noise
from hgru_gym.agent.replay import ReplayBuffer, Transitions
from hgru_gym.agent.settings import AgentSettings
from hgru_gym.envs.replay.core import Core, Cursor, Outcome
from hgru_gym.envs.replay.episodes import Episodes, Pool, cores
from hgru_gym.envs.replay.rollout import play
from hgru_gym.errors import require


def make_optimizers(networks: Networks, settings: AgentSettings) -> list[torch.optim.Optimizer]:
    """The actor's and the critic's."""
    return [
        torch.optim.Adam(network.parameters(), rate, fused=True)
        for network, rate in (
            (networks.actor, settings.actor_rate),
            (networks.critic, settings.critic_rate),
        )
    ]


class Learner:
    """One process's share of training. A round is a collection and the updates that follow it."""

    def __init__(
        self,
        networks: Networks,
        optimizers: Sequence[torch.optim.Optimizer],
        pool: Pool,
        settings: AgentSettings,
        seed: int,
        rank: int = 0,
        world_size: int = 1,
        average: Callable[[Sequence[Tensor]], None] | None = None,
    ) -> None:
        self.networks, self.settings, self.pool = networks, settings, pool
        self._optimizers = optimizers
        self._device = device = pool.replay.model.device
        self._generator = torch.Generator(device).manual_seed(derive_seed(seed, rank))
        self.steps = self.updates = self.rounds = 0
        actor = networks.actor
        if settings.schedule == "thesis":
            # The pool may be a sample, and a pass takes in the whole split.
            sessions = settings.env.playable(pool.replay.log, "agent")
            decisions = settings.env.decisions(pool.replay.log, sessions)
            self._pass_sessions = sessions[rank::world_size]
            require(
                len(decisions) >= world_size, "There are fewer sessions than devices: use fewer."
            )
            capacity = int(decisions[rank::world_size].sum())
            self._updates_per_pass = -(-int(decisions.sum()) // (world_size * settings.batch_size))
        else:
            capacity = min(settings.buffer_size, total_rounds(settings) * settings.rows)
        self.buffer = ReplayBuffer(
            capacity, actor.inputs, actor.outputs, settings.gamma > 0, device
        )
        self.episodes = Episodes(pool, settings.rows)
        self._noise = torch.zeros(settings.rows, actor.outputs, device=device)
        everyone = torch.ones(settings.rows, dtype=torch.bool, device=device)
        seeds = torch.randint(2**62, (settings.rows,), generator=self._generator, device=device)
        self.episodes.seed(seeds, everyone)
        self.episodes.reset(everyone)
        self._actor_step, self._critic_step = (descender(one, average) for one in optimizers)
        self._update: dict[bool, Callable] = {
            with_actor: partial(self._update_on, with_actor) for with_actor in (False, True)
        }
        self._step_rows: Callable = self._step_from
        graphs = settings.cuda_graphs
        for group in (optimizer.param_groups[0] for optimizer in optimizers):
            # A graph would freeze a rate that is not a tensor. A checkpoint may hold either.
            rate = float(group["lr"])
            group["lr"] = torch.tensor(rate, device=device) if graphs else rate
        if graphs:
            require_one_gpu(device, world_size)
            self._update = {key: Graphed(one, self._generator) for key, one in self._update.items()}
            self._step_rows = Graphed(self._step_rows, self._generator)

    def run_round(self) -> Tensor:
        """The round's mean reward, critic loss and actor loss."""
        settings = self.settings
        if settings.anneal:
            self._scale_rates(max(0.0, 1 - self.rounds / total_rounds(settings)))
        self.rounds += 1
        if settings.schedule == "steady":
            reward = self.collect_step()
            return torch.stack([reward, *self.learn(settings.updates)])
        reward = self._collect_pass()
        losses = self.learn(settings.buffer_passes * self._updates_per_pass)
        self.buffer.clear()
        return torch.stack([reward, *losses])

    def collect_step(self) -> Tensor:
        episodes = self.episodes
        episodes.cursor, episodes.numbers, self._noise, transitions, reward = self._step_rows(
            episodes.cursor, episodes.seeds, episodes.numbers, self._noise
        )
        self._store(transitions)
        return reward.mean()

    def learn(self, updates: int) -> tuple[Tensor, Tensor]:
        """The mean loss of the critic and of the actor over some updates."""
        settings, actor_updates = self.settings, 0
        losses = torch.zeros(2, device=self._device)
        for _ in range(updates):
            self.updates += 1
            due = self.updates > settings.critic_warmup and not self.updates % settings.policy_delay
            losses += self._update[due](self.buffer.draw(settings.batch_size, self._generator))
            actor_updates += due
        return losses[0] / updates, losses[1] / max(actor_updates, 1)

    def state_dict(self) -> dict[str, Any]:
        return {
            "counts": [self.steps, self.updates, self.rounds],
            "generator": self._generator.get_state(),
            "noise": self._noise,
            "buffer": self.buffer.state_dict(),
            "episodes": self.episodes.state_dict(),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.steps, self.updates, self.rounds = saved["counts"]
        self._generator.set_state(saved["generator"].cpu())
        self._noise = saved["noise"].to(self._device)
        self.buffer.load_state_dict(saved["buffer"])
        self.episodes.load_state_dict(saved["episodes"])

    @torch.no_grad()
    def _step_from(
        self, cursor: Cursor, seeds: Tensor, numbers: Tensor, noise: Tensor
    ) -> tuple[Cursor, Tensor, Tensor, Transitions, Tensor]:
        """The rows' position goes in and comes out, as a graph cannot see attributes change."""
        episodes, core = self.episodes, self.episodes.core
        episodes.cursor, episodes.seeds, episodes.numbers = cursor, seeds, numbers
        observation = self._encode(core, cursor)
        action, noise = self._explore(observation, cursor, noise)
        outcome = episodes.step(action)
        episodes.reset(outcome.terminated)
        made = self._transitions(core, observation, action, outcome)
        return episodes.cursor, episodes.numbers, noise, made, outcome.reward

    def _update_on(self, with_actor: bool, indices: Tensor) -> Tensor:
        networks, settings, batch = self.networks, self.settings, self.buffer.take(indices)
        noise = batch.action
        if settings.target_noise:
            noise = torch.empty_like(noise).normal_(generator=self._generator)
        loss = update_critic(networks, settings, self._critic_step, batch, noise)
        if not with_actor:
            return torch.stack([loss, torch.zeros_like(loss)])
        return torch.stack(
            [loss, update_actor(networks, settings, self._actor_step, batch.observation)]
        )

    @torch.no_grad()
    def _collect_pass(self) -> Tensor:
        rewards = []
        for core in cores(self.pool.replay, self._pass_sessions, self.settings.env):
            noise = self._noise.new_zeros(len(core.sessions), self._noise.shape[1])

            def policy(core: Core, cursor: Cursor, noise: Tensor = noise) -> Tensor:
                observation = self._encode(core, cursor)
                action, noise[cursor.slot] = self._explore(observation, cursor, noise[cursor.slot])
                return action

            for cursor, action, outcome in play(core, policy):
                self._store(self._transitions(core, self._encode(core, cursor), action, outcome))
                rewards.append(outcome.reward)
        return torch.cat(rewards).mean()

    def _encode(self, core: Core, cursor: Cursor) -> Tensor:
        return self.networks.actor.encode(core.actor_inputs(cursor))

    def _explore(self, observation: Tensor, cursor: Cursor, noise: Tensor) -> tuple[Tensor, Tensor]:
        first_step = cursor.seen == self.settings.env.min_step
        noise = next_noise(self.settings, noise, first_step, self._generator)
        # A diverged actor is reported at the epoch's end, and must not spoil the rows' states.
        return (self.networks.actor.act(observation) + noise).nan_to_num().clamp(-1, 1), noise

    def _transitions(
        self, core: Core, observation: Tensor, action: Tensor, outcome: Outcome
    ) -> Transitions:
        following = self._encode(core, outcome.cursor) if self.settings.gamma else observation
        reward = outcome.reward[:, None] * self.settings.reward_scale
        continues = (~outcome.terminated[:, None]).float()
        return Transitions(observation, action, reward, continues, following)

    def _store(self, transitions: Transitions) -> None:
        self.buffer.add(transitions)
        self.steps += len(transitions.action)

    def _scale_rates(self, share: float) -> None:
        rates = (self.settings.actor_rate, self.settings.critic_rate)
        for optimizer, rate in zip(self._optimizers, rates, strict=True):
            group = optimizer.param_groups[0]
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate * share)
            else:
                group["lr"] = rate * share


def total_rounds(settings: AgentSettings) -> int:
    """A whole number of rounds in each epoch."""
    if settings.schedule == "thesis":
        return settings.epochs
    return -(-settings.steps // (settings.rows * settings.epochs)) * settings.epochs
