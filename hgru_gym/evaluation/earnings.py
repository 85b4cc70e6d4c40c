"""What agents earn on `test` of the reward that they were trained for."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hgru_gym.envs.rewards import ACCURACY
from hgru_gym.evaluation.statistics import paired_gain, verdict_of
from hgru_gym.evaluation.stored import EARNED
from hgru_gym.runs import Run
from hgru_gym.runs.methods import AGENT, Method


def compare_earnings(reward: str, earned: np.ndarray, users: np.ndarray) -> dict[str, Any]:
    """Means over the targets of `earned` [seeds, 2, targets], and their gap, paired by user."""
    result = paired_gain(earned[:, 0], earned[:, 1], users)
    result["neutral"] = result.pop("reference")
    return result | {"name": str(reward), "verdict": verdict_of(result)}


def reward_results(
    runs: Sequence[Run], methods: Sequence[str], users: np.ndarray
) -> dict[str, dict[str, Any]]:
    """By method, for those under an agent. One whose function was not at hand has only a name."""
    results, agents = {}, runs[0].names("agents")
    for method in methods:
        _, agent, last = Method.parse(method)
        if agent in agents and not last:
            name = runs[0].facts(f"agents/{agent}")["settings"]["env"]["reward"]
            earned: list[Any] = [run.load(f"ranks/{method}")[0].get(EARNED) for run in runs]
            scored = all(one is not None for one in earned)
            results[method] = (
                compare_earnings(name, np.stack(earned), users) if scored else {"name": name}
            )
    return results


def reward_text(results: Mapping[str, Any]) -> str | None:
    """How the served agent did on its reward, unless that is accuracy itself."""
    figures = results.get("rewards", {}).get(results["served"])
    if figures is None or figures["name"] in ACCURACY or results["agents"][AGENT]["neutral"]:
        return None
    trained = f"The agent was trained for the reward {figures['name']}"
    if "mean" not in figures:
        return f"{trained}, which a run does not import: repeat `hgru run` with it to score that."
    change = "" if figures["relative"] is None else f" ({figures['relative']:+.1%})"
    doubt = {
        "helped": "a gain whose 95% interval lies above zero",
        "hurt": "a loss whose 95% interval lies below zero",
        "unclear": "which is no clear change",
    }[figures["verdict"]]
    return (
        f"{trained}, and earns {figures['mean']:.4g} a target against {figures['neutral']:.4g} for "
        f"{Method.parse(results['served']).base}{change}, {doubt}."
    )
