"""The HTTP interface, within this process. Nothing here opens a socket."""

import asyncio
import os
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import pytest
import uvicorn
from fastapi.testclient import TestClient

from hgru_gym import Recommender
from hgru_gym.recommender.database import StoreError
from hgru_gym.recommender.server import app as server
from hgru_gym.recommender.server.worker import ServerSettings
from hgru_gym.recommender.store import EventStore
from lightning_modules.cli import main
from tests.recommender.servers import wait_until
from tests.recommender.test_store import stored_slates

pytestmark = [
    pytest.mark.filterwarnings("ignore::hgru_gym.recommender.UnknownUsersWarning"),
    pytest.mark.filterwarnings("ignore::hgru_gym.recommender.UnknownItemsWarning"),
]
JSON = {"Content-Type": "application/json"}


@pytest.fixture
def start(boost_run, store):
    """Starts a worker on the test's store, and returns its client."""
    with ExitStack() as stack:

        def start(run=boost_run.path, **settings):
            app = server.create_app(ServerSettings(str(run), store, "cpu", **settings))
            return stack.enter_context(TestClient(app, "http://localhost"))

        yield start


def items(client, path="/recommend", **body):
    response = client.post(path, json=body)
    assert response.status_code == 200, response.text
    return [row["item"] for row in response.json()["items"]]


def events(store):
    return EventStore(store).events()


def at_once(client, *requests):
    """Return the responses to requests that arrive together, but not in one turn of the loop."""

    async def with_state(scope, receive, send):
        await client.app(scope | {"state": client.app_state}, receive, send)

    async def send():
        transport = httpx2.ASGITransport(with_state)
        async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as session:
            tasks = []
            for path, body in requests:
                tasks.append(asyncio.create_task(session.post(path, json=body)))
                await asyncio.sleep(0)
            return await asyncio.gather(*tasks)

    return client.portal.call(send)


def test_an_answer_is_the_recommenders_and_is_recorded(start, boost_run, store):
    client = start()
    plain = Recommender.load(boost_run.path)
    for body in (
        {},
        {"user": "user-3", "items": ["item-1"], "k": 3, "exclude": ["item-2"]},
        {"user": "user-3", "items": ["item-1"], "agent": False, "exclude_history": True},
        {"history": [["item-4", "item-5"]], "among": ["item-1", "item-2"]},
    ):
        answer = client.post("/recommend", json=body).json()
        expected = [{"item": item, "score": score} for item, score in plain.recommend(**body)]
        slate = stored_slates(store)[-1]
        assert answer == {"request_id": slate.request_id, "items": expected}
        assert slate.items == [row["item"] for row in expected]
    similar = [item for item, _ in plain.similar_items("item-1", 4)]
    assert items(client, "/similar", item="item-1", k=4) == similar


def test_workers_agree_and_a_restart_loses_nothing(start, store):
    first, second = start(), start()
    before = items(second, user="ann")
    event = {"user": "ann", "item": "item-1", "type": "buy", "value": 2.5, "id": "order-1"}
    assert first.post("/events", json=event).json() == {"stored": 1, "skipped": 0}
    retried = second.post("/events", json=[event, {"user": "ann", "item": "item-2"}])
    assert retried.json() == {"stored": 1, "skipped": 1}
    assert [(row.type, row.value) for row in events(store)] == [("buy", 2.5), (None, None)]
    after = items(first, user="ann", items=["item-1", "item-2"])
    assert before != after
    assert [items(client, user="ann") for client in (first, second, start())] == [after] * 3


def test_item_changes_and_forgetting_reach_other_workers(start, store):
    first, second = start(), start()
    best = items(second)
    assert first.post("/items", json={"item": best[0], "available": False}).status_code == 200
    assert items(second, k=4) == best[1:]
    first.post("/events", json={"user": "a/b c", "item": "item-1"})
    assert second.get("/users/a/b c").json() == {"user": "a/b c", "known": True, "arm": None}
    assert second.delete("/users/a/b c").status_code == 204
    assert not first.get("/users/a/b c").json()["known"]
    assert first.post("/events", json={"user": "a/b c", "item": "item-1"}).json()["stored"] == 0
    assert events(store) == []


def test_a_forgotten_visitor_leaves_the_signals_while_requests_go_on(start, monkeypatch):
    monkeypatch.setattr(server, "_POLL_SECONDS", 0.01)
    client = start()
    worker, load, may_load = client.app_state["worker"], Recommender.load, threading.Event()
    before = items(client, k=999)
    client.post("/events", json={"user": "ann", "item": "secret"})
    assert "secret" in items(client, k=999)
    monkeypatch.setattr(Recommender, "load", lambda *x, **y: may_load.wait(60) and load(*x, **y))
    old = worker.recommender
    client.delete("/users/ann")
    assert items(client, user="ann") == items(client) and worker.recommender is old
    may_load.set()
    wait_until(lambda: worker.recommender is not old)
    assert items(client, k=999) == before and not worker.recommender.known.needs_recount


