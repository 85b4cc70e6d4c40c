"""Policies on the same episodes, with the same random draws."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hgru_gym.envs.facts import item_values
from hgru_gym.envs.simulator.dynamics import Event, Simulation
from hgru_gym.envs.simulator.settings import SimSettings
from hgru_gym.envs.simulator.world import World
from hgru_gym.evaluation.inference import MIN_USERS, interval
from hgru_gym.simulation.planner import Planner, View

NEUTRAL, MYOPIC, AGENT = "neutral", "myopic", "agent"
_ROWS = 4096
Policy = Callable[[Simulation], Tensor]  # gives the slates


def neutral_policy(simulation: Simulation) -> Tensor:
    return simulation.neutral_slate


def planner_policy(planner: Planner) -> Policy:
    return lambda simulation: planner.slate(View.of(simulation), simulation.slate_size)


def play(simulation: Simulation, policy: Policy) -> tuple[np.ndarray, Event]:
    """Each row's episode to its end: the row of each event, and the events."""
    rows = torch.arange(len(simulation.seeds), device=simulation.seeds.device)
    parts = []
    while len(rows):
        event = simulation.show(policy(simulation))
        parts.append((rows, *event))
        going = (~event.terminated).nonzero()[:, 0]
        rows = rows[going]
        simulation.keep(going)
    owners, *events = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
    return owners.numpy(), Event(*events)


def compare_policies(
    world: World, settings: SimSettings, policies: Mapping[str, Policy], episodes: int, seed: int
) -> dict[str, Any]:
    """By measure, each policy's mean over the episodes and its gain over the neutral one, and
    the agent's `lead` over any myopic one. Gains are shares of the neutral policy's mean."""
    totals: dict[str, list[dict[str, np.ndarray]]] = {name: [] for name in policies}
    starts, values = [], item_values(world.log) if world.log.has_values else None
    for first in range(0, episodes, _ROWS):
        rows = min(_ROWS, episodes - first)
        for name, policy in policies.items():
            simulation = Simulation.started(world, settings, rows, seed + first)
            slots = simulation.position.visits.slot.numpy(force=True)
            totals[name].append(_totals(values, settings, *play(simulation, policy)))
        starts.append(world.sessions[slots])
    users = np.unique(world.log.session_users[np.concatenate(starts)], return_inverse=True)[1]
    measures = list(totals[NEUTRAL][0])
    sums = {
        name: np.array([np.concatenate([one[key] for one in parts]) for key in measures])
        for name, parts in totals.items()
    }

    def gains(name: str, other: str) -> dict[str, dict[str, float | None]]:
        changes, counts = sums[name] - sums[other], np.bincount(users)
        figures = {"gain": changes.mean(1), "low": None, "high": None}
        if len(counts) >= MIN_USERS:
            by_user = np.stack([np.bincount(users, change) for change in changes], 1)
            figures["low"], figures["high"] = interval(by_user, counts, ())
        return {
            measure: {"mean": float(sums[name][row].mean())}
            | {
                key: float(x[row] / base) if base and x is not None else None
                for key, x in figures.items()
            }
            for row, (measure, base) in enumerate(
                zip(measures, abs(sums[NEUTRAL].mean(1)), strict=True)
            )
        }

    lead = {"lead": gains(AGENT, MYOPIC)} if MYOPIC in sums else {}
    return {"policies": {name: gains(name, NEUTRAL) for name in sums}, **lead}


def _totals(
    values: np.ndarray | None, settings: SimSettings, rows: np.ndarray, events: Event
) -> dict[str, np.ndarray]:
    clicked = events.clicked.numpy()
    # A session's events include its real first one.
    totals = {"events": 1.0 + np.bincount(rows), "clicks": np.bincount(rows, clicked)}
    if values is not None:
        totals["value"] = np.bincount(rows, clicked * values[events.item.numpy()])
    totals.setdefault(str(settings.reward), np.bincount(rows, events.reward.numpy()))
    return totals
