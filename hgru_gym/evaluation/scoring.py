"""Ranks on `test` for every method of a run. Each is stored, so that it is computed once."""

import sys
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.memory import release_memory
from hgru_gym.agent.controls import CONTROLS, OWN_ENVS
from hgru_gym.agent.settings import AgentSettings
from hgru_gym.agent.stored import StoredAgent, models_for, served
from hgru_gym.baselines.base import Baseline
from hgru_gym.data.log import NO_TIMES
from hgru_gym.envs.replay.dynamics import Replay
from hgru_gym.envs.replay.episodes import SessionPool, replays
from hgru_gym.envs.replay.rollout import Policy, actor_policy, rewarded_rollout
from hgru_gym.envs.replay.step import Cursor, Step
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.evaluation.exposure import Exposure
from hgru_gym.evaluation.stored import EARNED, Scores, stored_facts
from hgru_gym.evaluation.targets import training_of
from hgru_gym.model.trace import Trace
from hgru_gym.ranking import CUTOFF, DEPTH
from hgru_gym.runs import Run
from hgru_gym.runs.methods import AGENT, ENVIRONMENT, FLAT_CHOOSER, SECOND_USER, Method

Choices = Mapping[str, Any]
_LISTED_ROWS = 8192
_NO_AGENT = EnvSettings("noise", min_sessions=sys.maxsize)  # no decision is ever due


def score_policy(
    trace: Trace, sessions: np.ndarray, env: EnvSettings, policy: Policy, rewarded: bool = False
) -> tuple[Scores, Scores]:
    """Those of `policy`, with what it earns if `rewarded`, and those of the model alone."""
    log, parts = trace.log, []
    shown, plain = (Exposure(log, training_of(log, sessions)) for _ in range(2))
    for replay in replays(trace, sessions, env, DEPTH):
        lists = replay.neutral_ranks.new_empty(len(replay.neutral_ranks), CUTOFF)
        for events in filter(len, replay.scored_events.split(_LISTED_ROWS)):
            lists[events] = replay.neutral_slates(events, CUTOFF)[:, 0]
        plain.add(lists[replay.scored_events].numpy(force=True))
        ranks, earned = rewarded_rollout([replay], policy, rewarded, partial(_note_lists, lists))
        shown.add(lists[replay.scored_events].numpy(force=True))
        # A reward's cut-off may be deeper still.
        parts.append((*(x.clamp(max=DEPTH + 1) for x in ranks), earned.T))
    own, neutral, first, earnings = (
        torch.cat(x).numpy(force=True) for x in zip(*parts, strict=True)
    )
    opening = trace.opening_ranks(sessions, DEPTH).numpy(force=True)
    first = first if len(first) else opening  # with no decision there, the model ranks it
    return (
        Scores(own, first, shown.figures(), earnings.T if rewarded else None),
        Scores(neutral, opening, plain.figures()),
    )


def _note_lists(lists: Tensor, step: Step) -> None:
    scored = step.ranks > 0
    lists[step.events[scored]] = step.slates(CUTOFF)[scored]


