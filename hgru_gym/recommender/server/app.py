"""The HTTP interface of `hgru serve`: its bodies, routes, access checks and metrics."""

import asyncio
import gc
import hmac
import ipaddress
import multiprocessing
import os
import signal
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Annotated, Any

import prometheus_client as prometheus
from fastapi import Body, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client.multiprocess import MultiProcessCollector
from pydantic import BaseModel, BeforeValidator, Field, StrictFloat, StrictInt
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hgru_gym.errors import InputError
from hgru_gym.recommender import Event
from hgru_gym.recommender.database import StoreError
from hgru_gym.recommender.server.worker import ServerSettings, Worker, logger

MAX_BODY_BYTES = 1 << 20
MAX_LIST = 1000
_POLL_SECONDS = 1
_RETRY_SECONDS = 10  # after a run has failed to load
_OPEN_PATHS = ("/health", "/docs", "/openapi.json")

_SECONDS = prometheus.Histogram(
    "hgru_request_seconds",
    "The time that a worker took to answer a request.",
    ["route", "status"],
    buckets=[0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5],
)
_EVENTS = prometheus.Counter("hgru_events", "Events that were acknowledged.", ["outcome"])
_SLATES = prometheus.Counter("hgru_slates", "Slates that were served.", ["arm"])

Id = str | StrictInt | StrictFloat
Count = Annotated[StrictInt, Field(ge=1, le=MAX_LIST)]
Session = Annotated[list[Id], Field(max_length=MAX_LIST)]


class _Body(BaseModel, extra="forbid", allow_inf_nan=False, str_max_length=256):
    """A request's body, which refuses unknown fields."""


class EventBody(_Body):
    """The arguments of `Recommender.observe`. `time` defaults to now."""

    user: Id | None = None
    item: Id
    time: datetime | None = None
    session: Id | None = None
    type: str | None = None
    value: StrictFloat | None = None
    id: Id | None = None


class _FiltersBody(_Body):
    exclude: list[Id] = []
    among: list[Id] | None = None
    categories: list[Id] | None = None
    max_per_category: Count | None = None


class RecommendBody(_FiltersBody):
    """The arguments of `Recommender.recommend`."""

    user: Id | None = None
    session: Id | None = None
    items: Session | None = None
    k: Count = 5
    history: list[Session] = Field([], max_length=100)
    at: datetime | None = None
    agent: bool | str = True
    exclude_seen: bool = False
    exclude_history: bool = False


class SimilarBody(_FiltersBody):
    """The arguments of `Recommender.similar_items`."""

    item: Id
    k: Count = 10


class ScoredItem(BaseModel):
    """An item of an answer. Compare scores only within one answer."""

    item: str
    score: float


class Ranking(BaseModel):
    """Items, best first."""

    items: list[
        Annotated[ScoredItem, BeforeValidator(lambda pair: {"item": pair[0], "score": pair[1]})]
    ]


class RecordedSlate(Ranking):
    """A ranking that was recorded in the store. It has an `arm` if it is part of an A/B test."""

    request_id: str
    arm: str | None = None


_ONE_OR_MANY = BeforeValidator(lambda body: body if isinstance(body, list) else [body])


def _add_routes(app: FastAPI, worker: Worker) -> None:
    """Add the routes. They are coroutines, so that they run in the event loop's thread."""

    @app.post("/events")
    async def observe(
        events: Annotated[list[EventBody], Body(max_length=MAX_LIST), _ONE_OR_MANY],
    ) -> dict[str, int]:
        """Store an event, or a list of them. The answer comes only once they are on disk."""
        is_new = await worker.observe([Event(**vars(event)) for event in events])
        counts = {"stored": is_new.count(True), "skipped": is_new.count(False)}
        for outcome, count in counts.items():
            _EVENTS.labels(outcome).inc(count)
        return counts

    @app.post("/recommend", response_model=RecordedSlate, response_model_exclude_none=True)
    async def recommend(body: RecommendBody) -> dict[str, Any]:
        """Return the best next items, and record them as a slate that was shown."""
        answer = await worker.recommend(**vars(body))
        _SLATES.labels(answer.get("arm", "")).inc()
        return answer

    @app.post("/similar", response_model=Ranking)
    async def similar(body: SimilarBody) -> dict[str, Any]:
        """Return the items that are most like one item."""
        return {"items": worker.recommender.similar_items(**vars(body))}

    @app.post("/items")
    async def update_items(
        items: Annotated[list[dict], Body(max_length=MAX_LIST), _ONE_OR_MANY],
    ) -> dict[str, int]:
        """Add or change an item, or a list of them. Each has an `item`, and any attributes."""
        worker.recommender.update_items(items)
        return {"stored": len(items)}

    @app.get("/users/{user:path}")
    async def describe_user(user: str) -> dict[str, Any]:
        """Return whether a user is known, and their arm in the running A/B test."""
        return {"user": user, "known": worker.recommender.knows(user), "arm": worker.arm(user)}

    @app.delete("/users/{user:path}", status_code=204)
    async def forget(user: str) -> None:
        """Delete a user's events and slates, and keep the user out of later updates."""
        worker.recommender.forget(user)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        """Check the store. Return the run in service, and whether a newer one failed to load."""
        worker.recommender.store.head()
        return {"status": "ok", "run": worker.run.name, "stale": worker.is_stale}

    @app.get("/metrics")
    async def metrics() -> Response:
        """Return Prometheus metrics, summed over the workers."""
        registry = prometheus.REGISTRY
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            registry = prometheus.CollectorRegistry()
            MultiProcessCollector(registry)
        return Response(
            prometheus.generate_latest(registry), media_type=prometheus.CONTENT_TYPE_LATEST
        )


