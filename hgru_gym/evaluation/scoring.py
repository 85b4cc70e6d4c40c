"""Ranks the `test` targets under every method of a run, and stores the ranks for reuse."""

from collections.abc import Callable, Collection, Mapping
from functools import cache, lru_cache, partial
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.devices import release_memory
from hgru_gym.agents.controls import CONTROLS, control_settings
from hgru_gym.agents.stored import StoredAgent, agent_settings, models_for, replay_agents, served
from hgru_gym.data.log import NO_TIMES
from hgru_gym.envs.replay import ReplayStep
from hgru_gym.envs.rollouts import Policy, actor_policy, rollout
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.envs.tensor_env import EpisodePool, replays
from hgru_gym.evaluation.exposure import Exposure
from hgru_gym.evaluation.stored import Scores, stored_rewards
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
        self._trace = trace = cache(lambda model: Trace(run.load_model(model, device), run.log))
        # The agent's training data. Most controls share one env, and so one sample.
        self._sample = lru_cache(1)(
            lambda env: EpisodePool.sample(trace(ENVIRONMENT), "agent", env).replay
        )

    def networks(
        self,
        afresh: bool = False,
        envs: Mapping[str, EnvSettings] = MappingProxyType({}),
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
            for name, agent in agents.items():
                env, method = envs.get(name, agent.env), Method(model, name)
                is_wanted = str(method) in (str(served(run, name)), *optional, *run.names("ranks"))
                is_costly = env.action_strategy.scores_each_candidate
                if model not in models_for(run, name) or (is_costly and not is_wanted):
                    continue
                if name in envs and env.has_own_reward and stored_rewards(run, method) is None:
                    self._stale.add(str(method))
                if self._needs(method):
                    self._score(method, name, env, agent, name in envs or not env.has_own_reward)
                last = Method(model, name, last=True)
                if not env.action_strategy.features and self._needs(last):
                    self._score(last, name, env, agent.last)
            if self._needs(Method(model)):
                _, alone = score_policy(
                    self._trace(model), self.sessions, EnvSettings("noise"), None
                )
                self._store(Method(model), alone)
            self._trace.cache_clear()
            release_memory()
        self._stale.clear()

    def control(self, name: str, seed: int) -> None:
        """Fit a control on the agent's training data, and score it on the served model."""
        method = served(self.run)._replace(policy=name)
        settings = control_settings(name, agent_settings(self.run, AGENT))
        env = settings.env
        if env.action_strategy.signals and self.run.log.event_times is None:
            return self.say(f"Leaving out {method}. {NO_TIMES}")
        if self._needs(method):
            self._score(method, AGENT, env, CONTROLS[name](self._sample(env), settings, seed))

    def _score(
        self, method: Method, agent: str, env: EnvSettings, actor: Callable, rewarded: bool = False
    ) -> None:
        """Store an actor's scores, and those of its model if they are missing."""
        model, policy = Method(method.base), actor_policy(actor)
        own, alone = score_policy(self._trace(method.base), self.sessions, env, policy, rewarded)
        if not rewarded:
            own = own._replace(rewards=stored_rewards(self.run, method))
        if not self._has(model):
            self._store(model, alone)
        self._store(method, own, f"agents/{agent}")

    def _has(self, method: Method) -> bool:
        metadata = self.run.current_metadata(f"ranks/{method}")
        return str(method) not in self._stale and "depth" in metadata

    def _needs(self, method: Method) -> bool:
        if needed := not self._has(method):
            self.say(f"Scoring {method}")
        return needed

    def _store(self, method: Method, scores: Scores, *sources: str) -> None:
        scores.save(self.run, f"ranks/{method}", [f"models/{method.base}", *sources])
        self._stale.discard(str(method))
