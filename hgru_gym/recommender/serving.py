"""The `Recommender`."""

import re
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.devices import resolve_device
from hgru_gym._support.files import local_path
from hgru_gym.agent.stored import StoredAgent, served
from hgru_gym.data.log import Log
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import require
from hgru_gym.model.frozen import FrozenModel
from hgru_gym.recommender.deciding import Decision, decide
from hgru_gym.recommender.knowledge import Knowledge
from hgru_gym.recommender.pasts import Past, Pasts
from hgru_gym.recommender.queries import (
    Id,
    Query,
    UnknownItemsWarning,
    UnknownUsersWarning,
    is_list,
    is_missing,
    microseconds,
    spelled,
)
from hgru_gym.recommender.states import StoredStates, suffices
from hgru_gym.runs import Run
from hgru_gym.signals.table import Signals

if TYPE_CHECKING:
    import polars as pl

Answer = list[tuple[str, float]]
_MINUTE = 60_000_000
_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")
_BATCH_ROWS, _BATCH_SCORES = 1024, 1 << 24


class Recommender:
    """The run's best method: `hgru4rec+agent` or, under a thesis preset, `environment+agent`.

    Threads can share one. Their calls take turns.
    """

    def __init__(
        self,
        log: Log,
        model: FrozenModel,
        agent: StoredAgent | None,
        idle_minutes: float = DataSettings.idle_minutes,
    ) -> None:
        self._known, self._pasts = Knowledge(log, idle_minutes * _MINUTE), Pasts()
        self.log, self.model, self.agent = self._known.log, model, agent
        self._reads_everyone = agent is not None and agent.settings.env.acting.needs_times
        self._stored: StoredStates | None = None
        self._lock = threading.RLock()

    @classmethod
    def load(
        cls,
        run: str | Path,
        device: str | torch.device = "auto",
        *,
        at: datetime | None = None,
        observed: str | Path | None = None,
    ) -> "Recommender":
        """With `at`, it knows only the log's earlier events. `observed` is a file from `save`."""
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
        if at is None:
            recommender._stored = StoredStates(stored, method.base)
        if observed is not None:
            from hgru_gym.runs.update import already_held  # it brings polars

            journal = recommender._known.journal
            saved = journal.read(local_path(observed).resolve())
            rows = zip(saved.iter_rows(), already_held(stored, log, saved), strict=True)
            for (user, item, time, session), is_held in rows:
                if is_held:
                    journal.record(user, item, microseconds(time), session)
                else:
                    recommender.observe(user, item, time, session)
        return recommender

    def knows(self, user: Id) -> bool:
        return self._known.knows(spelled(user, self._known.users))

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
        """The `k` best next items as (id, score), best first.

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
        """`recommend` for each query, much faster than one at a time.

        Args:
            queries: Users, with their sessions so far.
            k: How many items to return for each, at most.
            agent: Off, the frozen model answers alone.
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
                decision, had = self._decide(batch, unknown, agent)
                banned = np.full((len(batch), self.log.n_items), wanted is not None)
                banned[:, () if wanted is None else wanted] = False
                banned[:, excluded] = True
                for row, sessions in zip(
                    banned, had if exclude_seen or exclude_history else (), strict=False
                ):
                    row[np.concatenate(sessions if exclude_history else sessions[-1:])] = True
                top: Any = decision.best_of_few(k, banned)
                if top is None:
                    mask = self.model.tensor(banned)
                    scores = self._scores(decision, batch, agent).masked_fill_(mask, -torch.inf)
                    top = scores.topk(min(k, scores.shape[1]))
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
        """`user`, `rank`, `item` and `score` for the next session of `users`, or of everyone.
        `options` are those of `recommend_batch`."""
        import polars as pl  # slow to import, and only frames need it

        require(users is None or is_list(users), "users is a list of ids, such as ['U1', 'U2'].")
        # Every batch reads them.
        options = {name: list(x) if isinstance(x, Iterator) else x for name, x in options.items()}
        known = self._known
        with self._lock:
            everyone = (
                [*known.users, *known.journal.visits, *known.added] if users is None else users
            )
        ids = list(dict.fromkeys(spelled(user, known.users) for user in everyone))
        schema = {"user": pl.String, "rank": pl.Int32, "item": pl.String, "score": pl.Float32}
        frames = [pl.DataFrame(schema=schema)]
        for part in (ids[start : start + _BATCH_ROWS] for start in range(0, len(ids), _BATCH_ROWS)):
            answers = self.recommend_batch([Query(user, at=at) for user in part], k, **options)
            rows = [
                (user, rank, *pair)
                for user, answer in zip(part, answers, strict=True)
                for rank, pair in enumerate(answer, 1)
            ]
            frames.append(pl.DataFrame(rows, schema, orient="row"))
        return pl.concat(frames)

    @torch.inference_mode()
    def explain(
        self,
        user: Id | None = None,
        items: Sequence[Id] = (),
        *,
        item: Id,
        history: Sequence[Sequence[Id]] = (),
        at: datetime | None = None,
    ) -> dict[str, float]:
        """The parts of `item`'s score in `recommend`: the model's, and each signal's."""
        query, unknown = Query(user, items, history, at), list[str]()
        with self._lock:
            numbers = self._known.encode([item], []).tolist()
            decision = self._decide([query], unknown, True)[0]
            score = float(self._scores(decision, [query], True)[0, numbers].sum())
        require(
            bool(numbers) and score != -torch.inf,
            f"The item {item!r} is unknown here, and has no score: `observe` it first.",
        )
        parts = dict[str, float]()
        if self.agent is not None:
            parts = decision.replay.strategy.parts(*decision, numbers[0])
        self._warn(unknown, [query])
        return {"model": score - sum(parts.values()), **parts}

    def observe(self, user: Id, item: Id, time: datetime, session: Id | None = None) -> None:
        """Count an event at once, in the user's past and in what is read of everyone.

        Without `session`, an idle gap starts a new one. To everyone, an event that arrives out of
        order counts as of the latest time so far.
        """
        known, moment = self._known, microseconds(time)
        require(not (is_missing(user) or is_missing(item)), "An event needs a user and an item.")
        ids = spelled(user, known.users), spelled(item, known.items)
        require(all(ids), "An event needs a user and an item.")
        name = "" if is_missing(session) else spelled(session, ())
        require(
            not _HALF_CHARACTER.search("".join((*ids, name))),
            f"An id of the event {(*ids, name)!a} is not valid text, and could not be saved.",
        )
        with self._lock:
            # Made before the log gains an item, and before anything else changes.
            signals = self.model.derived(Signals, self.log) if self._reads_everyone else None
            visit = known.add(*ids, moment, name or None)
            if signals is not None:
                visit.keys.append(
                    signals.archive.append(visit.items[-1], known.now - 1, visit.keys)
                )

    def save(self, path: str | Path) -> None:
        """Write all that was observed as Parquet, for `load(observed=)` and `hgru update`."""
        with self._lock:
            self._known.journal.write(local_path(path).resolve())

    def add_sessions(self, user: Id, sessions: Sequence[Sequence[Id]]) -> None:
        """Append finished sessions with no times to a user's past alone. `save` leaves them out."""
        known, unknown = self._known, list[str]()
        encoded = known.encode_all(sessions, unknown)
        with self._lock:
            known.added.setdefault(spelled(user, known.users), []).extend(encoded)
        self._warn(unknown, [])

    def _decide(
        self, queries: list[Query], unknown: list[str], use_agent: bool
    ) -> tuple[Decision, list[list[np.ndarray]]]:
        """The decision, and each query's past sessions and then its current one."""
        known, pasts, sessions, times, trained = self._known, [], [], [], []
        for query in queries:
            user = None if is_missing(query.user) else spelled(query.user, known.users)
            at = None if query.at is None else microseconds(query.at)
            sessions.append(known.encode(query.items, unknown))
            own, counts, logged = known.past(user, sessions[-1], at)
            trained.append(min(known.trained(user), len(own)))
            own += [*known.added.get(user, ()), *known.encode_all(query.history, unknown)]
            pasts.append(self._past(user, own, [*counts, *range(len(counts), len(own))], logged))
            times.append(known.now if at is None else at)
        decision = decide(
            self.model, self.agent if use_agent else None, self.log, pasts, sessions, times, trained
        )
        return decision, [[*past.sessions, now] for past, now in zip(pasts, sessions, strict=True)]

    def _past(
        self, user: str | None, own: list[np.ndarray], counts: list[int], logged: int
    ) -> Past:
        """It starts from a stored state, if one follows the first `logged` sessions."""
        state = None
        if self._stored and logged and suffices(self.agent):
            state = self._stored.after(self._known.users[user or ""], logged)
        past = self._pasts.get(user, own, counts, 0 if state is None else logged)
        if state is not None and past.user_states is None:
            past.user_states = self.model.tensor(state)
        return past

    def _scores(self, decision: Decision, queries: list[Query], use_agent: bool) -> Tensor:
        """If the agent reads everyone, an item that was seen but has no score comes last."""
        scores, learnt = decision.scores(), self.model.n_items
        if use_agent and self._reads_everyone and learnt < scores.shape[1]:
            times = np.array(
                [self._known.now if one.at is None else microseconds(one.at) for one in queries]
            )
            seen = self.model.tensor(self._known.arrivals()[learnt:] < times[:, None])
            last = scores.nan_to_num(neginf=torch.inf).amin(1, True) - 1
            others = scores[:, learnt:]
            others.copy_(torch.where(seen & others.isneginf(), last, others))
        return scores

    def _warn(self, unknown: list[str], queries: list[Query]) -> None:
        if unknown:
            warnings.warn(UnknownItemsWarning(list(dict.fromkeys(unknown))), stacklevel=4)
        users = (
            query.user for query in queries if not (is_missing(query.user) or len(query.history))
        )
        if new := [spelled(user, ()) for user in users if not self.knows(user)]:  # type: ignore[arg-type]
            warnings.warn(UnknownUsersWarning(list(dict.fromkeys(new))), stacklevel=4)
