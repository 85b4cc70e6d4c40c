"""Acting with noise, to fill the buffer."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.graphs import graphed
from hgru_gym.agent.buffer import Transitions
from hgru_gym.agent.networks import Actor
from hgru_gym.agent.settings import AgentSettings
from hgru_gym.envs.replay.dynamics import Cursor, Replay, Step
from hgru_gym.envs.replay.episodes import Episodes, SessionPool, replays
from hgru_gym.envs.replay.rollout import play

# Ornstein-Uhlenbeck noise with the usual theta of 0.15 keeps this much of its last value.
_PERSISTENCE = {"gaussian": 0.0, "ornstein-uhlenbeck": 0.85}


def next_noise(
    settings: AgentSettings, last: Tensor, first_step: Tensor, generator: torch.Generator
) -> Tensor:
    """Noise [rows, actions] with the same spread at each step, drawn afresh on a `first_step`."""
    kept = _PERSISTENCE[settings.exploration] * ~first_step[:, None]
    fresh = torch.randn(last.shape, generator=generator, device=last.device) * settings.noise
    return kept * last + (1 - kept**2).sqrt() * fresh


class Collector:
    """Transitions from one step of every row, or from a pass over some sessions."""

    def __init__(
        self, actor: Actor, pool: SessionPool, settings: AgentSettings, generator: torch.Generator
    ) -> None:
        self._actor, self._settings, self._generator = actor, settings, generator
        self.episodes = Episodes(pool, settings.rows)
        self.noise = torch.zeros(settings.rows, actor.outputs, device=generator.device)
        seeds = torch.randint(2**62, (settings.rows,), generator=generator, device=generator.device)
        self.episodes.seed(seeds, seeds >= 0)
        self.episodes.reset(seeds >= 0)
        # A step into the next session has no fixed shape, so no graph can hold it.
        fixed = not settings.env.spans_sessions
        self._step = graphed(self._step_from, generator, settings.cuda_graphs and fixed)

    def step(self) -> Transitions:
        rows = self.episodes
        rows.cursor, rows.numbers, self.noise, transitions = self._step(
            rows.cursor, rows.seeds, rows.numbers, self.noise
        )
        return transitions

    @torch.no_grad()
    def whole_pass(self, sessions: np.ndarray) -> Iterator[Transitions]:
        for replay in replays(self.episodes.pool.trace, sessions, self._settings.env):
            noise = self.noise.new_zeros(len(replay.sessions), self._actor.outputs)

            def policy(replay: Replay, cursor: Cursor, noise: Tensor = noise) -> Tensor:
                observation = self._encode(replay, cursor)
                action, noise[cursor.slot] = self._explore(observation, cursor, noise[cursor.slot])
                return action

            for cursor, action, step in play(replay, policy):
                yield self._transitions(replay, self._encode(replay, cursor), action, step)

    @torch.no_grad()
    def _step_from(
        self, cursor: Cursor, seeds: Tensor, numbers: Tensor, noise: Tensor
    ) -> tuple[Cursor, Tensor, Tensor, Transitions]:
        """The rows' position goes in and comes out, as a graph cannot see attributes change."""
        rows, replay = self.episodes, self.episodes.replay
        rows.cursor, rows.seeds, rows.numbers = cursor, seeds, numbers
        observation = self._encode(replay, cursor)
        action, noise = self._explore(observation, cursor, noise)
        step = rows.step(action)
        rows.reset(step.terminated)
        made = self._transitions(replay, observation, action, step)
        return rows.cursor, rows.numbers, noise, made

    def _encode(self, replay: Replay, cursor: Cursor) -> Tensor:
        return self._actor.encode(replay.actor_inputs(cursor))

    def _explore(self, observation: Tensor, cursor: Cursor, noise: Tensor) -> tuple[Tensor, Tensor]:
        first_step = cursor.seen == self._settings.env.first_step
        noise = next_noise(self._settings, noise, first_step, self._generator)
        # A diverged actor is reported at the epoch's end, and must not spoil the rows' states.
        return (self._actor.act(observation) + noise).nan_to_num().clamp(-1, 1), noise

    def _transitions(
        self, replay: Replay, observation: Tensor, action: Tensor, step: Step
    ) -> Transitions:
        following = self._encode(replay, step.cursor) if self._settings.gamma else observation
        continues = (~step.terminated[:, None]).float()
        return Transitions(observation, action, step.reward[:, None], continues, following)