def is_loopback(host: str | None) -> bool:
    """Return whether `host` is `localhost` or a loopback address. No name is looked up."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Gate:
    """ASGI middleware that refuses requests which must not reach a route, and times them all."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app = app
        self.token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start = time.perf_counter()

        async def send_and_time(message: Message) -> None:
            if "status" in message:
                route = getattr(scope.get("route"), "path_format", "other")
                _SECONDS.labels(route, message["status"]).observe(time.perf_counter() - start)
            await send(message)

        await (self._refusal(Request(scope)) or self.app)(scope, receive, send_and_time)

    def _refusal(self, request: Request) -> Response | None:
        headers = request.headers
        if self.token:
            given = headers.get("authorization", "").partition(" ")[2].encode("latin-1")
            is_open = request.scope["path"] in _OPEN_PATHS
            if not (is_open or hmac.compare_digest(given, self.token.encode())):
                message = "Send the server's token, in the header `Authorization: Bearer TOKEN`."
                return _error(401, message, {"WWW-Authenticate": "Bearer"})
        elif not is_loopback(request.url.hostname):
            # Otherwise a web page could reach the server by pointing its own name at 127.0.0.1.
            return _error(403, "A server with no token answers only as localhost: give it one.")
        if request.scope["query_string"]:
            return _error(400, "No route takes query parameters: send a JSON body.")
        if request.method == "POST" and "json" not in headers.get("content-type", ""):
            return _error(415, "Send JSON, with the header `Content-Type: application/json`.")
        return None


def create_app(settings: ServerSettings) -> FastAPI:
    """Load the run, open the store, and return the application of one worker."""
    worker = Worker(settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Worker]]:
        watcher = asyncio.create_task(_watch(worker))
        gc.freeze()  # a collection that visited all of torch's objects would stall every request
        yield {"worker": worker}
        gc.unfreeze()
        watcher.cancel()
        worker.recommender.close()

    app = FastAPI(
        title="hgru serve",
        lifespan=lifespan,
        max_body_size=MAX_BODY_BYTES,
        redoc_url=None,
        # `Gate` checks the token. This only lets the docs page ask for it.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if settings.token else [],
        exception_handlers={
            InputError: _on_bad_input,
            RequestValidationError: _on_invalid_body,
            StoreError: _on_store_failure,
        },
    )
    _add_routes(app, worker)
    app.add_middleware(Gate, token=settings.token)
    return app


async def _watch(worker: Worker) -> None:
    """Take each new run. If the supervisor is killed, stop, so that a new one can have the port."""
    supervisor = multiprocessing.parent_process()
    while not supervisor or supervisor.is_alive():
        await worker.refresh()
        await asyncio.sleep(_RETRY_SECONDS if worker.is_stale else _POLL_SECONDS)
    signal.raise_signal(signal.SIGTERM)


def _error(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    # A message may quote an id that is not valid Unicode.
    return JSONResponse({"detail": message.encode(errors="replace").decode()}, status, headers)


async def _on_bad_input(_: Request, error: InputError) -> Response:
    return _error(400, str(error))


async def _on_invalid_body(_: Request, error: RequestValidationError) -> Response:
    problems = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors()[:5])
    return _error(422, "; ".join(problems))


async def _on_store_failure(_: Request, error: StoreError) -> Response:
    logger.error("The event store failed: %s", error)
    return _error(503, "The event store failed: send the request again, with the same ids.")
