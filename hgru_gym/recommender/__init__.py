"""Load a run, and recommend in the log's own ids."""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.devices import resolve_device
from hgru_gym.agent.stored import StoredAgent, served_model
from hgru_gym.data.log import Log, Split, offsets
from hgru_gym.envs.memory import Timeline, read_timeline, remembered_sessions
from hgru_gym.envs.replay.core import Core
from hgru_gym.envs.replay.rollout import actor_policy, play
from hgru_gym.envs.strategies import mix_reads
from hgru_gym.errors import require
from hgru_gym.model.frozen import FrozenModel, Replay
from hgru_gym.recommender.ids import Id, is_missing, spelled
from hgru_gym.runs import Run

_BATCH = 128
_CACHED_USERS = 512


class UnknownItemsWarning(UserWarning):
    """Some items are not in the run's catalogue, and were skipped. `items` lists them."""

    def __init__(self, items: list[str]) -> None:
        super().__init__(
            f"Skipped {len(items)} item(s) that the run does not know: {_some(items)}."
        )
        self.items = items


class UnknownUsersWarning(UserWarning):
    """Some users are not in the run, and were taken as new. `users` lists them."""

    def __init__(self, users: list[str]) -> None:
        super().__init__(f"{len(users)} user(s) not in the run, taken as new: {_some(users)}.")
        self.users = users


def _some(ids: list[str]) -> str:
    return ", ".join(map(repr, ids[:10])) + ", ..." * (len(ids) > 10)


@dataclass(frozen=True)
class Query:
    """A session so far, its user (None if new), and sessions of theirs that the run lacks."""

    user: Id | None = None
    items: Sequence[Id] = ()
    history: Sequence[Sequence[Id]] = ()


@dataclass(frozen=True)
class _Past:
    """What a user's earlier sessions leave to the next one."""

    sessions: list[np.ndarray]
    first_state: Tensor  # [H]
    user_state: Tensor  # [H]
    remembered: list[np.ndarray]  # the last sessions, as far back as the memory reaches
    states: Tensor  # [their events, H]


