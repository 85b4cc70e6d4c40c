"""Collects transitions with exploration noise, and stores them in a replay buffer."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.graphs import graphed
from hgru_gym.agents.networks import Actor
from hgru_gym.agents.settings import AgentSettings
from hgru_gym.envs.dynamics import Step
from hgru_gym.envs.observations import actor_inputs
from hgru_gym.envs.rollouts import play
from hgru_gym.envs.tensor_env import EpisodePool, TensorEnv, replays
from hgru_gym.sessions import SessionBatch

# Ornstein-Uhlenbeck noise with the usual theta of 0.15 keeps this much of its last value.
_PERSISTENCE = {"gaussian": 0.0, "ornstein-uhlenbeck": 0.85}


class Transitions(NamedTuple):
    """A batch of transitions. Observations are as `DDPG` reads them."""

    observation: Tensor  # [rows, inputs]
    action: Tensor  # [rows, actions]
    reward: Tensor  # [rows, 1]
    continues: Tensor  # [rows, 1] 0 where the episode ended
    next_observation: Tensor  # [rows, inputs], or [rows, 0] if nothing is discounted


class ReplayBuffer:
    """A ring buffer on the device. A transition is one row, so a batch costs one gather."""

    def __init__(
        self, capacity: int, inputs: int, actions: int, keep_next: bool, device: torch.device
    ) -> None:
        self._widths = [inputs, actions, 1, 1, inputs * keep_next]
        self._rows = torch.empty(capacity, sum(self._widths), dtype=torch.float32, device=device)
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, len(self._rows))

    def add(self, transitions: Transitions) -> None:
        """Add transitions, in place of the oldest ones if the buffer is full."""
        rows = torch.cat(transitions, 1)
        places = torch.arange(self._added, self._added + len(rows), device=rows.device)
        self._rows.index_copy_(0, places % len(self._rows), rows)
        self._added += len(rows)

    def clear(self) -> None:
        """Forget every transition."""
        self._added = 0

    def take(self, indices: Tensor) -> Transitions:
        """Return the transitions at these indices."""
        return Transitions(*self._rows.index_select(0, indices).split(self._widths, dim=1))

    def draw(self, size: int, generator: torch.Generator) -> Tensor:
        """Return random indices to `take`."""
        return torch.randint(len(self), (size,), generator=generator, device=self._rows.device)

    def state_dict(self) -> dict[str, Any]:
        """Return the contents, for a checkpoint."""
        return {"rows": self._rows[: len(self)].clone(), "added": self._added}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restore the contents from a checkpoint."""
        self._added = saved["added"]
        self._rows[: len(self)] = saved["rows"]


def next_noise(
    settings: AgentSettings, last: Tensor, first_step: Tensor, generator: torch.Generator
) -> Tensor:
    """Return noise [rows, actions] of constant variance, which restarts on a `first_step`."""
    kept = _PERSISTENCE[settings.exploration] * (~first_step[:, None]).float()
    fresh = torch.empty_like(last).normal_(generator=generator) * settings.noise
    return kept * last + (1 - kept**2).sqrt() * fresh


class Collector:
    """Acts with noise, for one step of every env or for a pass over some sessions."""

    def __init__(
        self, actor: Actor, pool: EpisodePool, settings: AgentSettings, generator: torch.Generator
    ) -> None:
        self._actor = actor
        self._settings = settings
        self._generator = generator
        self.env = TensorEnv(pool, settings.rows)
        self.noise = pool.trace.model.zeros(settings.rows, actor.outputs)
        seeds = torch.randint(2**62, (settings.rows,), generator=generator, device=generator.device)
        self.env.seed(seeds, seeds >= 0)
        self.env.reset(seeds >= 0)
        # A CUDA graph can hold no user's code, and no step into the next session.
        fixed = not (settings.env.spans_sessions or settings.env.simulated)
        self._graph = fixed and settings.cuda_graphs and graphed(self._step_from, generator, True)

    def step(self) -> Transitions:
        """Return the transitions of one step of every env."""
        if not self._graph:
            return self._step()
        env = self.env
        tensors, env.numbers, self.noise, transitions = self._graph(
            env.sessions.tensors(), env.seeds, env.numbers, self.noise
        )
        env.sessions = replace(env.sessions, **tensors)
        return transitions

    @torch.no_grad()
    def whole_pass(self, sessions: np.ndarray) -> Iterator[Transitions]:
        """Yield the transitions of every decision in some logged sessions."""
        for replay in replays(self.env.pool.trace, sessions, self._settings.env):
            noise = self.noise.new_zeros(len(replay.sessions), self._actor.outputs)

            def policy(batch: SessionBatch, noise: Tensor = noise) -> Tensor:
                observation = self._encode(batch)
                action, noise[batch.slot] = self._explore(observation, batch, noise[batch.slot])
                return action

            for step in play(replay, policy):
                observation = self._encode(step.before)
                yield self._transitions(observation, step.action, step, step.rewards, step.after)

    def state_dict(self) -> dict[str, Any]:
        """Return the envs' position and noise, for a checkpoint."""
        return {"noise": self.noise, "episodes": self.env.state_dict()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Resume from what `state_dict` returned."""
        self.noise = saved["noise"].to(self.noise.device)
        self.env.load_state_dict(saved["episodes"])

    def _step_from(
        self, tensors: dict[str, Any], seeds: Tensor, numbers: Tensor, noise: Tensor
    ) -> tuple[dict[str, Tensor], Tensor, Tensor, Transitions]:
        """Step the envs. Their position goes in and out, as a CUDA graph sees no attributes."""
        env = self.env
        env.sessions = replace(env.sessions, **tensors)
        env.seeds = seeds
        env.numbers = numbers
        self.noise = noise
        transitions = self._step()
        return env.sessions.tensors(), env.numbers, self.noise, transitions

    @torch.no_grad()
    def _step(self) -> Transitions:
        env = self.env
        observation = self._encode(env.sessions)
        action, self.noise = self._explore(observation, env.sessions, self.noise)
        step, rewards = env.step(action)
        env.reset(step.terminated)
        # What follows an episode's end is never used, so the next step's inputs can serve here.
        return self._transitions(observation, action, step, rewards, env.sessions)

    def _encode(self, sessions: SessionBatch) -> Tensor:
        encoded = self._actor.encode(actor_inputs(sessions))
        if not self._settings.env.simulated:
            return encoded
        return torch.cat([encoded, self.env.pool.simulator.summarise(sessions)], 1)

    def _explore(
        self, observation: Tensor, sessions: SessionBatch, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        first_step = sessions.length == self._settings.env.first_step
        noise = next_noise(self._settings, noise, first_step, self._generator)
        action = self._actor.act(observation[:, : self._actor.inputs])
        # A diverged actor is reported at the epoch's end, and must not spoil the envs' states.
        return (action + noise).nan_to_num().clamp(-1, 1), noise

    def _transitions(
        self, observation: Tensor, action: Tensor, step: Step, rewards: Tensor, after: SessionBatch
    ) -> Transitions:
        following = self._encode(after) if self._settings.gamma else observation[:, :0]
        continues = (~step.terminated[:, None]).float()
        return Transitions(observation, action, rewards[:, None], continues, following)
