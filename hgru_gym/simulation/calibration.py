"""Whether a user who ignores the slate behaves as the log's users did."""

import numpy as np

from hgru_gym.data.log import Log
from hgru_gym.envs.simulator.dynamics import Simulation
from hgru_gym.envs.simulator.settings import SimSettings
from hgru_gym.envs.simulator.world import World
from hgru_gym.simulation.comparing import play

# Name: meaning.
FIGURES = {
    "session_length": "Events in a session",
    "repeats": "Share of next items that were already in the session",
    "popularity": "Share of next items among the most popular tenth",
}
_POPULAR_SHARE = 0.1


def calibrate(world: World, episodes: int, seed: int) -> dict[str, dict[str, float]]:
    """Each figure in the `log`'s sessions, and in as many `simulated` from each one's start."""
    log, sessions = world.log, world.sessions
    slots = np.resize(np.arange(len(sessions)), -(-episodes // len(sessions)) * len(sessions))
    simulation = Simulation.started(world, SimSettings(pull=1), len(slots), seed, slots)
    rows, events = play(simulation, lambda one: one.seeds.new_full((len(one.seeds), 1), -1))
    firsts, counts = log.items[log.session_offsets[sessions]], log.session_lengths[sessions] - 1
    real = np.repeat(np.arange(len(sessions)), counts), log.items[log.targets(sessions)]
    both = _figures(log, firsts, *real), _figures(log, firsts[slots], rows, events.item.numpy())
    return {
        name: {"log": float(theirs), "simulated": float(ours)}
        for name, theirs, ours in zip(FIGURES, *both, strict=True)
    }


def _figures(log: Log, firsts: np.ndarray, rows: np.ndarray, items: np.ndarray) -> list[float]:
    """Of sessions that open with `firsts`, and go on with `items` in `rows`."""
    owners = np.concatenate([np.arange(len(firsts)), rows])
    distinct = len(np.unique(owners * log.n_items + np.concatenate([firsts, items])))
    support = log.support(log.sessions("train"))
    popular = support >= np.quantile(support[support > 0], 1 - _POPULAR_SHARE)
    return [len(owners) / len(firsts), (len(owners) - distinct) / len(items), popular[items].mean()]
