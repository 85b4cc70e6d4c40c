"""Turns requests into a `SessionBatch`, reusing the model's states over each user's history."""

import operator
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hgru_gym.agents.stored import StoredAgent, served
from hgru_gym.data.log import Histories, Log, chunks, ranges
from hgru_gym.envs.replay import Replay
from hgru_gym.envs.rollouts import play
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.envs.simulator import REMEMBERED_SLATES
from hgru_gym.envs.strategies import Reranker
from hgru_gym.errors import require
from hgru_gym.models.backbone import Recurrent
from hgru_gym.models.frozen import FrozenModel
from hgru_gym.models.trace import Trace
from hgru_gym.recommender.histories import Request
from hgru_gym.runs import Run
from hgru_gym.sessions import SessionBatch, SessionSource

_CACHED_USERS = 512
_MIN_STORED_SESSIONS = 3  # fewer are quick to encode, and most users of a large log have fewer
_CHUNK_EVENTS = 1 << 20


class NoAgent:
    """Stands in for an agent where the model answers alone. Its zero action changes no score."""

    env = EnvSettings("noise")
    strategy = env.action_strategy

    @staticmethod
    def act(sessions: SessionBatch) -> Tensor:
        return torch.zeros_like(sessions.state)


class _UserStates(NamedTuple):
    """A model's states over one user's earlier sessions."""

    sessions: list  # what identifies each session
    users: Tensor  # the user states, from the first that is known to the one after them all
    events: dict[int, Tensor]  # the states [events, H] in some of the sessions, by their number


class SessionEncoder:
    """Runs one model over requests, and keeps its states for the users who asked most recently.

    Attributes:
        stored: The user states that `load_states` read.
    """

    def __init__(self, model: FrozenModel) -> None:
        self.model = model
        self.stored: dict[int, np.ndarray] = {}
        self._recent = OrderedDict[tuple, _UserStates]()

    def decide(
        self, agent: Any, log: Log, requests: Sequence[Request]
    ) -> tuple[SessionBatch, Tensor]:
        """Return a row for each request, as `agent` would see it in its env, and its actions."""
        users = [[*one.past, one.items] for one in requests]
        counts = [count for one in requests for count in (*one.past_counts, len(one.past))]
        trace = Trace(self.model, Histories.of(users, log.n_items, counts))
        trace.rows(trace.log.user_offsets[:-1])  # now each session's row is its own index
        stored = {} if needs_past_states(agent) else self.stored
        event_states, resumed = dict[int, Tensor](), []
        for row, request in enumerate(requests):
            # `first` is the user's first session whose user state is known.
            start, first, states = trace.log.user_offsets.item(row), 0, None
            if request.last_logged in stored:
                first, states = request.num_logged, self.model.tensor(stored[request.last_logged])
            keys = [*zip(map(np.ndarray.tobytes, request.past), request.past_counts, strict=True)]
            if cached := self._recent.get((request.user, first)):
                shared = sum(takewhile(bool, map(operator.eq, keys, cached.sessions)))
                states = cached.users[: shared + 1 - first]
                event_states |= {start + n: x for n, x in cached.events.items() if n < shared}
            if states is not None:
                trace.user_states[start + first : start + first + len(states)] = states
                trace.num_encoded[row] = first + len(states) - 1
            resumed.append((request.user, first, start, keys))

        sessions = _follow(trace, agent, log, requests, event_states)
        action = agent.act(sessions)

        for user, first, start, keys in resumed:
            own = enumerate(map(event_states.get, range(start, start + len(keys))))
            self._recent.pop((user, first), None)  # the user goes to the end
            self._recent[user, first] = _UserStates(
                keys,
                trace.user_states[start + first : start + len(keys) + 1].clone(),
                {number: states for number, states in own if states is not None},
            )
        while len(self._recent) > _CACHED_USERS:
            self._recent.popitem(last=False)
        return sessions, action


