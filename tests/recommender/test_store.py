"""The event store, and the files that are saved from it."""

import json
import pickle
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from types import SimpleNamespace

import polars as pl
import pytest

from hgru_gym import InputError, Recommender
from hgru_gym.data.rules import EventRules, user_digest
from hgru_gym.recommender import Event, Query
from hgru_gym.recommender.database import Database
from hgru_gym.recommender.exports import read_observed
from hgru_gym.recommender.queries import as_datetime
from hgru_gym.recommender.store import EventStore, StoredEvent
from tests.recommender.test_boost_serving import SESSION, recommender_of
from tests.recommender.test_observing import LATER

pytestmark = pytest.mark.filterwarnings("ignore::hgru_gym.recommender.UnknownUsersWarning")


def worker(store):
    plain = recommender_of()
    return Recommender(plain.log, plain.model, plain.agent, store)


def event_row(item, key):
    return StoredEvent(0, "u", item, 0, None, None, None, None, key)


def stored_slates(store):
    query = 'SELECT request_id, "user", arm, CAST(items AS TEXT) FROM hgru_slates ORDER BY position'
    return [
        SimpleNamespace(request_id=request_id, user=user, arm=arm, items=json.loads(items))
        for request_id, user, arm, items in EventStore(store).query(query)
    ]


def minutes(count):
    return LATER + timedelta(minutes=count)


def answers(recommender):
    return [recommender.recommend(user, k=99) for user in (None, "u1", "u3", "ann")]


