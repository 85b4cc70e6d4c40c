"""Training a `Planner` on the episodes that it plays."""

import numpy as np
import torch

from hgru_gym._support.seeding import seeded_init
from hgru_gym.envs.simulator.dynamics import Event, Simulation
from hgru_gym.envs.simulator.settings import SimSettings
from hgru_gym.envs.simulator.world import World
from hgru_gym.errors import DivergenceError
from hgru_gym.simulation.comparing import planner_policy, play
from hgru_gym.simulation.planner import Planner, View

_ROWS = 1024
_SAMPLED_ROUNDS = 8
_RATE, _SCALAR_RATE = 3e-3, 3e-2
_DECAY, _QUIRK_DECAY = 0.1, 1.0
_LONGEST_GRADIENT = 10.0  # one huge reward must not undo what was learnt
_LIKINGS = (Planner.liking, 0.05, 0.25, 5.0)


def train_planner(
    world: World, settings: SimSettings, gamma: float, steps: int, seed: int
) -> Planner:
    """Each round steps every row, and makes one update. The user's own choices explore."""
    simulation, inputs, events = Simulation.started(world, settings, _ROWS, seed), [], []
    for _ in range(_SAMPLED_ROUNDS):
        inputs.append(View.of(simulation).inputs)
        events.append(simulation.show(simulation.neutral_slate))
        simulation.reset(events[-1].terminated)
    with seeded_init(seed):
        sample = Event(*map(torch.cat, zip(*events, strict=True)))
        planner = Planner(world.lister, gamma, torch.cat(inputs), sample)
    groups: list[dict] = [
        {"params": [*planner.of_state.parameters(), *planner.of_item.parameters()]},
        {"params": [planner.quirks], "weight_decay": _QUIRK_DECAY},
        {"params": [planner.log_pull, planner.trust], "lr": _SCALAR_RATE, "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, _RATE, weight_decay=_DECAY, fused=True)
    rounds, view = -(-steps // _ROWS), View.of(simulation)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, rounds)
    for _ in range(rounds):
        event = simulation.show(planner.slate(view, simulation.slate_size))
        simulation.reset(event.terminated)
        before, view = view, View.of(simulation)
        optimizer.zero_grad()
        planner.loss(before, event, view).backward()
        torch.nn.utils.clip_grad_norm_(planner.parameters(), _LONGEST_GRADIENT)
        optimizer.step()
        schedule.step()
    if not all(weights.isfinite().all() for weights in planner.parameters()):
        raise DivergenceError("An agent's training diverged: give a reward with smaller outliers.")
    return planner


def choose_liking(
    planner: Planner, world: World, settings: SimSettings, episodes: int, seed: int
) -> None:
    """Take the strongest liking for clicks that earns within a standard error of the best.

    Where looking ahead gains nothing, its estimates are noise, and would cost clicks in vain.
    """
    earned = []
    for planner.liking in _LIKINGS:
        simulation = Simulation.started(world, settings, episodes, seed)
        rows, events = play(simulation, planner_policy(planner))
        earned.append(np.bincount(rows, events.reward.numpy()))
    losses = earned[np.mean(earned, 1).argmax()] - np.array(earned)
    planner.liking = _LIKINGS[np.flatnonzero(losses.mean(1) <= losses.std(1) / episodes**0.5)[-1]]
