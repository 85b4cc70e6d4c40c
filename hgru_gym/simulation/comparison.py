"""Plays policies on the same simulated episodes, with common random numbers, and compares them."""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.seeding import derive_seed, uniforms
from hgru_gym.envs.dynamics import Draws
from hgru_gym.envs.rollouts import Policy
from hgru_gym.envs.simulator import SimulatedStep, Simulator
from hgru_gym.envs.tensor_env import EpisodePool
from hgru_gym.errors import require
from hgru_gym.evaluation.statistics import Gain, paired_gain
from hgru_gym.models.ranking import require_finite
from hgru_gym.sessions import SessionBatch

EPISODES = 4000
VALID_EPISODES = 1000
_BATCH_EPISODES = 4096
# The keys of a simulated gain, and those of `paired_gain` that they come from.
_GAIN_KEYS = {
    "mean": "mean",
    "difference": "gain",
    "gain": "relative",
    "low": "relative_low",
    "high": "relative_high",
}
# Takes one step of a simulator.
Player = Callable[[Simulator, SessionBatch, Draws], SimulatedStep]


class Totals(NamedTuple):
    """Each episode's user, and its total of each measure."""

    users: np.ndarray
    measures: dict[str, np.ndarray]


def valid_seed(seed: int) -> int:
    """Return the seed of the episodes on which agents and rules are chosen."""
    return derive_seed(seed) >> 1


def acting(policy: Policy | None) -> Player:
    """Return the player that takes a policy's actions. None is the neutral policy."""

    def step(simulator: Simulator, sessions: SessionBatch, draws: Draws) -> SimulatedStep:
        zero = simulator.model.zeros(len(sessions), simulator.action_size)
        require_finite(action := policy(sessions) if policy else zero)
        return simulator.advance(sessions, action, draws)

    return step


def showing(slates: Callable[[SessionBatch, int], Tensor]) -> Player:
    """Return the player that shows `slates(sessions, size)`, whatever the strategy."""
    return lambda simulator, sessions, draws: simulator.show(
        sessions, slates(sessions, simulator.slate_size), draws
    )


@torch.no_grad()
def play_episodes(pool: EpisodePool, player: Player, episodes: int, seed: int) -> Totals:
    """Play the first episode of each env that `reset(seed=seed)` gives, for `episodes` envs."""
    require(
        isinstance(episodes, Integral) and isinstance(seed, Integral) and episodes > 0 <= seed,
        "episodes must be a whole number above zero, and seed a whole number from zero.",
    )
    simulator, log = pool.simulator, pool.trace.log
    seeds = simulator.model.tensor(seed + np.arange(episodes))
    slots = simulator.first_slots[pool.draw(seeds, 0 * seeds)]
    totals: dict[str, Tensor] = {}
    for rows in torch.arange(episodes, device=seeds.device).split(_BATCH_EPISODES):
        sessions = simulator.begin(slots[rows])
        while len(rows):
            step = player(simulator, sessions, partial(uniforms, seeds[rows], 0 * rows))
            for name, values in _measures(step).items():
                total = totals.setdefault(name, torch.zeros_like(seeds, dtype=torch.float64))
                total.index_add_(0, rows, values.double())
            rows, sessions = rows[~step.terminated], step.after.take(~step.terminated)
    # An episode's real first event counts too.
    totals["events"] += 1
    if log.has_values:
        totals["total_value"] += step.outcome.item_values[simulator.first_items[slots]]
    users = log.session_users[simulator.sessions[slots.numpy(force=True)]]
    return Totals(users, {name: total.numpy(force=True) for name, total in totals.items()})


def _measures(step: SimulatedStep) -> dict[str, Tensor]:
    outcome, taken = step.outcome, step.items >= 0
    measures = {"events": taken, "clicks": outcome.hit}
    if outcome.log.has_values:
        measures |= {"value": outcome.hit * outcome.value, "total_value": taken * outcome.value}
    totals = {name: step.total(values.float()) for name, values in measures.items()}
    return totals if step.reward in totals else totals | {str(step.reward): step.rewards}


def compare_totals(own: Totals, reference: Totals) -> dict[str, Gain]:
    """Return, by measure, the mean of an episode and its gain over the `reference`.

    `gain`, `low` and `high` are shares of the reference's mean, and `difference` is absolute.
    """
    gains = {}
    for measure, values in reference.measures.items():
        found = paired_gain(own.measures[measure], values, reference.users)
        gains[measure] = {key: found[source] for key, source in _GAIN_KEYS.items()}
    return gains
