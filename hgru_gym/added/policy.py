"""Scoring anyone's policy as our own agent is scored."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from torch import Tensor

from hgru_gym.added.entry import Entry
from hgru_gym.added.wrappers import Wrapped
from hgru_gym.envs.faces.options import EnvOptions, Options
from hgru_gym.envs.faces.replayed import observe
from hgru_gym.envs.faces.rows import checked_actions
from hgru_gym.envs.replay.dynamics import Cursor, Replay
from hgru_gym.errors import InputError, require
from hgru_gym.evaluation.earnings import compare_earnings
from hgru_gym.evaluation.scoring import score_policy
from hgru_gym.evaluation.statistics import compare, verdict
from hgru_gym.evaluation.targets import Targets
from hgru_gym.runs import Run


def evaluate_policy(
    policy: Any, env_id: Any, split: str = "test", *, name: str | None = None, **options: Any
) -> dict[str, Any]:
    """Play every session of `split` once, and compare with the frozen model on the same targets.

    The result holds the metrics of the `policy` and of the `neutral` one, the `paired` statistics,
    each by subset of targets, and a `verdict`. Under `reward` is what both earn of the env's
    reward. It names the `run` that was scored, and says if that is `synthetic`, as the demo is.

    Args:
        policy: A function from observations [rows, observation] to actions [rows, action], whose
            number of rows varies, or a Stable-Baselines3 model.
        env_id: An env's id, or an env. That gives its options and its wrappers, and is not stepped.
            With an id, a Stable-Baselines3 model keeps the wrappers of the env that it holds.
        split: The sessions to play.
        name: Add it to the run's results and report, and return its lead `against` each method.
        options: Those of `gym.make`. They go over an env's own.
    """
    if isinstance(env_id, str):
        spec = gym.spec(env_id.removeprefix("hgru_gym:"))
        kind = getattr(load_env_creator(str(spec.entry_point)), "options_type", EnvOptions)
        defaults = spec.kwargs
        wrapped = Wrapped(policy.get_env() if hasattr(policy, "get_env") else None)
    else:
        wrapped = Wrapped(env_id)
        defaults, kind = _options_of(wrapped.base), type(wrapped.base.options)
    env = kind.parse(**{**defaults, **options, "split": split})

    def decide(observations: Any) -> Any:
        if hasattr(policy, "predict"):
            return policy.predict(observations, deterministic=True)[0]
        actions = policy(observations)
        return actions.numpy(force=True) if isinstance(actions, Tensor) else actions

    run = Run(env.run)
    about = {"run": str(env.run), "synthetic": bool(run.read_json("data.json").get("synthetic"))}
    with wrapped.around(decide) as whole:
        return about | _replayed(whole, env, run, name)


def _replayed(decide: Callable, env: EnvOptions, run: Run, name: str | None) -> dict[str, Any]:
    split = env.split
    require(name is None or split == "test", f"A run's results are on test, and not on {split}.")
    entry = None if name is None else Entry(run, name, env.model)
    trace = env.trace()
    log, sessions = trace.log, trace.log.sessions(split)
    env.settings.playable(log, split)

    def act(replay: Replay, cursor: Cursor) -> Tensor:
        shape = len(cursor.slot), replay.action_size
        return replay.model.tensor(checked_actions(decide(observe(env, replay, cursor)), shape))

    own, neutral = score_policy(trace, sessions, env.settings, act, rewarded=True)
    assert own.opening is not None and neutral.opening is not None and own.earned is not None
    targets = Targets.of(log, sessions)
    comparison = compare(own.ranks, neutral.ranks, targets)
    comparison |= compare(own.opening, neutral.opening, Targets.openings(log, sessions))
    result = {
        "policy": own.summary(log, sessions),
        "neutral": neutral.summary(log, sessions),
        "paired": comparison,
        "verdict": verdict(comparison),
        "reward": compare_earnings(env.settings.reward, own.earned[None], targets.users),
    }
    return result | (entry.add(own) if entry else {})


def _options_of(env: Any) -> dict[str, Any]:
    """The keywords that would make `env` again."""
    if not isinstance(options := getattr(env, "options", None), Options):
        raise InputError(
            f"A {type(env).__name__} is not an env of hgru_gym's in this process: give an id "
            "such as 'HGRU4REC-Boost-v0', or one env with the same wrappers."
        )
    given = dict(vars(options))
    return vars(given.pop("settings")) | given
