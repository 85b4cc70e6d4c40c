"""Load a run, and recommend in the log's own ids."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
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
            states = self._states([self._recall(one, unknown) for one in batch], sessions, agent)
            scores = self.model.catalogue.scores(states)
            if exclude_seen:
                for row, session in zip(scores, sessions, strict=True):
                    row[self.model.tensor(session[session < len(row)])] = -torch.inf
            top = scores.topk(min(k, self.model.n_items))
            for items, values in zip(top.indices.tolist(), top.values.tolist(), strict=True):
                pairs = zip(items, values, strict=True)
                results.append([(self.log.item_ids[i], v) for i, v in pairs if v != -torch.inf])
        _report(unknown)
        users = (query.user for query in queries if not (is_missing(query.user) or query.history))
        if new := [spelled(user, ()) for user in users if not self.knows(user)]:  # type: ignore[arg-type]
            warnings.warn(UnknownUsersWarning(list(dict.fromkeys(new))), stacklevel=3)
        return results

    def _states(self, pasts: list[Past], sessions: list[np.ndarray], use_agent: bool) -> Tensor:
        """The state [rows, H] from which each session's next item is ranked."""
        # An empty session is given a placeholder, and answered from the state before it.
        lengths, tensor = np.array([len(session) for session in sessions]), self.model.tensor
        trace = Recalled(self.model, pasts, [x if len(x) else np.zeros(1, int) for x in sessions])
        agent = self.agent if use_agent else None
        settings = agent.settings.env if agent else EnvSettings("noise")
        replay = Replay(trace, trace.current, settings, latest_only=not settings.carry)
        cursor = replay.at(tensor(np.arange(len(sessions))), replay.lengths)
        states = cursor.state
        if agent is not None:
            if settings.carry:  # each earlier decision changes the states after it
                for _, _, outcome in play(replay, actor_policy(agent)):
                    cursor.state[outcome.cursor.slot] = outcome.cursor.state
            due = settings.is_due(lengths, trace.log.session_numbers[trace.current])
            states = replay.perturb(
                cursor, agent(replay.actor_inputs(cursor)) * tensor(due)[:, None]
            )
        return states.where(tensor(lengths > 0)[:, None], trace.first_states)

    def _recall(self, query: Query, unknown: list[str]) -> Past:
        user = None if is_missing(query.user) else spelled(query.user, self._users)
        later = [*self._added.get(user, ()), *self._encode_sessions(query.history, unknown)]  # type: ignore[arg-type]
        key = (user, *(session.tobytes() for session in later))
        return self._pasts.get(key, lambda: self._training_sessions(user) + later)

    def _training_sessions(self, user: str | None) -> list[np.ndarray]:
        if user not in self._users:
            return []
        sessions = range(*self.log.user_offsets[self._users[user] : self._users[user] + 2])
        return [
            self.log.session_items(s) for s in sessions if self.log.session_splits[s] != Split.TEST
        ]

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


def _report(unknown: list[str]) -> None:
    if unknown:
        warnings.warn(UnknownItemsWarning(list(dict.fromkeys(unknown))), stacklevel=3)
