"""What methods earn on `test` of the reward that the agent was trained for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hgru_gym.agents.stored import agent_settings
from hgru_gym.baselines.registry import METHODS
from hgru_gym.data.log import Log
from hgru_gym.envs.rewards import Outcome, compute_rewards
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.evaluation.statistics import Gain, paired_gain, verdict_of
from hgru_gym.evaluation.stored import stored_rewards
from hgru_gym.models.ranking import DEPTH
from hgru_gym.runs import Run
from hgru_gym.runs.methods import AGENT, Method


def target_rewards(
    env: EnvSettings,
    log: Log,
    targets: np.ndarray,
    ranks: np.ndarray,
    top_items: Callable[[int], np.ndarray] | None = None,
) -> np.ndarray:
    """Return the reward of each of the events `targets`, given its rank.

    `top_items(k)` returns the top k items for each target. Only a user's own reward needs it.
    """
    cutoff = min(env.reward_cutoff, DEPTH)
    outcome = Outcome(
        log,
        torch.tensor(ranks.clip(max=env.deepest_rank + 1)),
        torch.tensor(log.items[targets]).long(),
        cutoff,
        lambda: torch.tensor(top_items and top_items(cutoff)),
        torch.tensor(targets),
    )
    return compute_rewards(env.reward, outcome).numpy()


def compare_rewards(reward: str, rewards: np.ndarray, users: np.ndarray) -> Gain:
    """Compare a policy's rewards with the neutral policy's, given both as [seeds, 2, targets]."""
    result = _gain(rewards[:, 0], rewards[:, 1], users)
    return {"name": str(reward), "neutral": result.pop("reference"), **result}


def reward_results(
    runs: Sequence[Run], methods: Sequence[str], users: np.ndarray
) -> dict[str, Gain]:
    """Return `compare_rewards` for each agent. An unscored one has a name only."""
    results = {}
    for method in methods:
        _, agent, last = Method.parse(method)
        if runs[0].has(f"agents/{agent}") and not last:
            name = agent_settings(runs[0], agent).env.reward
            rewards = _seed_rewards(runs, method)
            scored = rewards is not None
            results[method] = compare_rewards(name, rewards, users) if scored else {"name": name}
    return results


def gain_over_best_baseline(
    runs: Sequence[Run], ranks: Mapping[str, np.ndarray], served: str
) -> Gain | None:
    """Compare the `served` method with the baseline that earns most on `test`, if there is one.

    Taking the best on `test` can only lower the gain. The reward is the agent's. It is the default
    one if there is no agent, or if its reward is a function that the baselines were not scored on.
    """
    baselines = [name for name in ranks if name in METHODS]
    if not baselines:
        return None
    run = runs[0]
    log = run.log
    targets = log.targets(run.test_sessions)
    env = trained = agent_settings(run, AGENT).env if run.has(f"agents/{AGENT}") else None
    rewards = {name: _seed_rewards(runs, name) for name in (*baselines, served)}
    if env is None or (env.has_own_reward and any(one is None for one in rewards.values())):
        env = EnvSettings()
    for name, stored in rewards.items():
        if env.has_own_reward:
            rewards[name] = stored[:, 0]
        else:
            by_seed = np.atleast_2d(ranks[name])
            rewards[name] = np.stack([target_rewards(env, log, targets, row) for row in by_seed])
    best = max(baselines, key=lambda name: rewards[name].mean())
    return {
        "name": best,
        "reward": env.reward if env.has_own_reward else f"{env.reward}@{env.reward_cutoff}",
        "trained_for": env is trained,
        **_gain(rewards[served], rewards[best], log.session_users[log.session_of_event[targets]]),
    }


def _gain(values: np.ndarray, reference: np.ndarray, users: np.ndarray) -> Gain:
    gain = paired_gain(values, reference, users)
    return gain | {"verdict": verdict_of(gain)}


def _seed_rewards(runs: Sequence[Run], method: str) -> Any:
    """Return a method's stored rewards [seeds, 1 or 2, targets], or None if a seed lacks them."""
    found: list = [stored_rewards(run, method) for run in runs]
    return None if any(one is None for one in found) else np.stack(found)