class Recommender:
    """The run's best method: `hgru4rec+agent` or, under a thesis preset, `environment+agent`."""

    def __init__(self, log: Log, model: FrozenModel, agent: StoredAgent | None) -> None:
        self.log, self.model, self.agent = log, model, agent
        self._users = {user: index for index, user in enumerate(log.user_ids)}
        self._items = {item: index for index, item in enumerate(log.item_ids)}
        self._added: dict[str, list[np.ndarray]] = {}
        self._pasts: OrderedDict[tuple, _Past] = OrderedDict()
        self._lock = threading.Lock()

    @classmethod
    def load(cls, run: str | Path, device: str | torch.device = "auto") -> "Recommender":
        stored, device = Run(run), resolve_device(device)
        stored.require_finished()
        agent = StoredAgent.load(stored, "agent", device) if stored.has("agents/agent") else None
        return cls(stored.log, stored.load_model(served_model(stored), device), agent)

    def knows(self, user: Id) -> bool:
        name = spelled(user, self._users)
        return name in self._users or name in self._added

    def add_sessions(self, user: Id, sessions: Sequence[Sequence[Id]]) -> None:
        """Append finished sessions to a user, known or new, for as long as this object lives."""
        unknown: list[str] = []
        known = self._encode_sessions(sessions, unknown)
        _report(unknown)
        self._added.setdefault(spelled(user, self._users), []).extend(known)

    def recommend(
        self,
        user: Id | None = None,
        items: Sequence[Id] = (),
        k: int = 5,
        *,
        history: Sequence[Sequence[Id]] = (),
        agent: bool = True,
        exclude_seen: bool = False,
    ) -> list[tuple[str, float]]:
        """The `k` best next items as (id, score), best first.

        Args:
            user: None starts with no past. So does one that the run lacks, with a warning.
            items: The session so far. Unknown items are skipped, with a warning.
            k: How many items to return, at most.
            history: The user's sessions since training, oldest first, for this call alone.
            agent: Off, the frozen model answers alone.
            exclude_seen: Leave out the items that are already in the session.
        """
        query = Query(user, items, history)
        return self.recommend_batch([query], k, agent=agent, exclude_seen=exclude_seen)[0]

    @torch.inference_mode()
    def recommend_batch(
        self,
        queries: Iterable[Query],
        k: int = 5,
        *,
        agent: bool = True,
        exclude_seen: bool = False,
    ) -> list[list[tuple[str, float]]]:
        """`recommend` for each query, much faster than one at a time."""
        require(isinstance(k, int | np.integer) and k >= 1, f"k must be at least 1; it is {k!r}.")
        queries, results = list(queries), []
        unknown: list[str] = []
        for start in range(0, len(queries), _BATCH):
            batch = queries[start : start + _BATCH]
            sessions = [self._encode(query.items, unknown) for query in batch]
            states = self._states(self._recall(batch, unknown), sessions, agent)
            scores = self.model.catalogue.scores(states)
            if exclude_seen:
                for row, session in zip(scores, sessions, strict=True):
                    row[self.model.tensor(session)] = -torch.inf
            top = scores.topk(min(k, self.log.n_items))
            for items, values in zip(top.indices.tolist(), top.values.tolist(), strict=True):
                pairs = zip(items, values, strict=True)
                results.append([(self.log.item_ids[i], v) for i, v in pairs if v != -torch.inf])
        _report(unknown)
        users = (query.user for query in queries if not (is_missing(query.user) or query.history))
        if new := [spelled(user, ()) for user in users if not self.knows(user)]:  # type: ignore[arg-type]
            warnings.warn(UnknownUsersWarning(list(dict.fromkeys(new))), stacklevel=3)
        return results

    def _states(self, pasts: list[_Past], sessions: list[np.ndarray], use_agent: bool) -> Tensor:
        """The state [rows, H] from which each session's next item is ranked."""
        states = torch.stack([past.first_state for past in pasts])
        rows = np.flatnonzero([len(session) for session in sessions])
        if not len(rows):
            return states
        pasts, sessions = [pasts[row] for row in rows], [sessions[row] for row in rows]
        lengths, tensor = np.array([len(session) for session in sessions]), self.model.tensor
        users = torch.stack([past.user_state for past in pasts])
        events = self.model.run(np.concatenate(sessions), lengths, states[tensor(rows)], users)
        last = events[tensor(offsets(lengths)[1:] - 1)]
        if use_agent and self.agent is not None:
            env = self.agent.settings.env
            due = tensor(env.is_due(lengths, np.array([len(past.sessions) for past in pasts])))
            if env.strategy == "memory" and not env.carry:
                timeline = _timeline(pasts, sessions, events.split(lengths.tolist()))
                reads, features = read_timeline(self.model, timeline, last)
                last = mix_reads(last, self.agent(features) * due[:, None], reads)
            else:
                last = self._play(self.agent, pasts, sessions, due)
        return states.index_copy_(0, tensor(rows), last)

    def _play(
        self, agent: StoredAgent, pasts: list[_Past], sessions: list[np.ndarray], due: Tensor
    ) -> Tensor:
        """Take every decision of the sessions, as each may change the states after it."""
        log = self._log_of(
            [[*past.sessions, now] for past, now in zip(pasts, sessions, strict=True)]
        )
        core = Core(Replay(self.model, log), log.user_offsets[1:] - 1, agent.settings.env)
        cursor = core.at(self.model.tensor(np.arange(len(sessions))), core.lengths)
        if core.settings.carry:
            for _, _, outcome in play(core, actor_policy(agent)):
                cursor.state[outcome.cursor.slot] = outcome.cursor.state
        return core.perturb(cursor, agent(core.actor_inputs(cursor)) * due[:, None])

    def _recall(self, queries: list[Query], unknown: list[str]) -> list[_Past]:
        """Each query's past, replayed unless it was asked for lately."""
        keys: list[tuple] = []
        histories = {}
        for query in queries:
            user = None if is_missing(query.user) else spelled(query.user, self._users)
            later = [*self._added.get(user, ()), *self._encode_sessions(query.history, unknown)]  # type: ignore[arg-type]
            keys.append((user, *(session.tobytes() for session in later)))
            histories[keys[-1]] = later
        with self._lock:
            pasts = {key: self._pasts[key] for key in histories if key in self._pasts}
        if missing := [key for key in histories if key not in pasts]:
            whole = [self._training_sessions(key[0]) + histories[key] for key in missing]
            pasts.update(zip(missing, self._replay(whole), strict=True))
        with self._lock:
            for key, past in pasts.items():
                self._pasts[key] = past
                self._pasts.move_to_end(key)
            while len(self._pasts) > _CACHED_USERS:
                self._pasts.popitem(last=False)
        return [pasts[key] for key in keys]

    def _replay(self, histories: list[list[np.ndarray]]) -> list[_Past]:
        # A placeholder stands for the session to come; only what precedes it is used.
        log = self._log_of([[*history, np.zeros(1, np.int64)] for history in histories])
        replay, coming = Replay(self.model, log), log.user_offsets[1:] - 1
        held = np.setdiff1d(remembered_sessions(log, coming), coming)
        owners = log.session_users[held]
        counts = np.bincount(owners, minlength=log.n_users)
        events = np.bincount(owners, log.session_lengths[held], log.n_users).astype(int)
        parts = (*replay.starts(coming), counts, replay.states(held).split(events.tolist()))
        return [
            _Past(history, first, user, history[len(history) - count :], states.clone())
            for history, first, user, count, states in zip(histories, *parts, strict=True)
        ]

    def _training_sessions(self, user: str | None) -> list[np.ndarray]:
        if user not in self._users:
            return []
        sessions = range(*self.log.user_offsets[self._users[user] : self._users[user] + 2])
        return [
            self.log.session_items(s) for s in sessions if self.log.session_splits[s] != Split.TEST
        ]

    def _log_of(self, users: list[list[np.ndarray]]) -> Log:
        sessions = [session for user in users for session in user]
        return Log(
            items=np.concatenate(sessions),
            session_offsets=offsets(np.array([len(session) for session in sessions])),
            user_offsets=offsets(np.array([len(user) for user in users])),
            session_splits=np.zeros(len(sessions), np.int8),
            session_times=np.zeros(len(sessions)),
            user_ids=[""] * len(users),
            item_ids=self.log.item_ids,
        )

    def _encode(self, items: Sequence[Id], unknown: list[str]) -> np.ndarray:
        require(
            np.iterable(items) and not isinstance(items, str | bytes),
            "A session is a list of item ids, such as ['A', 'B']; a history is a list of those.",
        )
        ids = [spelled(item, self._items) for item in items]
        unknown += [item for item in ids if item not in self._items]
        return np.array([self._items[item] for item in ids if item in self._items], np.int64)

    def _encode_sessions(
        self, sessions: Sequence[Sequence[Id]], unknown: list[str]
    ) -> list[np.ndarray]:
        encoded = (self._encode(session, unknown) for session in sessions)
        return [session for session in encoded if len(session)]


def _timeline(pasts: list[_Past], sessions: list[np.ndarray], states: Sequence[Tensor]) -> Timeline:
    held = [
        one for past, now in zip(pasts, sessions, strict=True) for one in (*past.remembered, now)
    ]
    counts = np.array([len(past.remembered) + 1 for past in pasts])
    return Timeline(
        np.concatenate(held),
        np.array([len(session) for session in held]),
        np.repeat(np.arange(len(pasts)), counts),
        offsets(counts)[1:] - 1,
        torch.cat(
            [part for past, now in zip(pasts, states, strict=True) for part in (past.states, now)]
        ),
    )


def _report(unknown: list[str]) -> None:
    if unknown:
        warnings.warn(UnknownItemsWarning(list(dict.fromkeys(unknown))), stacklevel=3)
