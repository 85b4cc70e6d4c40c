"""Scoring anyone's policy as our own agent is scored."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from torch import Tensor

from hgru_gym.envs.faces.numpy_episodes import checked_actions, observe
from hgru_gym.envs.faces.options import EnvOptions
from hgru_gym.envs.replay.dynamics import Cursor, Replay
from hgru_gym.envs.replay.episodes import replays
from hgru_gym.envs.replay.rollout import rewarded_rollout
from hgru_gym.evaluation.earnings import compare_earnings
from hgru_gym.evaluation.statistics import compare, summarise, verdict
from hgru_gym.evaluation.targets import Targets
from hgru_gym.runs import Run


def evaluate_policy(
    policy: Callable[[np.ndarray], Any], env_id: str, split: str = "test", **options: Any
) -> dict[str, Any]:
    """Play every session of `split` once, and compare with the frozen model on the same targets.

    `policy` maps observations [rows, observation] to actions [rows, action]; the number of rows
    varies. `options` are those of `gym.make`. The result holds the metrics of the `policy` and
    of the `neutral` one, the `paired` statistics, each by subset of targets, and a `verdict`.
    Under `reward` is what both earn of the env's reward, on the same targets.
    It names the `run` that was scored, and says if that is `synthetic`, as the bundled demo is.
    """
    defaults = gym.spec(env_id.removeprefix("hgru_gym:")).kwargs
    env = EnvOptions.parse(**{**defaults, **options}, split=split)
    trace = env.trace()
    env.settings.playable(trace.log, split)

    def act(replay: Replay, cursor: Cursor) -> Tensor:
        actions = policy(observe(env, replay, cursor))
        actions = actions.numpy(force=True) if isinstance(actions, Tensor) else actions
        return replay.model.tensor(checked_actions(actions, (len(cursor.slot), replay.action_size)))

    sessions = trace.log.sessions(split)
    played, earned = rewarded_rollout(replays(trace, sessions, env.settings), act)
    ranks, neutral, own = (x.numpy(force=True) for x in played)
    targets, openings = Targets.of(trace.log, sessions), Targets.openings(trace.log, sessions)
    opening = trace.opening_ranks(sessions).numpy(force=True)
    own = own if len(own) else opening  # with no decision there, the model ranks the first item
    comparison = compare(ranks, neutral, targets) | compare(own, opening, openings)
    return {
        "run": str(env.run),
        "synthetic": bool(Run(env.run).read_json("data.json").get("synthetic")),
        "policy": summarise(ranks, targets) | summarise(own, openings),
        "neutral": summarise(neutral, targets) | summarise(opening, openings),
        "paired": comparison,
        "verdict": verdict(comparison),
        "reward": compare_earnings(
            env.settings.reward, earned.numpy(force=True)[None], targets.users
        ),
    }
