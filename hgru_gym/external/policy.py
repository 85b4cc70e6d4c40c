"""Scores a user's policy in the way that our own agent is scored."""

from typing import Any

import gymnasium as gym
from torch import Tensor

from hgru_gym._support.devices import full_precision
from hgru_gym.envs.arrays import checked_actions
from hgru_gym.envs.observations import observe
from hgru_gym.envs.options import EnvOptions
from hgru_gym.envs.rollouts import Policy
from hgru_gym.envs.settings import SIMULATOR_ONLY
from hgru_gym.errors import InputError, require
from hgru_gym.evaluation.rewards import compare_rewards
from hgru_gym.evaluation.scoring import score_policy
from hgru_gym.evaluation.simulated import NEUTRAL
from hgru_gym.evaluation.statistics import compare, verdict
from hgru_gym.evaluation.targets import Targets
from hgru_gym.external.entry import ExternalMethod
from hgru_gym.external.wrappers import Wrapped
from hgru_gym.runs import Run
from hgru_gym.sessions import SessionBatch
from hgru_gym.simulation.comparison import EPISODES, acting, compare_totals, play_episodes

_DESCRIBED = ("strategy", "reward", "episode")


class PolicyAgent:
    """A policy from outside, as `Recommender.recommend(agent=...)` serves it.

    The arguments are those of `evaluate_policy`. A Stable-Baselines3 model that holds its env needs
    no `env_id`.

    Examples:
        ```python
        import numpy as np

        import hgru_gym


        def policy(observations):
            return np.full((len(observations), 44), 0.1)


        agent = hgru_gym.PolicyAgent(policy, "HGRU4REC-Boost-v0", run="runs/shop")
        recommender = hgru_gym.Recommender.load("runs/shop", agents={"mine": agent})
        print(recommender.recommend(user="user-1", items=["item-1"], k=5, agent="mine"))
        ```
    """

    def __init__(self, policy: Any, env_id: Any = None, **options: Any) -> None:
        own = policy.get_env() if hasattr(policy, "get_env") else None
        if isinstance(env_id, str):
            self._wrapped = Wrapped(own)
            defaults = gym.spec(env_id.removeprefix("hgru_gym:")).kwargs
        else:
            self._wrapped = Wrapped(own if env_id is None else env_id)
            defaults = _keywords_of(self._wrapped.base)
        self._policy = policy
        self.options = EnvOptions.parse(**defaults | options)
        self.env = self.options.settings
        self.strategy = self.env.action_strategy
        self.model = self.options.model

    def decide(self, sessions: SessionBatch) -> Tensor:
        """Return the policy's actions, from the observations that its env would give."""
        model = sessions.source.model
        observations = observe(sessions, self.options.observation)
        with self._wrapped.around(self._predict) as whole:
            actions = whole(
                observations if self.options.is_torch else observations.numpy(force=True)
            )
        space = self.strategy.action_space(model.hidden_size)
        return checked_actions(space, actions, len(sessions)).to(model.device)

    def act(self, sessions: SessionBatch) -> Tensor:
        """Return its actions, or zero where its env would have had no decision due."""
        return self.decide(sessions) * self.env.is_due(sessions)

    def _predict(self, observations: Any) -> Any:
        if hasattr(self._policy, "predict"):
            return self._policy.predict(observations, deterministic=True)[0]
        actions = self._policy(observations)
        to_numpy = isinstance(actions, Tensor) and not self.options.is_torch
        return actions.numpy(force=True) if to_numpy else actions


@full_precision()
def evaluate_policy(
    policy: Any,
    env_id: Any,
    split: str = "test",
    *,
    name: str | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Play every session of `split` once, and compare with the frozen model on the same targets.

    The result holds the metrics of the `policy` and of the `neutral` one, the `paired` statistics,
    each by subset of targets, and a `verdict`. Under `reward` is what both earn of the env's
    reward. It names the `run` that was scored, and says if that is `synthetic`, as the demo is.

    In the simulator, `policies` holds the simulated gains of `policy` over the neutral one.

    Args:
        policy: A function from observations [rows, observation] to actions [rows, action], whose
            number of rows varies, or a Stable-Baselines3 model.
        env_id: An env's id, or an env. That gives its options and its wrappers, and is not stepped.
            With an id, a Stable-Baselines3 model keeps the wrappers of the env that it holds.
        split: The sessions to play.
        name: Add it to the run's results and report. In replay, also return its lead `against`
            each method.
        episodes: In the simulator, how many episodes to play. The default is 4,000.
        seed: In the simulator, the seed of the episodes and of the user's random numbers.
        options: Those of `gym.make`. They go over an env's own.

    Examples:
        ```python
        import numpy as np

        import hgru_gym


        def policy(observations):
            return np.full((len(observations), 44), 0.1)


        result = hgru_gym.evaluate_policy(policy, "HGRU4REC-Boost-v0", "valid", run="runs/shop")
        print(result["verdict"], result["paired"]["all"]["mrr@5"])
        ```
    """
    agent = PolicyAgent(policy, env_id, **options | {"split": split})
    env, run = agent.options, Run(agent.options.run)
    simulated = env.settings.simulated
    require(
        simulated or episodes is seed is None,
        "Replay plays each session once: leave out `episodes` and `seed`.",
    )
    require(name is None or split == "test", f"A run's results are on test, and not on {split}.")
    entry = None if name is None else ExternalMethod(run, name, env.model, simulated)
    about = {"run": str(env.run), "synthetic": bool(run.read_json("data.json").get("synthetic"))}
    if not simulated:
        return about | _replayed(agent.decide, env, run, entry)
    settings = {key: getattr(env.settings, key) for key in (*SIMULATOR_ONLY, *_DESCRIBED)}
    episodes, seed = EPISODES if episodes is None else episodes, seed or 0
    neutral, own = (
        play_episodes(env.pool(), acting(one), episodes, seed) for one in (None, agent.decide)
    )
    results = {
        "settings": settings | {"episodes": int(episodes), "seed": int(seed), "model": env.model},
        "policies": {
            NEUTRAL: compare_totals(neutral, neutral),
            "policy": compare_totals(own, neutral),
        },
    }
    if entry:
        entry.add_simulated(results)
    return about | {"simulated": True} | results


def _replayed(
    act: Policy, env: EnvOptions, run: Run, entry: ExternalMethod | None
) -> dict[str, Any]:
    split = env.split
    trace = env.trace()
    log = trace.log
    sessions = run.test_sessions if split == "test" else log.sessions(split)
    env.settings.playable(log, split)  # raises if there is no decision to take
    own, neutral = score_policy(trace, sessions, env.settings, act, rewarded=True)
    assert own.opening is not None and neutral.opening is not None and own.rewards is not None
    targets = Targets.of(log, sessions)
    comparison = compare(own.ranks, neutral.ranks, targets)
    comparison |= compare(own.opening, neutral.opening, Targets.openings(log, sessions))
    result = {
        "policy": own.summary(log, sessions),
        "neutral": neutral.summary(log, sessions),
        "paired": comparison,
        "verdict": verdict(comparison),
        "reward": compare_rewards(env.settings.reward, own.rewards[None], targets.users),
    }
    return result | (entry.add(own) if entry else {})


def _keywords_of(env: Any) -> dict[str, Any]:
    if not isinstance(options := getattr(env, "options", None), EnvOptions):
        raise InputError(
            f"A {type(env).__name__} is not an env of hgru_gym's in this process: give an id "
            "such as 'HGRU4REC-Boost-v0', or one env with the same wrappers."
        )
    return options.keywords()