def test_workers_agree_and_a_restart_loses_nothing(store):
    workers, alone = [worker(store), worker(store)], worker(None)
    for number in range(30):
        event = ("u1", "ann", "u3")[number % 3], f"i{number * 7 % 70}", minutes(number * 4)
        assert workers[number % 2].observe(*event) and alone.observe(*event)
        workers[number % 4 // 2].recommend("ann")
    for one in (workers[0], alone):
        one.update_items([{"item": "i0", "available": False}])
    wanted = answers(alone)
    assert wanted != answers(worker(None))
    for one in (*workers, worker(store), pickle.loads(pickle.dumps(workers[0]))):
        for ours, theirs in zip(answers(one), wanted, strict=True):
            assert dict(ours) == pytest.approx(dict(theirs), abs=0.02)


def test_a_reader_beside_many_writers_meets_each_event_once(store):
    with ThreadPoolExecutor(4) as threads:
        stores = list(threads.map(EventStore, [store] * 4))  # they create it at the same moment

        def write(own):
            for key in range(20):  # every writer sends the even keys
                name = f"{key}/{key % 2 and id(own)}"
                own.add_events([event_row(name, name.encode())])

        writers, read, position = [threads.submit(write, own) for own in stores[1:]], [], 0
        while not all(writer.done() for writer in writers) or position < stores[0].head()[0]:
            head = stores[0].head()[0]
            read += [row.item for row in stores[0].events(position, head)]
            position = head
    assert len(read) == len(set(read)) == 10 + 3 * 10


def test_a_write_that_fails_leaves_nothing_and_the_store_works_on(store):
    for own in (EventStore(store), EventStore()):
        good = event_row("i", b"1")
        with pytest.raises(own.driver.ProgrammingError):
            own.add_events([good, event_row(object(), b"2")])
        assert tuple(own.head()) == (0, 0) and own.add_events([good]) == [1]


def test_a_retry_counts_once_and_true_repeats_stay(store):
    first, second = worker(store), worker(store)
    assert first.observe("ann", "i1", LATER) and not second.observe("ann", "i1", LATER)
    assert first.observe("ann", "i2", id="a") and not second.observe("ann", "i2", id="a")
    lines = [Event("ann", item, LATER, id=key) for item, key in (("i2", "b"), ("i3", "b")) * 2]
    assert first.observe_batch(lines) == [True, True, False, False]
    for wanted in (True, False):
        assert second.observe_batch([Event("ann", "i4", LATER)] * 2) == [wanted] * 2
    assert read_observed(store).events["item"].to_list() == ["i1", "i2", "i2", "i3", "i4", "i4"]
    assert first.observe("ann", "i1", LATER, value=2.5)


def test_types_values_and_ids_reach_an_update_from_a_store_and_from_a_file(store, tmp_path):
    recommender = worker(store)
    recommender.observe("ann", 7, LATER, "s", type="buy", value=2.55, id="order-7-1")
    recommender.update_items([{"item": "i1", "name": "Mug"}])
    recommender.save(saved := tmp_path / "seen.parquet")
    for source in (store, saved):
        assert read_observed(source).events.rows() == [
            ("ann", "7", LATER, "s", "buy", 2.55, "order-7-1")
        ]
    assert read_observed(store).items == [{"item": "i1", "name": "Mug"}]


@pytest.mark.parametrize(
    "bad",
    [
        *({"item": item} for item in ("NULL", "(not set)", "a\nb", "a\0b", "x" * 1001)),
        *({"value": value} for value in ("2.55", float("inf"))),
        {"user": None},
        {"time": "today"},
    ],
    ids=lambda bad: ascii(bad)[:20],
)
def test_a_bad_event_is_refused_with_its_whole_batch(bad):
    recommender, good = worker(None), Event("ann", "i1", LATER)
    with pytest.raises(InputError):
        recommender.observe_batch([good, good._replace(**bad)])
    assert not recommender.knows("ann")


def test_slates_are_stored_with_their_requests(store):
    recommender = worker(store)
    queries = [Query("u1", request_id="r1", arm="a"), Query("guest", request_id="r2"), Query("u2")]
    shown = [[item for item, _ in answer] for answer in recommender.recommend_batch(queries)]
    assert [(x.request_id, x.user, x.arm, x.items) for x in stored_slates(store)] == [
        ("r1", "u1", "a", shown[0]),
        ("r2", None, None, shown[1]),
    ]


def test_a_forgotten_user_leaves_the_store_every_worker_and_saved_files(store, tmp_path):
    first, second, never = worker(store), worker(store), worker(None)
    for one in (first, never):
        one.observe("ann", "i2", LATER)
    first.observe("u3", "secret", minutes(1))
    assert "secret" in dict(second.recommend("u3", k=99, request_id="r"))
    first.save(saved := tmp_path / "seen.parquet")
    first.forget("u3")
    assert not second.observe("u3", "i5", minutes(2)) and not second.knows("u3")
    assert second.recommend("u3", k=99) == never.recommend(None, k=99)
    assert "u3" not in second.recommend_frame(1)["user"]
    assert not stored_slates(store)
    second.save(saved)
    for observed in map(read_observed, (store, saved)):
        assert observed.events["user"].to_list() == ["ann"]
        assert observed.forgotten == {user_digest("u3")}
    with pytest.raises(InputError, match="guest"):
        first.forget("guest")


def test_a_start_reads_only_the_latest_events_and_a_user_keeps_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr("hgru_gym.recommender.events.STARTUP_EVENTS", 10)
    monkeypatch.setattr("hgru_gym.recommender.events._STARTUP_ROUNDING", 4)
    first = worker(store := tmp_path / "events.sqlite")
    first.observe_batch(Event("ann", item, LATER) for item in SESSION)
    first.observe_batch(Event(f"new {n}", f"item {n}", LATER) for n in range(30))
    second = worker(store)
    assert second.recommend("ann") == second.recommend(None, SESSION)
    assert second.log.item_ids[60:] == [f"item {n}" for n in range(17, 30)]


def test_what_is_no_store_of_this_version_is_refused_and_left_alone(tmp_path):
    (text := tmp_path / "log.csv").write_text("user,item,time\n" * 99)
    with closing(sqlite3.connect(other := tmp_path / "other.db")) as connection:
        connection.execute("CREATE TABLE orders (id)")
    EventStore(newer := tmp_path / "newer.sqlite").query("UPDATE hgru_meta SET version = 2")
    before = text.read_bytes(), other.read_bytes()
    for source, cause in (
        (text, "not a database"),
        (other, "not an event store"),
        (newer, "schema version 2"),
        (tmp_path, "Cannot open"),
        ("mysql://127.0.0.1/shop", "SQLite file, or a URL"),
    ):
        with pytest.raises(InputError, match=cause):
            EventStore(source)
    with pytest.raises(InputError, match="no event store at"):
        EventStore(absent := tmp_path / "absent.sqlite", create=False)
    assert before == (text.read_bytes(), other.read_bytes()) and not absent.exists()
    assert read_observed(text) is read_observed(absent) is None


def test_a_url_names_its_database_and_no_message_shows_its_password(tmp_path):
    assert Database(f"sqlite:///{tmp_path}/a%20b").name == str(tmp_path.resolve() / "a b")
    for url in ("postgres://shop:p/a?s%zz@db:1/events", "postgresql+psycopg://shop@db:1/events"):
        assert Database(url).name == "postgresql://shop@db:1/events"
    with pytest.raises(InputError, match="port") as refusal:
        Database("postgresql://shop:secret/events")
    assert "secret" not in str(refusal.value)


def test_a_user_whom_the_run_has_forgotten_is_never_stored(tmp_path, monkeypatch):
    rules = EventRules(forgotten=frozenset([user_digest("ann")]))
    monkeypatch.setattr("hgru_gym.recommender.serving.EventRules", lambda: rules)
    for source in (None, tmp_path / "events.sqlite"):
        for one in (first := worker(source), pickle.loads(pickle.dumps(first))):
            assert not one.observe("ann", "i1", LATER) and not one.store.events()


def test_reading_a_store_that_this_process_writes_to_keeps_its_locks(tmp_path):
    recommender = worker(store := tmp_path / "events.sqlite")
    recommender.observe("ann", "i1", LATER)
    read_observed(store)
    with pytest.raises(InputError, match="is a database"):
        recommender.save(store)
    # A process that finds no lock deletes the write-ahead log as it leaves.
    count = f"import sqlite3; c = sqlite3.connect({str(store)!r}); "
    count += "print(*c.execute('SELECT count(*) FROM hgru_events').fetchone()); c.close()"
    subprocess.run([sys.executable, "-c", count], check=True)
    recommender.observe("ann", "i2", LATER)
    assert subprocess.check_output([sys.executable, "-c", count], text=True) == "2\n"


def test_recommenders_that_save_to_one_file_at_once_keep_each_others_events(tmp_path):
    workers, path = [worker(None) for _ in range(3)], tmp_path / "seen.parquet"
    for number, one in enumerate(workers):
        one.observe(f"new {number}", "i1", LATER)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda one: one.save(path), workers * 2))
    assert sorted(pl.read_parquet(path)["user"]) == ["new 0", "new 1", "new 2"]


def test_a_file_of_the_first_release_loads_and_sheds_what_the_run_has(boost_run, tmp_path):
    log, path = boost_run.log, tmp_path / "seen.parquet"
    late_clock = as_datetime(log.times[0]) + timedelta(seconds=1)
    rows = [(log.user_ids[0], log.item_ids[log.items[0]], late_clock, None)]
    rows += [("ann", "item-1", LATER, "s")] * 2 + [("ann", "two\nlines", LATER, None)]
    pl.DataFrame(rows, ["user", "item", "time", "session"], orient="row").write_parquet(path)
    plain = Recommender.load(boost_run.path)
    with pytest.raises(InputError, match="does not hold its events"):
        plain.save(path)
    with pytest.warns(UserWarning, match="Skipped 1 event.*line break"):
        for _ in range(2):
            loaded = Recommender.load(boost_run.path, store=tmp_path / "db", observed=path)
        loaded.save(path)
    assert pl.read_parquet(path).rows() == rows[1:3]
    plain.observe_batch(Event(*row) for row in rows[1:3])
    for user in ("ann", log.user_ids[0]):
        assert loaded.recommend(user) == plain.recommend(user)