def _follow(
    trace: Trace, agent: Any, log: Log, requests: Sequence[Request], event_states: dict[int, Tensor]
) -> SessionBatch:
    """Return the last session of each of the trace's users, after all of its events."""
    model, current = trace.model, trace.log.user_offsets[1:] - 1
    times = np.array([one.time for one in requests])
    settings, strategy = agent.env, agent.strategy
    if not settings.carry or isinstance(strategy, Reranker) or not len(trace.log.items):
        sessions = SessionSource(trace, current, strategy.read, log, times, event_states).at_end()
    else:
        is_own = isinstance(agent, StoredAgent)
        require(
            is_own or not settings.simulated,
            "A policy of your own that carries its perturbations through the simulator cannot be "
            "served, as it observed each earlier step's misses: train it with carry=False.",
        )
        # Each earlier action has changed the states after it, so the agent takes them again. As in
        # scoring, across sessions it has acted in every one since its training ended.
        across = settings.spans_sessions and not (is_own and agent.best is None)
        counts = np.array([1 + across * (len(one.past) - one.num_trained) for one in requests])
        replay = Replay(
            trace,
            ranges(current + 1 - counts, counts),
            settings,
            log=log,
            times=times.repeat(counts),
            state_cache=event_states,
        )
        slots = model.tensor(counts.cumsum() - 1)
        sessions = replay.at(slots, replay.lengths[slots])
        for step in play(replay, agent.act):
            ended = step.after.take(step.terminated)
            sessions = sessions.put(torch.searchsorted(slots, ended.slot), ended)
    if not settings.simulated:
        return sessions
    size = min(settings.slate_size, model.n_items)
    slates = np.full((len(requests), REMEMBERED_SLATES, size), -1, np.int32)
    for own, request in zip(slates, requests, strict=True):
        for row, shown in zip(own, request.slates or (), strict=False):
            row[: len(shown)] = shown[:size]
    misses = np.array([request.misses for request in requests], np.int64)
    return replace(sessions, slates=model.tensor(slates), misses=model.tensor(misses))


def needs_past_states(agent: Any) -> bool:
    """Return whether `agent` needs more of the model's earlier states than the user's latest."""
    return agent is not NoAgent and (agent.env.spans_sessions or agent.strategy.reads_past_states)


def store_states(run: Run, device: str | torch.device) -> None:
    """Store each user's state under the served model, so that a first call need not compute it."""
    method, log = served(run), run.log
    agent = StoredAgent.load(run, method.policy, "cpu") if method.policy else NoAgent
    file, source = f"states/{method.base}", f"models/{method.base}"
    users = np.flatnonzero(np.diff(log.user_offsets) >= _MIN_STORED_SESSIONS)
    if run.current_metadata(file) or not len(users) or needs_past_states(agent):
        return
    model = run.load_model(method.base, device)
    if isinstance(model.network, Recurrent):
        events = np.diff(log.session_offsets[log.user_offsets])[users]
        states = [final_user_states(model, log, users[x]) for x in chunks(events, _CHUNK_EVENTS)]
        arrays = {"users": users, "states": torch.cat(states)}
        run.save(file, arrays, {"sources": {source: run.digest(source)}})


def load_states(run: Run, model: str) -> dict[int, np.ndarray]:
    """Return the states [1, H] that `store_states` stored, by each user's last logged session."""
    if not run.current_metadata(file := f"states/{model}"):
        return {}
    arrays = run.load(file)[0]
    last_sessions = run.log.user_offsets[arrays["users"] + 1] - 1
    return dict(zip(last_sessions.tolist(), arrays["states"][:, None], strict=True))


def final_user_states(model: FrozenModel, log: Log, users: np.ndarray) -> Tensor:
    """Return the user state after all of the sessions of each of `users`."""
    firsts, stops = log.user_offsets[users], log.user_offsets[users + 1]
    longer = log.continued(firsts, stops, log.items[:0], 0 * users)
    return Trace(model, longer).starts(longer.user_offsets[1:] - 1)[1]
