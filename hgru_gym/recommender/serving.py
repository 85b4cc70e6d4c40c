"""The `Recommender`, which answers requests and observes events."""

import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.devices import full_precision, resolve_device
from hgru_gym._support.files import local_path
from hgru_gym.agents.stored import StoredAgent, served
from hgru_gym.data.log import Log, Split
from hgru_gym.data.settings import DataSettings
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.envs.strategies import Reranker
from hgru_gym.errors import require
from hgru_gym.models.frozen import FrozenModel
from hgru_gym.recommender.events import KnownEvents
from hgru_gym.recommender.queries import (
    Id,
    Query,
    UnknownItemsWarning,
    UnknownUsersWarning,
    is_list,
    is_missing,
    microseconds,
    normalize_id,
    warn,
)
from hgru_gym.recommender.states import (
    HistoryCache,
    UserHistory,
    follow_requests,
    load_states,
    needs_past_states,
)
from hgru_gym.runs import Run
from hgru_gym.sessions import SessionBatch
from hgru_gym.signals.table import CandidateGenerator

if TYPE_CHECKING:
    import polars as pl

Answer = list[tuple[str, float]]
_MINUTE = 60_000_000
_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")
_BATCH_ROWS, _BATCH_SCORES = 1024, 1 << 24
_NO_AGENT = EnvSettings("noise")