def test_bad_requests_get_a_clear_error_and_store_nothing(start, store):
    client = start()
    good = '{"user": "u", "item": "item-1"}'
    for path, content, status, cause in (
        ("/recommend", '{"usr": "u"}', 422, "usr"),
        ("/recommend?k=3", "{}", 400, "query parameters"),
        ("/recommend", '{"k": 0}', 422, "k: "),
        ("/recommend", '{"k": 1001}', 422, "1000"),
        ("/recommend", '{"items": "item-1"}', 422, "list"),
        ("/recommend", '{"agent": "nobody"}', 400, "nobody"),
        ("/recommend", "{", 422, "JSON"),
        ("/similar", '{"item": "no-such"}', 400, "no-such"),
        ("/items", '{"available": true}', 400, "item"),
        ("/events", '{"user": "u"}', 422, "item"),
        ("/events", '{"item": "item-1", "price": 3}', 422, "price"),
        ("/events", '{"user": true, "item": "item-1"}', 422, "user"),
        ("/events", '{"user": "u", "item": "item-1", "value": NaN}', 422, "finite"),
        ("/events", '{"user": "u", "item": "item-1", "time": "today"}', 422, "time"),
        ("/events", '{"user": "u", "item": "\\ud800"}', 422, "unicode"),
        ("/events", f'{{"user": "u", "item": "{"x" * 257}"}}', 422, "256"),
        ("/events", f'[{good}, {{"user": "u", "item": "a\\nb"}}]', 400, "line break"),
        ("/events", f"[{','.join([good] * 1001)}]", 422, "1000"),
        ("/events", good + " " * server.MAX_BODY_BYTES, 413, "Too Large"),
        ("/events", iter([b" " * server.MAX_BODY_BYTES, good.encode()]), 413, "Too Large"),
    ):
        response = client.post(path, content=content, headers=JSON)
        assert response.status_code == status and cause in response.text, response.text
    assert client.post("/events", content=good).status_code == 415
    assert events(store) == stored_slates(store) == []


def test_concurrent_calls_share_a_batch_and_not_its_errors(start, store, monkeypatch):
    client = start()
    bodies = [{"user": f"user-{n}", "exclude": [f"item-{n}"]} for n in range(8)]
    alone = [items(client, **body) for body in bodies]
    sizes = []
    batch = Recommender.recommend_batch
    monkeypatch.setattr(
        Recommender,
        "recommend_batch",
        lambda self, queries, *k, **x: sizes.append(len(queries)) or batch(self, queries, *k, **x),
    )
    answers = at_once(client, *(("/recommend", body) for body in bodies))
    assert sizes == [8]
    assert [[row["item"] for row in answer.json()["items"]] for answer in answers] == alone

    event = {"user": "ann", "item": "item-1", "time": "2030-01-01T10:00:00Z"}
    retried = at_once(client, ("/events", event), ("/events", event))
    assert [response.json()["stored"] for response in retried] == [1, 0]
    mixed = at_once(client, *(("/events", event | {"item": x}) for x in ("a", "b\nc", "d")))
    assert [response.status_code for response in mixed] == [200, 400, 200]
    assert [row.item for row in events(store)] == ["item-1", "a", "d"]


def test_equal_events_with_no_time_or_id_are_no_retries_though_they_share_a_batch(start, store):
    event = {"user": "ann", "item": "item-1"}
    responses = at_once(start(), *(("/events", event | x) for x in ({}, {}, {"id": 1}, {"id": 1})))
    assert [response.json()["stored"] for response in responses] == [1, 1, 1, 0]
    assert len(events(store)) == 3


def test_an_event_that_cannot_be_stored_is_not_acknowledged(start, monkeypatch):
    client = start()

    def fail(*_):
        raise StoreError("disk full")

    monkeypatch.setattr(EventStore, "add_events", fail)
    monkeypatch.setattr(EventStore, "head", fail)
    assert client.post("/events", json={"user": "ann", "item": "item-1"}).status_code == 503
    assert client.get("/health").status_code == 503


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
def test_a_lost_connection_costs_one_request(start, store):
    client = start()
    event = {"user": "ann", "item": "item-1", "id": 1}
    EventStore(store).query(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
        "WHERE datname = current_database() AND pid <> pg_backend_pid()"
    )
    assert client.post("/events", json=event).status_code == 503
    assert client.post("/events", json=event).json()["stored"] == 1
    assert items(client, user="ann")


def test_a_token_guards_all_but_health_and_the_docs(start):
    client = start(token="s3cret")
    for header in ("", "Bearer wrong", "Bearer s3cret2", b"Bearer \xff"):
        for method, path in (("POST", "/events"), ("DELETE", "/users/ann"), ("GET", "/metrics")):
            assert (
                client.request(method, path, headers={"Authorization": header}).status_code == 401
            )
    headers = {"Authorization": "Bearer s3cret", "Host": "shop.example"}
    assert client.post("/recommend", json={}, headers=headers).status_code == 200
    assert client.get("/health").status_code == client.get("/docs").status_code == 200
    schema = client.get("/openapi.json").json()
    assert {"/events", "/recommend", "/similar", "/items"} < schema["paths"].keys()
    assert start().get("/users/ann", headers={"Host": "shop.example"}).status_code == 403


