"""Ranks the `test` targets under every method of a run, and stores the ranks for reuse."""

import gc
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hgru_gym.agents.controls import CONTROLS, control_settings
from hgru_gym.agents.stored import StoredAgent, models_for, replay_agents, served
from hgru_gym.data.log import NO_TIMES
from hgru_gym.envs.replay import Replay, ReplayStep
from hgru_gym.envs.rollouts import Policy, actor_policy, rollout
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.envs.tensor_env import EpisodePool, replays
from hgru_gym.evaluation.exposure import Exposure
from hgru_gym.evaluation.stored import REWARDS_KEY, Scores
from hgru_gym.evaluation.targets import training_of
from hgru_gym.models.ranking import CUTOFF, DEPTH
from hgru_gym.models.trace import Trace
from hgru_gym.runs import Run
from hgru_gym.runs.methods import AGENT, ENVIRONMENT, FLAT_CHOOSER, SECOND_USER, Method

_LISTED_ROWS = 8192


def score_policy(
    trace: Trace,
    sessions: np.ndarray,
    env: EnvSettings,
    policy: Policy | None,
    rewarded: bool = False,
) -> tuple[Scores, Scores]:
    """Return the scores of `policy`, with its rewards if `rewarded`, and those of the model."""
    log, parts = trace.log, []
    shown, plain = (Exposure(log, training_of(log, sessions)) for _ in range(2))
    for replay in replays(trace, sessions, env, DEPTH):
        lists = replay.neutral_ranks.new_empty(len(replay.neutral_ranks), CUTOFF)
        for rows in filter(len, replay.target_rows.split(_LISTED_ROWS)):
            lists[rows] = replay.neutral_slates(rows, CUTOFF)
        targets = log.targets(replay.sessions)
        plain.add(lists[replay.target_rows].numpy(force=True), targets)
        *ranks, rewards = rollout([replay], policy, rewarded, partial(_record_slates, lists))
        shown.add(lists[replay.target_rows].numpy(force=True), targets)
        # A reward's cut-off may be deeper still.
        parts.append((*(x.clamp(max=DEPTH + 1) for x in ranks), rewards))
    own, neutral, opening, neutral_opening, all_rewards = (
        torch.cat(x).numpy(force=True) for x in zip(*parts, strict=True)
    )
    return (
        Scores(
            own, opening, shown.figures(), all_rewards.T if rewarded else None, shown.commonest()
        ),
        Scores(neutral, neutral_opening, plain.figures(), commonest=plain.commonest()),
    )


def _record_slates(lists: Tensor, step: ReplayStep) -> None:
    lists[step.rows] = step.slates(CUTOFF)


class Scorer:
    """Scores methods one model at a time. `say` is called with a line of progress for each."""

    def __init__(self, run: Run, device: torch.device, say: Callable[[str], None]) -> None:
        self.run = run
        self.device = device
        self.say = say
        self.sessions = run.test_sessions
        self._stale: set[str] = set()
        self._traces: dict[str, Trace] = {}
        self._sampled: Replay | None = None

    def networks(
        self,
        afresh: bool = False,
        envs: Mapping[str, EnvSettings] | None = None,
        optional: Collection[str] = (),
    ) -> None:
        """Score every stored model, alone and under each agent that can act on it.

        With `afresh`, ranks that were stored earlier are not reused. A user's own reward is scored
        only if the caller gives it, in that agent's `envs`, as a stored name is never imported.
        A ranker costs most to score, so on a model that does not serve it, that is done only if the
        method is among `optional` or was scored before.
        """
        run = self.run
        self._stale = set(run.names("ranks") if afresh else ())
        agents = {name: StoredAgent.load(run, name, self.device) for name in replay_agents(run)}
        for model in sorted(set(run.names("models")) - {FLAT_CHOOSER, SECOND_USER}):
            for name in (name for name in agents if model in models_for(run, name)):
                agent, env = agents[name], agents[name].settings.env
                given = (envs or {}).get(name, None if env.has_own_reward else env)
                method = Method(model, name)
                is_wanted = str(method) in (str(served(run, name)), *optional, *run.names("ranks"))
                if env.action_strategy.scores_each_candidate and not is_wanted:
                    continue
                if (
                    given is not None
                    and env.has_own_reward
                    and self._stored_rewards(method) is None
                ):
                    self._stale.add(str(method))
                self._policy(method, name, given or env, lambda a=agent: a, given is not None)
                if not env.action_strategy.features:
                    self._policy(Method(model, name, True), name, env, lambda a=agent: a.last)
            if self._needs(Method(model)):
                alone = score_policy(self._trace(model), self.sessions, EnvSettings("noise"), None)[
                    1
                ]
                self._store(Method(model), alone, f"models/{model}")
            self._traces.clear()
            gc.collect()
        self._stale.clear()

    def control(self, name: str, seed: int) -> None:
        """Fit a control on the agent's training data, and score it on the served model."""
        method = served(self.run)._replace(policy=name)
        settings = control_settings(name, self._agent.settings)
        env = settings.env
        if env.action_strategy.signals and self.run.log.event_times is None:
            return self.say(f"Leaving out {method}. {NO_TIMES}")
        self._policy(method, AGENT, env, lambda: CONTROLS[name](self._sample(env), settings, seed))

    @cached_property
    def _agent(self) -> StoredAgent:
        return StoredAgent.load(self.run, AGENT, self.device)

    def _sample(self, env: EnvSettings) -> Replay:
        if self._sampled is None or self._sampled.settings != env:
            self._sampled = EpisodePool.sample(self._trace(ENVIRONMENT), "agent", env).replay
        return self._sampled

    def _policy(
        self, method: Method, agent: str, env: EnvSettings, actor: Callable, rewarded: bool = False
    ) -> None:
        if self._needs(method):
            model, policy = method.base, actor_policy(actor())
            own, alone = score_policy(self._trace(model), self.sessions, env, policy, rewarded)
            own = own if rewarded else own._replace(rewards=self._stored_rewards(method))
            if not self._has(Method(model)):
                self._store(Method(model), alone, f"models/{model}")
            self._store(method, own, f"models/{model}", f"agents/{agent}")

    def _stored_rewards(self, method: Method) -> np.ndarray | None:
        """Return a method's stored rewards, if the weights are still the same."""
        file = f"ranks/{method}"
        return self.run.load(file)[0].get(REWARDS_KEY) if self.run.current_metadata(file) else None

    def _has(self, method: Method) -> bool:
        metadata = self.run.current_metadata(f"ranks/{method}")
        return str(method) not in self._stale and "depth" in metadata

    def _needs(self, method: Method) -> bool:
        if needed := not self._has(method):
            self.say(f"Scoring {method}")
        return needed

    def _trace(self, model: str) -> Trace:
        if model not in self._traces:
            self._traces[model] = Trace(self.run.load_model(model, self.device), self.run.log)
        return self._traces[model]

    def _store(self, method: Method, scores: Scores, *sources: str, **metadata: Any) -> None:
        scores.save(self.run, f"ranks/{method}", sources, **metadata)
        self._stale.discard(str(method))