class Scorer:
    """Scores methods one model at a time. `say` is told of each before it starts."""

    def __init__(self, run: Run, device: torch.device, say: Callable[[str], None]) -> None:
        self.run, self.device, self.say = run, device, say
        self.sessions = run.log.sessions("test")
        self._stale: set[str] = set()
        self._traces: dict[str, Trace] = {}
        self._sampled: Replay | None = None

    def networks(self, afresh: bool = False, envs: Mapping[str, EnvSettings] | None = None) -> None:
        """Every stored model, alone and under each agent that can act on it.

        With `afresh`, ranks that were stored earlier are not reused. A user's own reward is scored
        only if the caller gives it, in that agent's `envs`: nothing stored is ever imported.
        """
        run = self.run
        self._stale = set(run.names("ranks") if afresh else ())
        agents = {name: StoredAgent.load(run, name, self.device) for name in run.names("agents")}
        for model in sorted(set(run.names("models")) - {FLAT_CHOOSER, SECOND_USER}):
            for name in (name for name in agents if model in models_for(run, name)):
                agent, env = agents[name], agents[name].settings.env
                given = (envs or {}).get(name, None if env.has_own_reward else env)
                method = Method(model, name)
                if given is not None and env.has_own_reward and self._earned(method) is None:
                    self._stale.add(str(method))
                self._policy(method, name, given or env, lambda a=agent: a, given is not None)
                if not env.acting.features:
                    self._policy(Method(model, name, True), name, env, lambda a=agent: a.last)
            if self._needs(Method(model)):
                alone = score_policy(self._trace(model), self.sessions, _NO_AGENT, _neutral)[1]
                self._store(Method(model), alone, f"models/{model}")
            self._traces.clear()
            release_memory()
        self._stale.clear()

    def control(self, name: str, seed: int) -> None:
        """Fitted as the agent is, on `agent` against `environment`, and scored where it serves."""
        method = served(self.run)._replace(policy=name)
        settings = self._agent.settings
        env = OWN_ENVS.get(name, settings.env)
        if env.acting.needs_times and self.run.log.event_times is None:
            return self.say(f"Leaving out {method}. {NO_TIMES}")
        settings = settings if env is settings.env else AgentSettings(env)
        self._policy(method, AGENT, env, lambda: CONTROLS[name](self._sample(env), settings, seed))

    def baseline(
        self, name: str, choose: Callable[[], Choices], fit: Callable[[Choices], Baseline]
    ) -> None:
        """`choose` gives the settings, unless an earlier release has stored them with its ranks."""
        log, method = self.run.log, Method(name)
        if not self._needs(method):
            return
        earlier = self.run.current_facts(f"ranks/{name}")
        chosen = (earlier["chosen"] or {}) if earlier else choose()
        baseline = fit(chosen)
        shown = Exposure(baseline.log, log.sessions("train"))
        ranks = baseline.rank(log.targets(self.sessions), DEPTH, shown.add)
        opening = baseline.rank(log.session_offsets[self.sessions], DEPTH)
        self._store(method, Scores(ranks, opening, shown.figures()), chosen=chosen)

    def outdated(self) -> list[str]:
        """The methods whose ranks an earlier release stored: to `CUTOFF`, and with no lists."""
        return [name for name, facts in stored_facts(self.run).items() if "depth" not in facts]

    @cached_property
    def _agent(self) -> StoredAgent:
        return StoredAgent.load(self.run, AGENT, self.device)

    def _sample(self, env: EnvSettings) -> Replay:
        if self._sampled is None or self._sampled.settings != env:
            self._sampled = SessionPool.sample(self._trace(ENVIRONMENT), "agent", env).replay
        assert self._sampled is not None
        return self._sampled

    def _policy(
        self, method: Method, agent: str, env: EnvSettings, actor: Callable, rewarded: bool = False
    ) -> None:
        if self._needs(method):
            model, policy = method.base, actor_policy(actor())
            own, alone = score_policy(self._trace(model), self.sessions, env, policy, rewarded)
            own = own if rewarded else own._replace(earned=self._earned(method))
            if not self._has(Method(model)):
                self._store(Method(model), alone, f"models/{model}")
            self._store(method, own, f"models/{model}", f"agents/{agent}")

    def _earned(self, method: Method) -> np.ndarray | None:
        """What was stored of its reward, if the weights are still the same."""
        file = f"ranks/{method}"
        return self.run.load(file)[0].get(EARNED) if self.run.current_facts(file) else None

    def _has(self, method: Method) -> bool:
        facts = self.run.current_facts(f"ranks/{method}")
        return str(method) not in self._stale and "depth" in facts

    def _needs(self, method: Method) -> bool:
        if needed := not self._has(method):
            self.say(f"Scoring {method}")
        return needed

    def _trace(self, model: str) -> Trace:
        if model not in self._traces:
            self._traces[model] = Trace(self.run.load_model(model, self.device), self.run.log)
        return self._traces[model]

    def _store(self, method: Method, scores: Scores, *sources: str, **facts: Any) -> None:
        scores.save(self.run, f"ranks/{method}", sources, **facts)
        self._stale.discard(str(method))


def _neutral(replay: Replay, cursor: Cursor) -> Tensor:
    return replay.model.zeros(len(cursor.slot), replay.action_size)
