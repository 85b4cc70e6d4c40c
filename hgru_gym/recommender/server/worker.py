"""One server process's recommender: it batches concurrent calls, and takes new runs."""

import asyncio
import gc
import logging
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from prometheus_client import Summary

from hgru_gym._support.files import local_path
from hgru_gym.errors import require, require_choice
from hgru_gym.recommender import Event, Query, Recommender
from hgru_gym.recommender.database import StoreError
from hgru_gym.recommender.server.abtest import Experiment, arm_shares

NEUTRAL = "neutral"  # the arm in which the frozen model answers alone
# A request takes several turns of the event loop to get from its socket to a batch. Running a batch
# on every turn would keep those of different turns apart for good. An idle turn takes microseconds.
_PIPELINE_TURNS = 4
_FULL_BATCH = 256
logger = logging.getLogger("uvicorn.error")  # uvicorn's log of everything but requests
_BATCH_SIZE = Summary("hgru_batch_size", "The requests that shared a transaction or a model pass.")


@dataclass(frozen=True)
class ServerSettings:
    """What a worker serves. The fields are the flags of `hgru serve`."""

    run: str
    store: str
    device: str = "auto"
    arms: list[str] | None = None
    shares: list[float] | None = None
    experiment: str | None = None
    token: str | None = None


class Batcher:
    """Gathers concurrent calls into one call of `function`.

    No timer is involved. Batches form by themselves under load, from the requests that came in
    while the last batch ran.

    Args:
        function: Takes a list of items and the options that they share, and returns a result for
            each item. If it raises, it must have had no effect.
    """

    def __init__(self, function: Callable[..., list]) -> None:
        self._function = function
        self._waiting: dict[tuple, dict[asyncio.Future, Any]] = {}

    async def __call__(self, item: Any, *options: Any) -> Any:
        """Return the result for `item`, which is batched with others of the same `options`."""
        loop = asyncio.get_running_loop()
        if options not in self._waiting:
            self._waiting[options] = {}
            loop.call_soon(self._gather, options)
        future = loop.create_future()
        self._waiting[options][future] = item
        return await future

    def _gather(self, options: tuple, size: int = 0, idle_turns: int = 0) -> None:
        """Run a batch once it has stopped growing."""
        batch = self._waiting[options]
        idle_turns = idle_turns + 1 if len(batch) == size else 0
        if idle_turns < _PIPELINE_TURNS and len(batch) < _FULL_BATCH:
            asyncio.get_running_loop().call_soon(self._gather, options, len(batch), idle_turns)
        else:
            self._run(self._waiting.pop(options), options)

    def _run(self, batch: dict[asyncio.Future, Any], options: tuple) -> None:
        batch = {future: item for future, item in batch.items() if not future.cancelled()}
        _BATCH_SIZE.observe(len(batch))
        try:
            results = self._function(list(batch.values()), *options)
        except Exception as error:
            for future, item in batch.items():
                if len(batch) == 1 or isinstance(error, StoreError):
                    future.set_exception(error)
                else:  # one bad request must not fail the others
                    self._run({future: item}, options)
        else:
            for future, result in zip(batch, results, strict=True):
                future.set_result(result)


class Worker:
    """Holds the recommender in service. Call it only from the event loop's thread.

    Attributes:
        recommender: That of the latest run that could be loaded.
        run: That run's folder.
        is_stale: Whether the path now leads to something else, which failed to load.
    """

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        agents = settings.arms or []
        require(
            len(agents) > 1 or not settings.experiment, "--experiment needs two --arms or more."
        )
        shares = arm_shares(agents, settings.shares)
        self._agents = dict(zip(shares, agents, strict=True))
        self.run, self._written = self._current_version()
        self.recommender = self._load(self.run)
        self.is_stale = False
        self.experiment = None
        if len(agents) > 1:
            name = settings.experiment or "-vs-".join(agents)
            self.experiment = Experiment(name, shares, self.recommender.rules.idle_gap)
        self._observe = Batcher(self._observe_batch)
        self._recommend = Batcher(self._recommend_batch)

    async def observe(self, events: list[Event]) -> list[bool]:
        """Store all of the events or none, and return whether each was new."""
        if len(events) != 1:
            return self.recommender.observe_batch(events)
        # Its time is set now, or it would pass for a retry of an equal event in the same batch.
        [event] = events
        return [await self._observe(event._replace(time=event.time or datetime.now(UTC)))]

    async def recommend(self, k: int, agent: bool | str, **query: Any) -> dict[str, Any]:
        """Return a recorded slate's `request_id`, `items` and, within an A/B test, `arm`."""
        answer: dict[str, Any] = {"request_id": uuid.uuid4().hex}
        if agent is True and self.settings.arms:
            agent = self.settings.arms[0]
            if self.experiment and (arm := self.arm(query["user"], query["session"])):
                agent = self._agents[arm]
                answer["arm"] = arm
                query["experiment"] = self.experiment.to_json()
        answer["items"] = await self._recommend(Query(**query, **answer), k, agent)
        return answer

    def arm(self, user: Any, session: Any = None) -> str | None:
        """Return a visitor's arm, or None if there is no test or they cannot be followed."""
        visitor = self.recommender.visitor(user, session)
        return self.experiment.arm(visitor) if self.experiment and visitor else None

    async def refresh(self) -> None:
        """Load the run again if it has changed, or if a recent visitor was forgotten.

        The new recommender is loaded in a thread, while the old one keeps answering.
        """
        try:
            run, written = self._current_version()
            is_due = self.is_stale or self.recommender.known.needs_recount
            if written == self._written and not is_due:
                return
            recommender = await asyncio.to_thread(self._load, run)
        except Exception as error:
            logger.error("Still serving %s, as the new run cannot be loaded: %s", self.run, error)
            self.is_stale = True
            return
        self.recommender.close()
        self.recommender = recommender
        self.run = run
        self._written = written
        self.is_stale = False
        gc.unfreeze()  # frees the old run, and then exempts the new one from collections
        gc.collect()
        gc.freeze()
        logger.info("Now serving %s", self.run)

    def _current_version(self) -> tuple[Path, dict[Path, int]]:
        """Return the folder that the path leads to now, and when its weights were written."""
        folder = local_path(self.settings.run).resolve()
        files = (*folder.glob("models/*.safetensors"), *folder.glob("agents/*.safetensors"))
        return folder, {file: file.stat().st_mtime_ns for file in files}

    def _load(self, run: Path) -> Recommender:
        """Return a run's recommender after each agent's first call, which builds its indexes."""
        recommender = Recommender.load(run, self.settings.device, store=self.settings.store)
        for agent in self._agents.values():
            require_choice("arm", agent, [*recommender.agents, NEUTRAL])
            recommender.recommend(agent=agent != NEUTRAL and agent)
        recommender.recommend()
        recommender.known.recounts = False  # `refresh` does that, without blocking requests
        return recommender

    def _observe_batch(self, events: list[Event]) -> list[bool]:
        # These came in separate requests, so two equal events are a retry and not a true repeat.
        distinct = list(dict.fromkeys(events))
        is_new = dict(zip(distinct, self.recommender.observe_batch(distinct), strict=True))
        return [is_new.pop(event, False) for event in events]

    def _recommend_batch(self, queries: list[Query], k: int, agent: bool | str) -> list:
        return self.recommender.recommend_batch(queries, k, agent=agent != NEUTRAL and agent)