class Recommender:
    """Serves a run's best method: `hgru4rec+agent` or, for a thesis preset, `environment+agent`.

    Threads can share one. Their calls take turns. It can be pickled, with all it has observed.
    """

    def __init__(
        self,
        log: Log,
        model: FrozenModel,
        agent: StoredAgent | None,
        idle_minutes: float = DataSettings.idle_minutes,
    ) -> None:
        self._known = KnownEvents(log, idle_minutes * _MINUTE)
        self.log = self._known.log
        self.model = model
        self.agent = agent
        self._stored_states: dict[int, np.ndarray] = {}
        self._cache = HistoryCache()
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None, "_cache": HistoryCache()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_lock": threading.RLock()}

    @classmethod
    def load(
        cls,
        run: str | Path,
        device: str | torch.device = "auto",
        *,
        at: datetime | None = None,
        observed: str | Path | None = None,
    ) -> "Recommender":
        """Load a run's recommender.

        Args:
            run: The run folder.
            device: A torch device, or `auto` for a GPU if there is one.
            at: Drop the log's events from this time on.
            observed: A file that `save` wrote, whose events are observed again.
        """
        stored, device = Run(run), resolve_device(device)
        stored.require_finished()
        method, log = served(stored), stored.log
        if at is not None:
            earlier = log.times < microseconds(at)
            require(bool(earlier.any()), f"The log has no event before {at}: give a later time.")
            log = log.keep_events(earlier)
        agent = StoredAgent.load(stored, method.policy, device) if method.policy else None
        idle_minutes = stored.manifest["data"]["idle_minutes"]
        recommender = cls(log, stored.load_model(method.base, device), agent, idle_minutes)
        if at is None and not needs_past_states(agent):
            recommender._stored_states = load_states(stored, method.base)
        if observed is not None:
            for event in recommender._known.read_saved(local_path(observed).resolve(), stored):
                recommender._add(*event)
        return recommender

    def knows(self, user: Id) -> bool:
        """Return whether the user is in the log, or has been observed."""
        return self._known.knows(normalize_id(user, self._known.users))

    def recommend(
        self,
        user: Id | None = None,
        items: Sequence[Id] = (),
        k: int = 5,
        *,
        history: Sequence[Sequence[Id]] = (),
        at: datetime | None = None,
        **options: Any,
    ) -> Answer:
        """Return the `k` best next items as (id, score), best first.

        Args:
            user: None starts with no past. So does one that the run lacks, with a warning.
            items: The session so far. Unknown items are skipped, with a warning.
            k: How many items to return, at most.
            history: Sessions of the user's that it does not know, oldest first, for this call.
            at: Answer as of the session's latest event at this time, UTC if it has no zone.
            options: Those of `recommend_batch`.
        """
        return self.recommend_batch([Query(user, items, history, at)], k, **options)[0]

    @torch.inference_mode()
    @full_precision()
    def recommend_batch(
        self,
        queries: Iterable[Query],
        k: int = 5,
        *,
        agent: bool = True,
        exclude: Iterable[Id] = (),
        among: Iterable[Id] | None = None,
        exclude_seen: bool = False,
        exclude_history: bool = False,
    ) -> list[Answer]:
        """Return `recommend`'s answer for each query, much faster than one at a time.

        Args:
            queries: Users, with their sessions so far.
            k: How many items to return for each, at most.
            agent: If off, the frozen model answers alone.
            exclude: Items to leave out.
            among: If given, the only items to choose from.
            exclude_seen: Leave out the items that are already in the session.
            exclude_history: Leave out those, and every item of the user's past.
        """
        require(
            isinstance(k, int | np.integer) and k >= 1,
            f"k must be an integer of at least 1; it is {k!r}.",
        )
        queries, answers, unknown = list(queries), [], list[str]()
        require(all(isinstance(one, Query) for one in queries), "Give each query as a `Query`.")
        excluded = self._known.encode(exclude, [])
        wanted = None if among is None else self._known.encode(among, unknown)
        size = min(_BATCH_ROWS, _BATCH_SCORES // self.log.n_items + 1)
        for batch in (queries[start : start + size] for start in range(0, len(queries), size)):
            with self._lock:
                sessions, action, seen = self._decide(batch, unknown, agent)
                banned = np.full((len(batch), self.log.n_items), wanted is not None)
                banned[:, () if wanted is None else wanted] = False
                banned[:, excluded] = True
                for row, own in enumerate(seen if exclude_seen or exclude_history else ()):
                    banned[row, np.concatenate(own if exclude_history else own[-1:])] = True
                top = self._top(sessions, action, agent, k, banned)
            for values, items in zip(top[0].tolist(), top[1].tolist(), strict=True):
                pairs = zip(items, values, strict=True)
                answers.append([(self.log.item_ids[i], v) for i, v in pairs if v != -torch.inf])
        self._warn(unknown, queries)
        return answers

    def recommend_frame(
        self,
        k: int = 10,
        users: Iterable[Id] | None = None,
        at: datetime | None = None,
        **options: Any,
    ) -> "pl.DataFrame":
        """Return `user`, `rank`, `item` and `score` for the next session of `users`, or everyone.

        `options` are those of `recommend_batch`.
        """
        import polars as pl  # slow to import, and only frames need it

        require(users is None or is_list(users), "users is a list of ids, such as ['U1', 'U2'].")
        # Every batch reads them.
        options = {name: list(x) if isinstance(x, Iterator) else x for name, x in options.items()}
        known = self._known
        with self._lock:
            everyone = [*known.users, *known.observed, *known.added] if users is None else users
        ids = list(dict.fromkeys(normalize_id(user, known.users) for user in everyone))
        schema = {"user": pl.String, "rank": pl.Int32, "item": pl.String, "score": pl.Float32}
        columns: list[list] = [[] for _ in schema]
        for part in (ids[start : start + _BATCH_ROWS] for start in range(0, len(ids), _BATCH_ROWS)):
            answers = self.recommend_batch([Query(user, at=at) for user in part], k, **options)
            rows = [
                (user, rank, *pair)
                for user, answer in zip(part, answers, strict=True)
                for rank, pair in enumerate(answer, 1)
            ]
            for column, values in zip(columns, zip(*rows, strict=True), strict=False):
                column += values
        # `pl.concat` would hang in a forked child, as it needs polars' thread pool.
        return pl.DataFrame(columns, schema, orient="col")

    @torch.inference_mode()
    @full_precision()
    def explain(
        self,
        user: Id | None = None,
        items: Sequence[Id] = (),
        *,
        item: Id,
        history: Sequence[Sequence[Id]] = (),
        at: datetime | None = None,
    ) -> dict[str, float]:
        """Return the parts of `item`'s score in `recommend`: the model's, and each signal's."""
        query, unknown = Query(user, items, history, at), list[str]()
        with self._lock:
            numbers = self._known.encode([item], []).tolist()
            sessions, action, _ = self._decide([query], unknown, True)
            score = float(self._scores(sessions, action, True)[0, numbers].sum())
        require(
            bool(numbers) and score != -torch.inf,
            f"The item {item!r} is unknown here, and has no score: `observe` it first.",
        )
        parts = dict[str, float]()
        if self.agent is not None:
            parts = self._settings(True).action_strategy.explain(sessions, action, numbers[0])
        self._warn(unknown, [query])
        return {"model": score - sum(parts.values()), **parts}

    def observe(self, user: Id, item: Id, time: datetime, session: Id | None = None) -> None:
        """Count an event at once, in the user's past and in what is read of everyone.

        Without `session`, an idle gap starts a new one. To everyone, an event that arrives out of
        order counts as of the latest time so far.
        """
        known, moment = self._known, microseconds(time)
        ids = normalize_id(user, known.users), normalize_id(item, known.items)
        is_whole = all(ids) and not (is_missing(user) or is_missing(item))
        require(is_whole, "An event needs a user and an item.")
        name = "" if is_missing(session) else normalize_id(session, ())
        require(
            not _HALF_CHARACTER.search("".join((*ids, name))),
            f"An id of the event {(*ids, name)!a} is not valid text, and could not be saved.",
        )
        self._add(*ids, moment, name or None)

    def save(self, path: str | Path) -> None:
        """Write all that was observed as Parquet, for `load(observed=)` and `hgru update`."""
        with self._lock:
            self._known.save(local_path(path).resolve())

    def add_sessions(self, user: Id, sessions: Sequence[Sequence[Id]]) -> None:
        """Append finished sessions with no times to a user's past alone. `save` leaves them out."""
        known, unknown = self._known, list[str]()
        encoded = known.encode_all(sessions, unknown)
        with self._lock:
            known.added.setdefault(normalize_id(user, known.users), []).extend(encoded)
        self._warn(unknown, [])

    def _add(self, user: str, item: str, time: int, session_id: str | None) -> None:
        with self._lock:
            # The index is built before the log gains an item, and before anything else changes.
            signals = self._settings(True).action_strategy.signals
            generator = signals and self.model.derived(CandidateGenerator, self.log)
            session = self._known.add(user, item, time, session_id)
            if generator:
                key = generator.events.append(self._known.now - 1, session.items[-1], session.keys)
                session.keys.append(key)

    def _settings(self, use_agent: bool) -> EnvSettings:
        return self.agent.settings.env if use_agent and self.agent else _NO_AGENT

    def _decide(
        self, queries: list[Query], unknown: list[str], use_agent: bool
    ) -> tuple[SessionBatch, Tensor, list[list[np.ndarray]]]:
        """Return the queries' sessions, the agent's actions, and each user's items by session."""
        settings, agent = self._settings(use_agent), self.agent if use_agent else None
        requests = [self._request(query, unknown) for query in queries]
        sessions = follow_requests(self.model, self.log, settings, agent, requests)
        action = agent.act(sessions) if agent else torch.zeros_like(sessions.state)
        return sessions, action, [[*history.sessions, items] for history, items, _ in requests]

    def _request(self, query: Query, unknown: list[str]) -> tuple[UserHistory, np.ndarray, int]:
        known, log = self._known, self.log
        user = None if is_missing(query.user) else normalize_id(query.user, known.users)
        at = None if query.at is None else microseconds(query.at)
        items, logged = known.encode(query.items, unknown), known.logged_sessions(user, at)
        starts, stops = (log.session_offsets[logged + shift].tolist() for shift in (0, 1))
        sessions = [log.items[start:stop] for start, stop in zip(starts, stops, strict=True)]
        observed, counts = known.observed_sessions(user, items, at)
        counts = log.past_counts[logged].tolist() + [len(logged) + count for count in counts]
        sessions += [
            *observed,
            *known.added.get(user, ()),
            *known.encode_all(query.history, unknown),
        ]
        counts += range(len(counts), len(sessions))
        history = UserHistory(
            sessions, counts, int(log.session_splits[logged].searchsorted(Split.TEST.value))
        )
        if len(logged) and (state := self._stored_states.get(logged[-1])) is not None:
            history.first = len(logged)
            history.user_states = self.model.tensor(state)
        self._cache.reuse_states(user, history)
        return history, items, known.now if at is None else at

    def _top(
        self, sessions: SessionBatch, action: Tensor, use_agent: bool, k: int, banned: np.ndarray
    ) -> tuple[Any, Any]:
        """Return the `k` best scores and their items, of those that are not `banned`."""
        strategy = self._settings(use_agent).action_strategy
        # If enough candidates are left, the catalogue need not be scored a second time. That would
        # be half of a call at 50k items.
        if isinstance(strategy, Reranker) and k <= strategy.num_candidates and action.any(1).all():
            scored = strategy.scored_candidates(sessions, action[:, None])
            items, scores = (part.numpy(force=True)[:, 0] for part in scored)
            rows = np.arange(len(items))[:, None]
            scores = np.where(banned[rows, items], -np.inf, scores)
            places = (-scores).argsort()[:, :k]
            if np.isfinite(best := scores[rows, places]).all():
                return best, items[rows, places]
        allowed = self._scores(sessions, action, use_agent)
        allowed.masked_fill_(self.model.tensor(banned), -torch.inf)
        return allowed.topk(min(k, allowed.shape[1]))

    def _scores(self, sessions: SessionBatch, action: Tensor, use_agent: bool) -> Tensor:
        """Return every item's score. With signals, items that only they have seen come last."""
        strategy, trained = self._settings(use_agent).action_strategy, self.model.n_items
        scores = strategy.scores(sessions, action)
        if strategy.signals and trained < scores.shape[1]:
            seen = self.model.tensor(self._known.first_times()[trained:] < sessions.times[:, None])
            last = scores.nan_to_num(neginf=torch.inf).amin(1, True) - 1
            others = scores[:, trained:]
            others.copy_(torch.where(seen & others.isneginf(), last, others))
        return scores

    def _warn(self, unknown: list[str], queries: list[Query]) -> None:
        if unknown:
            warn(UnknownItemsWarning(list(dict.fromkeys(unknown))))
        users = (
            query.user for query in queries if not (is_missing(query.user) or len(query.history))
        )
        if new := [normalize_id(user, ()) for user in users if not self.knows(user)]:  # type: ignore[arg-type]
            warn(UnknownUsersWarning(list(dict.fromkeys(new))))
