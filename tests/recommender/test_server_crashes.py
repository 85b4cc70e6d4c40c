"""A real server under load loses and doubles no acknowledged event, however it is killed."""

import itertools
import random
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from hgru_gym import Recommender
from hgru_gym.recommender import Event
from hgru_gym.recommender.store import EventStore
from tests.recommender.servers import Server, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::hgru_gym.recommender.UnknownUsersWarning")
USERS = [f"shopper-{number}" for number in range(40)]


class Load:
    """Clients that send events, alone or in lists, and ask for slates in between.

    An acknowledged event is never sent again, so nothing would repair its loss.
    """

    def __init__(self, server, items):
        self.server = server
        self.items = items
        self.numbers = itertools.count()
        self.acknowledged = []
        self.unanswered = []

    @contextmanager
    def running(self):
        stop = threading.Event()
        with ThreadPoolExecutor(8) as threads:
            clients = [threads.submit(self._send, stop) for _ in range(8)]
            try:
                before = len(self.acknowledged)
                wait_until(lambda: len(self.acknowledged) > before + 50)
                yield
            finally:
                stop.set()
                for client in clients:
                    client.result()

    def _send(self, stop):
        client = self.server.connect()
        while not stop.is_set():
            numbers = itertools.islice(self.numbers, random.choice([1, 1, 1, 4]))
            events = [
                {"user": random.choice(USERS), "item": random.choice(self.items), "id": f"e{n}"}
                for n in numbers
            ]
            try:
                assert client("/events", events) == {"stored": len(events), "skipped": 0}
            except ConnectionError:
                self.unanswered.append(events)
                return
            self.acknowledged += events
            with suppress(ConnectionError):
                client("/recommend", {"user": events[0]["user"]})


def stored_events(store):
    events = EventStore(store, create=False)
    rows = events.events()
    events.close()
    return rows


def ids(events):
    return Counter(event["id"] for event in events)


def test_a_killed_server_has_stored_what_it_acknowledged(boost_run, tmp_path):
    store = str(tmp_path / "events.sqlite")
    with Server(boost_run.path, store, tmp_path / "log") as server:
        load = Load(server, boost_run.log.item_ids)
        with load.running():
            server.kill()
    restarted = Recommender.load(boost_run.path, store=store)
    assert not any(restarted.observe_batch([Event(**event) for event in load.acknowledged]))
    unanswered = list(itertools.chain(*load.unanswered))
    restarted.observe_batch([Event(**event) for event in unanswered])
    assert Counter(row.id for row in stored_events(store)) == ids(load.acknowledged + unanswered)


@pytest.mark.slow
def test_two_workers_survive_ten_kills(boost_run, store, tmp_path):
    victims = ["worker"] * 7 + ["supervisor", "everything", "everything"]
    random.shuffle(victims)
    victims.append(victims.pop(victims.index("worker")))  # one worker lives through the last kill
    was_stored = Counter()
    with Server(boost_run.path, store, tmp_path / "log", workers=2) as server:
        load = Load(server, boost_run.log.item_ids)
        for victim in victims:
            with load.running():
                time.sleep(random.random() / 2)
                if victim == "worker":
                    server.kill_worker(random.choice(server.worker_ids()))
                    time.sleep(0.2)
                elif victim == "supervisor":
                    server.process.kill()
                    wait_until(lambda: not server.is_listening())  # its workers stop by themselves
                else:
                    server.kill()
            if victim != "worker":
                server.kill()
                server.start()
            server.wait_for_workers()
            while load.unanswered:
                events = load.unanswered.pop()
                counts = server.connect()("/events", events)
                assert sorted(counts.values()) == [0, len(events)]  # a list is stored whole or not
                was_stored[bool(counts["skipped"])] += 1
                load.acknowledged += events
        print(f"{len(load.acknowledged)} events. Unanswered requests, by stored: {was_stored}")
        assert was_stored.total() >= 10
        assert Counter(row.id for row in stored_events(store)) == ids(load.acknowledged)
        again = server.connect()("/events", load.acknowledged[-1000:])
        assert again["stored"] == 0

        # What the workers hold in memory must equal one clean reading of the store.
        fresh = Recommender.load(boost_run.path, store=store)
        with ThreadPoolExecutor(8) as threads:
            answers = threads.map(
                lambda user: server.connect()("/recommend", {"user": user}), USERS
            )
        for user, answer in zip(USERS, answers, strict=True):
            scores = [score for _, score in fresh.recommend(user)]
            assert [row["score"] for row in answer["items"]] == pytest.approx(scores, abs=1e-3)

        def slates_counted():
            return float(re.search(r"hgru_slates_total{.*} (\S+)", server.connect()("/metrics"))[1])

        assert len({slates_counted() for _ in range(20)}) == 1  # whichever worker answers
