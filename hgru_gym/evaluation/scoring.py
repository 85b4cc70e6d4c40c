"""Ranks on `test` for every method of a run. Each is stored, so that it is computed once."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hgru_gym.agent.controls import CONTROLS, OWN_ENVS
from hgru_gym.agent.settings import AgentSettings
from hgru_gym.agent.stored import StoredAgent, models_for, served
from hgru_gym.baselines.base import Baseline
from hgru_gym.data.log import NO_TIMES
from hgru_gym.envs.replay.dynamics import Replay
from hgru_gym.envs.replay.episodes import SessionPool, replays
from hgru_gym.envs.replay.rollout import actor_policy, rewarded_rollout
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.evaluation.earnings import EARNED
from hgru_gym.evaluation.targets import OPENING
from hgru_gym.model.trace import Trace
from hgru_gym.ranking import CUTOFF
from hgru_gym.runs import Run
from hgru_gym.runs.methods import AGENT, ENVIRONMENT, FLAT_CHOOSER, MODELS, Method

Choices = Mapping[str, Any]
NEXT_ITEMS = "ranks"  # a ranks file holds this key and `OPENING`


class Scorer:
    """Scores methods one model at a time. `say` is told of each before it starts."""

    def __init__(self, run: Run, device: torch.device, say: Callable[[str], None]) -> None:
        self.run, self.device, self.say = run, device, say
        self.sessions = run.log.sessions("test")
        self._stale: set[str] = set()
        self._traces: dict[str, Trace] = {}
        self._sampled: Replay | None = None
        self._openings: dict[str, Tensor] = {}

    def networks(self, afresh: bool = False, envs: Mapping[str, EnvSettings] | None = None) -> None:
        """Every stored model, alone and under each agent that can act on it.

        With `afresh`, ranks that were stored earlier are not reused. A user's own reward is scored
        only if the caller gives it, in that agent's `envs`: nothing stored is ever imported.
        """
        run = self.run
        self._stale = set(run.names("ranks") if afresh else ())
        agents = {name: StoredAgent.load(run, name, self.device) for name in run.names("agents")}
        for model in sorted(set(run.names("models")) - {FLAT_CHOOSER}):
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
                ranks = self._trace(model).ranks(self.sessions)
                self._store(Method(model), ranks, self._opening(model), [model])
            for name in self.without_openings():
                if Method.parse(name).base == model:
                    self._add_opening(name, self._opening(model))
            self._traces.clear()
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
        """`choose` gives the settings, unless the run holds ranks and lacks only the openings."""
        log, method = self.run.log, Method(name)
        events = log.targets(self.sessions), log.session_offsets[self.sessions]
        if self._needs(method):
            baseline = fit(chosen := choose())
            ranks, opening = (torch.from_numpy(baseline.rank(targets)) for targets in events)
            self._store(method, ranks, opening, [], chosen=chosen)
        elif name in self.without_openings():
            self.say(f"Scoring the openings of {name}")
            baseline = fit(self.run.facts(f"ranks/{name}")["chosen"] or {})
            self._add_opening(name, torch.from_numpy(baseline.rank(events[1])))

    def without_openings(self) -> list[str]:
        """The methods whose current ranks were stored in format 1."""
        current = (name for name in self.run.names("ranks") if self._has(Method.parse(name)))
        return [name for name in current if OPENING not in self.run.load(f"ranks/{name}")[0]]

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
            (ranks, neutral, opening), earned = rewarded_rollout(
                replays(self._trace(model), self.sessions, env), policy, rewarded
            )
            if not self._has(Method(model)):
                self._store(Method(model), neutral, self._opening(model), [model])
            self._store(
                method,
                ranks,
                opening if len(opening) else self._opening(model),
                [model],
                agent,
                earned=earned if rewarded else self._earned(method),
            )

    def _earned(self, method: Method) -> np.ndarray | None:
        """What was stored of its reward, if the weights are still the same."""
        current = is_current(self.run, str(method))
        return self.run.load(f"ranks/{method}")[0].get(EARNED) if current else None

    def _opening(self, model: str) -> Tensor:
        if model not in self._openings:
            self._openings[model] = self._trace(model).opening_ranks(self.sessions)
        return self._openings[model]

    def _add_opening(self, method: str, opening: Tensor) -> None:
        arrays, facts = self.run.load(f"ranks/{method}")
        self.run.save(f"ranks/{method}", arrays | {OPENING: _packed(opening)}, facts)

    def _has(self, method: Method) -> bool:
        return str(method) not in self._stale and is_current(self.run, str(method))

    def _needs(self, method: Method) -> bool:
        if needed := not self._has(method):
            self.say(f"Scoring {method}")
        return needed

    def _trace(self, model: str) -> Trace:
        if model not in self._traces:
            self._traces[model] = Trace(self.run.load_model(model, self.device), self.run.log)
        return self._traces[model]

    def _store(
        self,
        method: Method,
        ranks: Tensor,
        opening: Tensor,
        models: list[str],
        agent: str = "",
        chosen: Choices | None = None,
        earned: Tensor | np.ndarray | None = None,
    ) -> None:
        sources = [f"models/{model}" for model in models] + [f"agents/{agent}"] * bool(agent)
        facts = {"sources": {name: self.run.digest(name) for name in sources}, "chosen": chosen}
        arrays = {NEXT_ITEMS: _packed(ranks), OPENING: _packed(opening)}
        self.run.save(
            f"ranks/{method}", arrays | ({} if earned is None else {EARNED: earned}), facts
        )
        self._stale.discard(str(method))


def _packed(ranks: Tensor) -> Tensor:
    return ranks.clamp(max=CUTOFF + 1).byte()


def is_current(run: Run, method: str) -> bool:
    """Whether a method's stored ranks came from the weights that are in the run now."""
    if not run.has(f"ranks/{method}"):
        return False
    sources = run.facts(f"ranks/{method}")["sources"]
    return all(run.has(name) and run.digest(name) == digest for name, digest in sources.items())


def stored_ranks(run: Run, key: str = NEXT_ITEMS) -> dict[str, np.ndarray]:
    """Every current method's ranks: the models with their policies, and then the baselines."""
    methods = [Method.parse(name) for name in run.names("ranks") if is_current(run, name)]
    methods.sort(key=lambda method: ((*MODELS, method.base).index(method.base), method))
    stored = {str(one): run.load(f"ranks/{one}")[0] for one in methods}
    return {name: arrays[key].astype(np.int64) for name, arrays in stored.items() if key in arrays}
