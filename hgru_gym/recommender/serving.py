"""The `Recommender`, which answers requests and observes events."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.devices import full_precision, resolve_device
from hgru_gym._support.files import local_path
from hgru_gym._support.forks import call_with_polars
from hgru_gym.agents.stored import StoredAgent, served
from hgru_gym.data.log import Log
from hgru_gym.data.rules import EventRules, user_digest
from hgru_gym.errors import InputError, require
from hgru_gym.models.frozen import FrozenModel
from hgru_gym.recommender.agents import NamedAgents
from hgru_gym.recommender.events import KnownEvents
from hgru_gym.recommender.exports import export_events, import_events, read_item_changes
from hgru_gym.recommender.histories import Request, build_request
from hgru_gym.recommender.queries import (
    Event,
    Filters,
    Id,
    Query,
    UnknownItemsWarning,
    UnknownUsersWarning,
    current_time,
    is_list,
    microseconds,
    normalize_id,
    require_count,
    warn,
)
from hgru_gym.recommender.ranking import Answer, all_scores, best_answers, limits_of, select
from hgru_gym.recommender.states import NoAgent, SessionEncoder, load_states
from hgru_gym.recommender.store import EventStore
from hgru_gym.runs import Run
from hgru_gym.sessions import SessionBatch
from hgru_gym.signals.content import item_similarities

if TYPE_CHECKING:
    import polars as pl

_BATCH_ROWS, _BATCH_SCORES = 1024, 1 << 24


class Recommender:
    """Serves a run's agents, from the run's log and the events in a store.

    Threads can share one, and their calls take turns. Processes can share a store, and each call
    first reads what the others have written. It can be pickled.

    Attributes:
        log: The run's log, with the items that were added since.
        model: The frozen model that answers by default.
        agent: The agent that answers by default, or None if the run has none.

    Examples:
        ```python
        from hgru_gym import Recommender

        recommender = Recommender.load("runs/shop", store="events.sqlite")
        recommender.observe("user-1", "item-1")
        print(recommender.recommend("user-1"))  # [(id, score), ...]
        ```
    """

    def __init__(
        self,
        log: Log,
        model: FrozenModel,
        agent: Any,
        store: str | Path | None = None,
        run: Run | None = None,
    ) -> None:
        self.rules = (
            EventRules.of(run.data_settings, run.read_json("data.json")) if run else EventRules()
        )
        self.store = EventStore(store)
        self.known = KnownEvents(log, self.rules, self.store, bool(run and run.is_update))
        self.log = self.known.log
        self.model = model
        self.agent = agent
        self._run_name = run and run.path.name
        self._agents = NamedAgents(run, SessionEncoder(model))
        self._imported: Path | None = None

    @classmethod
    def load(
        cls,
        run: str | Path,
        device: str | torch.device = "auto",
        *,
        store: str | Path | None = None,
        at: datetime | None = None,
        observed: str | Path | None = None,
        agents: Mapping[str, Any] | None = None,
    ) -> "Recommender":
        """Load a run's recommender.

        Args:
            run: The run folder.
            device: A torch device, or `auto` for a GPU if there is one.
            store: A SQLite file, which is created if need be, or a PostgreSQL URL. Without one,
                events are kept in this process's memory.
            at: Drop the log's events from this time on.
            observed: A file that `save` wrote, whose events are added to the store.
            agents: More agents to serve by name, such as a `PolicyAgent`.

        Examples:
            ```python
            from hgru_gym import Recommender

            recommender = Recommender.load("runs/shop", "cpu", store="events.sqlite")
            ```
        """
        stored, device = Run(run), resolve_device(device)
        stored.require_finished()
        method, log = served(stored), stored.log
        if at is not None:
            earlier = log.times < microseconds(at)
            require(bool(earlier.any()), f"The log has no event before {at}: give a later time.")
            log = log.keep_events(earlier)
        model = stored.load_model(method.base, device)
        agent = StoredAgent.load(stored, method.policy, device) if method.policy else None
        self = cls(log, model, agent, store, stored)
        if at is None:
            self._agents.default.stored = load_states(stored, method.base)
        for name, own in (agents or {}).items():
            self._agents.loaded[name] = self._agents.find(own)
        if observed is not None:
            self._imported = local_path(observed).resolve()
            import_events(self.known, self._imported)
        self.known.catch_up()
        if self.known.position and agent and agent.strategy.signals:
            self.known.crowd.update(model)  # now, so that the first request does not wait
        return self

    def close(self) -> None:
        """Close the connection to the store. A later call opens a new one.

        Examples:
            ```python
            from contextlib import closing

            from hgru_gym import Recommender

            with closing(Recommender.load("runs/shop", store="events.sqlite")) as recommender:
                recommender.observe("user-1", "item-1")
            ```
        """
        self.store.close()

    @property
    def agents(self) -> list[str]:
        """The names that `recommend` takes as its `agent`.

        Examples:
            ```python
            from hgru_gym import Recommender

            recommender = Recommender.load("runs/shop")
            for name in recommender.agents:
                print(name, recommender.recommend("user-1", agent=name))
            ```
        """
        return self._agents.names()

    def visitor(self, user: Id | None, session: Id | None = None) -> str | None:
        """Return the id that a user's events are filed under, or None if they have no history.

        Examples:
            ```python
            from hgru_gym import Recommender

            recommender = Recommender.load("runs/shop")
            print(recommender.visitor("guest", session="17"))  # guest/17
            print(recommender.visitor("guest"))  # None
            ```
        """
        with self.store.lock:
            return self.known.visitor(user, session)

    def knows(self, user: Id) -> bool:
        """Return whether the user is in the log or has been observed, and was not forgotten.

        Examples:
            ```python
            from hgru_gym import Recommender

            recommender = Recommender.load("runs/shop")
            print(recommender.knows("ann"))  # False
            recommender.observe("ann", "item-1")
            print(recommender.knows("ann"))  # True
            ```
        """
        with self._turn():
            return build_request(self.known, Query(user), False, []).is_known

    def recommend(
        self,
        user: Id | None = None,
        items: Sequence[Id] | None = None,
        k: int = 5,
        *,
        agent: Any = True,
        **options: Any,
    ) -> Answer:
        """Return the `k` best next items as (id, score), best first.

        Args:
            user: None starts with no past. So does an unknown user, with a warning.
            items: The session so far. By default it is the user's open session, if they have one.
                An empty list asks for the first item of a new session.
            k: How many items to return, at most.
            agent: True for the run's own, False for the frozen model alone, or one of `agents`.
            options: The other fields of a `Query`, such as `at`, `exclude` and `categories`.

        Examples:
            ```python
            from hgru_gym import Recommender

            recommender = Recommender.load("runs/shop")
            for item, score in recommender.recommend("user-1", ["item-1"], k=3, exclude_seen=True):
                print(item, score)
            ```
        """
        return self.recommend_batch([Query(user, items, **options)], k, agent=agent)[0]

    def recommend_batch(
        self, queries: Iterable[Query], k: int = 5, *, agent: Any = True, **filters: Any
    ) -> list[Answer]:
        """Return `recommend`'s answer for each query, much faster than one at a time.

        `filters` are the fields of `Filters`. They apply to every query, beside its own.

        Examples:
            ```python
            from hgru_gym import Recommender
            from hgru_gym.recommender import Query

            recommender = Recommender.load("runs/shop")
            queries = [Query("user-1", ["item-1"]), Query("user-2")]
            first, second = recommender.recommend_batch(queries, k=3, exclude=["item-2"])
            ```
        """
        require_count("k", k)
        queries, shared = list(queries), filters and Filters(**filters)
        require(all(isinstance(one, Query) for one in queries), "Give each query as a `Query`.")
        answers, known = list[Answer](), self.known
        size = min(_BATCH_ROWS, _BATCH_SCORES // self.log.n_items + 1)
        for start in range(0, len(queries), size):
            batch = queries[start : start + size]
            with self._turn() as unknown:
                within = limits_of(known, shared, unknown) if shared else None
                acting, requests, sessions, action = self._decide(agent, batch, unknown)
                limits = [
                    limits_of(known, one.query, unknown, within, [*one.past, one.items])
                    for one in requests
                ]
                best = best_answers(known, acting.strategy, sessions, action, k, limits)
                slates = [
                    self._slate(request, answer)
                    for request, answer in zip(requests, best, strict=True)
                    if request.query.request_id is not None or request.slates is not None
                ]
                if slates:
                    self.store.add_slates(slates)
            answers += best
        return answers

    def recommend_frame(
        self,
        k: int = 10,
        users: Iterable[Id] | None = None,
        at: datetime | None = None,
        *,
        agent: Any = True,
        **filters: Any,
    ) -> "pl.DataFrame":
        """Return `user`, `rank`, `item` and `score` for the next session of `users`, or of all.

        Examples:
            ```python
            from hgru_gym import Recommender

            recommender = Recommender.load("runs/shop")
            print(recommender.recommend_frame(3, ["user-1", "user-2"], exclude_history=True))
            ```
        """
        import polars as pl  # slow to import, and only frames need it

        require(users is None or is_list(users), "users is a list of ids, such as ['U1', 'U2'].")
        filters = vars(Filters(**filters))  # this turns a generator into a list, for every batch
        known = self.known
        with self._turn():
            if users is None:
                users = filter(known.visitor, [*known.users, *self.store.users(), *known.added])
            ids = list(dict.fromkeys(normalize_id(user, known.users) for user in users))
        schema = {"user": pl.String, "rank": pl.Int32, "item": pl.String, "score": pl.Float32}
        # Lists, because `pl.concat` needs polars' thread pool and would hang in a forked child.
        columns: list[list] = [[], [], [], []]
        for start in range(0, len(ids), _BATCH_ROWS):
            queries = [Query(user, (), at=at) for user in ids[start : start + _BATCH_ROWS]]
            answers = self.recommend_batch(queries, k, agent=agent, **filters)
            for query, answer in zip(queries, answers, strict=True):
                columns[0] += [query.user] * len(answer)
                columns[1] += range(1, len(answer) + 1)
                columns[2] += [item for item, _ in answer]
                columns[3] += [score for _, score in answer]
        return pl.DataFrame(columns, schema, orient="col")

    def explain(
        self,
        user: Id | None = None,
        items: Sequence[Id] | None = None,
        *,
        item: Id,
        agent: Any = True,
        **options: Any,
    ) -> dict[str, float]:
        """Return the parts of `item`'s score in `recommend`: the model's, and each signal's.

        Examples:
            ```python
            from hgru_gym import Recommender

            recommender = Recommender.load("runs/shop")
            parts = recommender.explain("user-1", ["item-1"], item="item-2")
            print(parts["model"], sum(parts.values()))  # the sum is the item's score
            ```
        """
        with self._turn() as unknown:
            index, query = self._index_of(item), Query(user, items, **options)
            acting, _, sessions, action = self._decide(agent, [query], unknown)
            score = all_scores(self.known, acting.strategy, sessions, action).item(0, index)
            require(score > -np.inf, f"The item {item!r} is unknown here, and has no score.")
            if isinstance(acting, StoredAgent):
                parts = acting.explain(sessions, index)
            else:
                parts = (
                    {} if acting is NoAgent else acting.strategy.explain(sessions, action, index)
                )
        return {"model": score - sum(parts.values()), **parts}

    def similar_items(self, item: Id, k: int = 10, **filters: Any) -> Answer:
        """Return the `k` items that are most like `item` as (id, similarity), never itself.

        The similarity comes from the catalogue and from the model's embeddings. `filters` are
        `exclude`, `among`, `categories` and `max_per_category`, as in `recommend`.

        Examples:
            ```python
            from hgru_gym import Recommender

            print(Recommender.load("runs/shop").similar_items("item-1", k=3))
            ```
        """
        require_count("k", k)
        with self._turn() as unknown:
            scores = item_similarities(self.model, self.log, self._index_of(item))
            return select(self.log, scores, k, limits_of(self.known, Filters(**filters), unknown))

    def observe(
        self,
        user: Id | None,
        item: Id,
        time: datetime | None = None,
        session: Id | None = None,
        *,
        type: Id | None = None,
        value: float | None = None,
        id: Id | None = None,
    ) -> bool:
        """Store an event, which counts at once. Return False if it is a retry, or was forgotten.

        Args:
            user: The user, who may be new. None, or an id such as `guest`, is a guest.
            item: The item, which may be new.
            time: When it happened, in UTC if it has no zone. The default is now.
            session: The session's id. Without one, the run's idle gap starts a new session.
            type: What happened, such as `view` or `buy`.
            value: What the event was worth, such as a price.
            id: Identifies the event among those of its user and item, so that a retry counts once.
                Without one, an event that equals a stored one in every field is a retry.

        Examples:
            ```python
            from hgru_gym import Recommender

            recommender = Recommender.load("runs/shop")
            print(recommender.observe("user-1", "item-1", type="buy", id="order-7"))  # True
            print(recommender.observe("user-1", "item-1", type="buy", id="order-7"))  # False
            ```
        """
        return self.observe_batch([Event(user, item, time, session, type, value, id)])[0]

    def observe_batch(self, events: Iterable[Event]) -> list[bool]:
        """Store events as `observe` does, in one transaction. If one is refused, none is stored.

        Examples:
            ```python
            from hgru_gym import Recommender
            from hgru_gym.recommender import Event

            recommender = Recommender.load("runs/shop")
            recommender.observe_batch([Event("user-1", "item-1"), Event("user-2", "item-3")])
            ```
        """
        with self.store.lock:
            repeats = Counter[Any]()
            return self.known.write([self.known.as_row(event, repeats) for event in events])

    def update_items(self, items: Any) -> None:
        """Add items, or change their details, such as whether they are `available`.

        `items` is a catalogue as `hgru run --items` reads one, or a list of its rows as dicts. A
        detail that it lacks stays as it is.

        Examples:
            ```python
            from hgru_gym import Recommender

            recommender = Recommender.load("runs/shop")
            recommender.update_items([{"item": "teapot", "name": "Red teapot"}])
            recommender.update_items([{"item": "item-1", "available": False}])
            ```
        """
        if isinstance(items, Sized) and not len(items):
            return
        rows = call_with_polars(read_item_changes, items, self.rules)
        with self._turn():
            for row in rows:
                row["item"] = self.known.clean_id("item", row["item"])
            # A change that the log refuses would otherwise stop every reader of the store.
            replace(self.log, item_ids=list(self.log.item_ids)).update_items(rows)
            self.store.change_items(rows)
            self.known.catch_up()

    def forget(self, user: Id) -> None:
        """Delete a user's stored events and slates, and keep them out of answers and updates.

        Examples:
            ```python
            from hgru_gym import Recommender

            recommender = Recommender.load("runs/shop")
            recommender.forget("user-1")
            print(recommender.knows("user-1"))  # False
            ```
        """
        with self.store.lock:
            name = self.known.clean_id("user", user)
            if name is None or self.rules.is_guest(name):
                raise InputError(f"The id {user!r} is a guest's: give 'guest/SESSION' for a visit.")
            self.store.forget(user_digest(name), name)
            self.known.catch_up()

    def save(self, path: str | Path) -> None:
        """Write the stored events that the run lacks as Parquet, for `load(observed=)`.

        Examples:
            ```python
            from hgru_gym import Recommender

            recommender = Recommender.load("runs/shop")
            recommender.observe("user-1", "item-1")
            recommender.save("observed.parquet")
            recommender = Recommender.load("runs/shop", observed="observed.parquet")
            ```
        """
        path = local_path(path).resolve()
        with self._turn():
            export_events(self.known, path, path == self._imported)

    def add_sessions(self, user: Id, sessions: Sequence[Sequence[Id]]) -> None:
        """Append finished sessions with no times to a user's past, in this process alone.

        Examples:
            ```python
            from hgru_gym import Recommender

            recommender = Recommender.load("runs/shop")
            recommender.add_sessions("ann", [["item-1", "item-2"], ["item-3"]])
            print(recommender.recommend("ann"))
            ```
        """
        known = self.known
        with self._turn() as unknown:
            if (name := known.visitor(user)) is None:
                raise InputError(f"The user {user!r} is a guest or was forgotten, and has no past.")
            known.added.setdefault(name, []).extend(known.encode_all(sessions, unknown))

    @contextmanager
    def _turn(self) -> Iterator[list[str]]:
        """Take the lock and read what is new in the store. Yields a list for unknown items' ids."""
        unknown = list[str]()
        with self.store.lock, torch.inference_mode(), full_precision():
            self.known.catch_up()
            yield unknown
        if unknown:
            warn(UnknownItemsWarning(list(dict.fromkeys(unknown))))

    def _index_of(self, item: Id) -> int:
        indices = self.known.encode([item], []).tolist()
        require(bool(indices), f"The item {item!r} is unknown here: add it with `update_items`.")
        return indices[0]

    def _decide(
        self, choice: Any, queries: list[Query], unknown: list[str]
    ) -> tuple[Any, list[Request], SessionBatch, Tensor]:
        """Return the chosen agent, and the queries' requests, sessions and actions."""
        encoder, agent = self._agents.default, (choice and self.agent) or NoAgent
        if choice not in (True, False, None):
            encoder, agent = self._agents.find(choice)
        requests = [build_request(self.known, one, agent.env.simulated, unknown) for one in queries]
        if strangers := [
            one.user
            for one in requests
            if one.user and not (one.is_known or len(one.query.history) or one.query.session)
        ]:
            warn(UnknownUsersWarning(list(dict.fromkeys(strangers))))
        if agent.strategy.signals:
            self.known.crowd.update(encoder.model)
        return agent, requests, *encoder.decide(agent, self.log, requests)

    def _slate(self, request: Request, answer: Answer) -> tuple:
        """Return an answer as a row for `EventStore.add_slates`."""
        query = request.query
        # A slate is never earlier than the event before it, whatever the sender's clock says.
        now = max(current_time(), request.visit.end if request.visit else 0)
        return (
            query.request_id,
            request.user,
            self.known.clean_id("session", query.session),
            now if query.at is None else microseconds(query.at),
            json.dumps([item for item, _ in answer]),
            query.arm,
            query.experiment,
            self._run_name,
        )