def test_metrics_count_by_route_and_hold_no_id(start):
    client = start()

    def count(name):
        lines = client.get("/metrics").text.splitlines()
        assert not any("private" in line for line in lines)
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    names = (
        'hgru_request_seconds_count{route="/users/{user}",status="200"}',
        'hgru_request_seconds_count{route="other",status="404"}',
        'hgru_events_total{outcome="stored"}',
    )
    before = list(map(count, names))
    client.get("/users/private")
    client.get("/private")
    client.post("/events", json={"user": "private", "item": "item-1"})
    assert list(map(count, names)) == [x + 1 for x in before]


def test_a_new_run_is_taken_without_dropping_a_request(
    start, boost_run, forward_run, store, tmp_path, monkeypatch
):
    monkeypatch.setattr(server, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(server, "_RETRY_SECONDS", 0.01)
    link = tmp_path / "current"
    link.symlink_to(boost_run.path)
    client = start(link)
    done = threading.Event()

    def point_at(folder):
        (tmp_path / "next").symlink_to(folder)
        (tmp_path / "next").replace(link)

    def shop():
        sent = 0
        while not done.wait(0.005):
            sent += client.post("/events", json={"user": "ann", "item": "item-1"}).json()["stored"]
            items(client, user="ann")
        return sent

    with ThreadPoolExecutor() as threads:
        shopping = threads.submit(shop)
        try:
            point_at(tmp_path / "missing")
            wait_until(lambda: client.get("/health").json()["stale"])
            point_at(shutil.copytree(forward_run.path, tmp_path / "tomorrow"))
            wait_until(lambda: client.get("/health").json()["run"] == "tomorrow")
        finally:
            done.set()
    assert shopping.result() == len(events(store)) > 0
    assert not client.get("/health").json()["stale"]
    expected = Recommender.load(forward_run.path, store=store).recommend("ann")
    assert items(client, user="ann") == [item for item, _ in expected]


def test_each_user_keeps_their_arm_and_gets_its_agent(start, boost_run, store):
    arms = {"arms": ["neutral", "agent"], "shares": [1, 3]}
    first, second = start(**arms), start(**arms)
    plain = Recommender.load(boost_run.path)
    expected = {
        arm: plain.recommend(None, ["item-1"], agent=arm == "agent") for arm in arms["arms"]
    }
    assert expected["agent"] != expected["neutral"]
    counts = Counter()
    for user in range(16):
        answer = first.post("/recommend", json={"user": user, "items": ["item-1"]}).json()
        assert answer["arm"] == second.get(f"/users/{user}").json()["arm"]
        assert [tuple(row.values()) for row in answer["items"]] == expected[answer["arm"]]
        counts[answer["arm"]] += 1
    assert len(counts) == 2
    # Anonymous visitors get the control. They, and a call that names its agent, are in no arm.
    assert items(first, items=["item-1"]) == [item for item, _ in expected["neutral"]]
    assert "arm" not in first.post("/recommend", json={"user": 1, "agent": "agent"}).json()
    assert Counter(row.arm for row in stored_slates(store)) == counts + Counter({None: 2})


@pytest.fixture
def serve(boost_run, store, monkeypatch):
    """Runs `hgru serve` up to where it would bind, and returns that address or None."""
    hosts = []
    monkeypatch.setattr(uvicorn, "run", lambda app, host, **_: hosts.append(host))
    monkeypatch.setattr("sys.setswitchinterval", lambda _: None)
    monkeypatch.setattr(os, "environ", os.environ | {"HGRU_GYM_TOKEN": ""})

    def serve(*flags):
        status = main(["serve", str(boost_run.path), "--store", store, *flags])
        assert status == (0 if hosts else 1)
        return hosts.pop() if hosts else None

    return serve


def test_only_loopback_is_served_without_a_token(serve, capsys):
    for host in ("0.0.0.0", "::", "", "192.0.2.1", "shop.example", "127.0.0.1.example"):
        assert serve("--host", host) is None
        assert "HGRU_GYM_TOKEN" in capsys.readouterr().err
    assert serve() == "127.0.0.1"
    assert serve("--host", "::1") == "::1"
    os.environ["HGRU_GYM_TOKEN"] = "s3cret"
    assert serve("--host", "0.0.0.0") == "0.0.0.0"


def test_wrong_flags_are_refused_before_anything_listens(serve, capsys):
    for flags, cause in (
        ("--arms agent long-trem", "choose one of agent"),
        ("--arms agent neutral --shares 1", "--shares"),
        ("--arms agent neutral --shares 1 0", "--shares"),
        ("--experiment spring", "--arms"),
        ("--workers 0", "--workers"),
        ("--store mysql://host/events", "SQLite file"),
    ):
        assert serve(*flags.split()) is None
        assert cause in capsys.readouterr().err
