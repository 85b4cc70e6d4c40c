"""Load a run, and recommend in the log's own ids."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.devices import resolve_device
from hgru_gym.agent.stored import StoredAgent, served
from hgru_gym.data.log import Log, Split
from hgru_gym.envs.replay.dynamics import Replay
from hgru_gym.envs.replay.rollout import actor_policy, play
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.errors import require
from hgru_gym.model.frozen import FrozenModel
from hgru_gym.recommender.ids import Id, is_missing, spelled
from hgru_gym.recommender.pasts import Past, Pasts, Recalled
from hgru_gym.runs import Run

_BATCH = 128
_EPOCH = datetime.fromtimestamp(0, UTC)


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
    """The arguments of `Recommender.recommend` that differ from row to row of a batch."""

    user: Id | None = None
    items: Sequence[Id] = ()
    history: Sequence[Sequence[Id]] = ()
    at: datetime | None = None


class Recommender:
    """The run's best method: `hgru4rec+agent` or, under a thesis preset, `environment+agent`."""

    def __init__(self, log: Log, model: FrozenModel, agent: StoredAgent | None) -> None:
        self.log, self.model, self.agent = log, model, agent
        self._users = {user: index for index, user in enumerate(log.user_ids)}
        self._items = {item: index for index, item in enumerate(log.item_ids)}
        self._added: dict[str, list[np.ndarray]] = {}
        self._pasts = Pasts()

    @classmethod
    def load(cls, run: str | Path, device: str | torch.device = "auto") -> "Recommender":
        stored, device = Run(run), resolve_device(device)
        stored.require_finished()
        method = served(stored)
        agent = StoredAgent.load(stored, method.policy, device) if method.policy else None
        return cls(stored.log, stored.load_model(method.base, device), agent)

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
        at: datetime | None = None,
        agent: bool = True,
        exclude_seen: bool = False,
    ) -> list[tuple[str, float]]:
        """The `k` best next items as (id, score), best first.

        Args:
            user: None starts with no past. So does one that the run lacks, with a warning.
            items: The session so far. Unknown items are skipped, with a warning.
            k: How many items to return, at most.
            history: The user's sessions since training, oldest first, for this call alone.
            at: Answer as of the session's latest event at this time, UTC if it has no zone. All
                the log's earlier events are known then, test sessions too.
            agent: Off, the frozen model answers alone.
            exclude_seen: Leave out the items that are already in the session.
        """
        query = Query(user, items, history, at)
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
        # The queries of a batch read the same events.
        for _, rows in groupby(enumerate(queries), lambda x: (x[0] // _BATCH, x[1].at is None)):
            batch = [query for _, query in rows]
            sessions = [self._encode(query.items, unknown) for query in batch]
            scores = self._scores(batch, sessions, unknown, agent)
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

    def _scores(
        self, queries: list[Query], sessions: list[np.ndarray], unknown: list[str], use_agent: bool
    ) -> Tensor:
        """Every item's score [rows, items] as each session's next."""
        agent, tensor = self.agent if use_agent else None, self.model.tensor
        settings = agent.settings.env if agent else EnvSettings("noise")
        everyone, now = (self.log, 0) if queries[0].at else self._training
        times = [now if query.at is None else _microseconds(query.at) for query in queries]
        pasts = [self._recall(query, unknown) for query in queries]
        # An empty session is given a placeholder, and answered from the state before it.
        seen = np.array([len(session) for session in sessions])
        filled = [session if len(session) else np.zeros(1, int) for session in sessions]
        trace = Recalled(self.model, everyone, pasts, filled, times)
        stands = seen.clip(min=min(settings.first_step, 1))
        replay = Replay(trace, trace.current, settings, None if settings.carry else stands - 1)
        cursor = replay.at(tensor(np.arange(len(seen))), tensor(stands))
        action = self.model.zeros(len(seen), replay.action_size)
        if agent is not None:
            if settings.carry:  # each earlier decision changes the states after it
                for _, _, outcome in play(replay, actor_policy(agent)):
                    cursor.state[outcome.cursor.slot] = outcome.cursor.state
            due = settings.is_due(seen, trace.log.session_numbers[trace.current])
            action = agent(replay.actor_inputs(cursor)) * tensor(due)[:, None]
        if not seen.all():
            first = trace.starts(trace.current)[0]
            cursor = cursor._replace(state=cursor.state.where(tensor(seen > 0)[:, None], first))
        return replay.scores(cursor, action)

    @cached_property
    def _training(self) -> tuple[Log, int]:
        """The training sessions, and a time just after them."""
        log = self.log
        if log.event_times is None:
            return log, 0
        return log.without_test, int(log.without_test.times.max()) + 1

    def _recall(self, query: Query, unknown: list[str]) -> Past:
        user, log = None if is_missing(query.user) else spelled(query.user, self._users), self.log
        own = np.arange(0)
        if user in self._users:
            own = np.arange(*log.user_offsets[self._users[user] :][:2])
        if query.at is None:
            own = own[log.session_splits[own] != Split.TEST]
        else:
            ends = log.times[log.session_offsets[own + 1] - 1]
            own = own[np.maximum.accumulate(ends) < _microseconds(query.at)]
        later = [*self._added.get(user, ()), *self._encode_sessions(query.history, unknown)]  # type: ignore[arg-type]
        key = (user, len(own), *(session.tobytes() for session in later))
        return self._pasts.get(
            key, lambda: Past([*map(log.session_items, own.tolist()), *later], log.past_counts[own])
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


def _microseconds(at: datetime) -> int:
    require(isinstance(at, datetime), f"`at` must be a datetime; it is {at!r}.")
    return (at.replace(tzinfo=at.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def _report(unknown: list[str]) -> None:
    if unknown:
        warnings.warn(UnknownItemsWarning(list(dict.fromkeys(unknown))), stacklevel=3)
