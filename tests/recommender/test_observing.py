"""Events that come after the log."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

from hgru_gym import InputError, Recommender
from hgru_gym.envs.rollouts import actor_policy, rollout
from hgru_gym.envs.settings import EnvSettings, default_settings
from hgru_gym.envs.tensor_env import replays
from hgru_gym.evaluation.stored import stored_ranks
from hgru_gym.recommender import Event
from hgru_gym.runs import DEMO_RUN
from hgru_gym.signals import kernels
from hgru_gym.signals.stream import Stream
from tests.recommender.test_boost_serving import (
    SESSION,
    query_before,
    random_agent,
    recommender_of,
)
from tests.signals.small_worlds import small_trace

LATER = datetime(2030, 1, 1, tzinfo=UTC)
pytestmark = pytest.mark.filterwarnings("ignore::hgru_gym.recommender.UnknownUsersWarning")


def time_of(log, event):
    return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=int(log.times[event]))


def streamed_ranks(recommender, log):
    """Each test target's rank, asked for before it is observed."""
    events, ranks = log.events(log.sessions("test")), {}
    for event in events[np.argsort(log.times[events], kind="stable")]:
        query, item = query_before(log, event), log.item_ids[log.items[event]]
        if query.items:
            answer = dict(recommender.recommend_batch([query], log.n_items)[0])
            ranks[event] = min(21, sum(x >= answer.get(item, -np.inf) for x in answer.values()))
        recommender.observe(query.user, item, time_of(log, event), log.session_of_event[event])
    return [ranks[event] for event in sorted(ranks)]


def test_streaming_a_runs_test_days_gives_the_evaluators_ranks(boost_run):
    log = boost_run.log
    first = log.times[log.events(log.sessions("test"))].argmin()
    recommender = Recommender.load(
        boost_run.path, at=time_of(log, log.events(log.sessions("test"))[first])
    )
    assert not len(recommender.log.sessions("test"))
    assert (
        streamed_ranks(recommender, log)
        == stored_ranks(boost_run)["hgru4rec+agent"].clip(max=21).tolist()
    )


@pytest.mark.parametrize(
    "env", [EnvSettings(), default_settings("memory"), EnvSettings("gate", carry=True)]
)
def test_streaming_gives_them_for_every_strategy(env):
    trace, agent = small_trace(3, 60, 40, True, "train", False), random_agent(env)
    played = rollout(replays(trace, trace.log.sessions("test"), env), actor_policy(agent))
    recommender = Recommender(trace.log.without_test, trace.model, agent)
    assert streamed_ranks(recommender, trace.log) == played.policy.tolist()


@pytest.mark.parametrize("seed", range(3))
def test_an_appended_stream_reads_as_a_whole_one(seed):
    log = small_trace(seed, 30, 20, True, "train").log
    first, later = log.without_test, log.events(log.sessions("test"))
    later = later[np.argsort(log.times[later], kind="stable")]
    grown, keys = Stream(first, np.arange(len(first.items))), {}
    for event in later:
        own = keys.setdefault(log.session_of_event[event], [])
        own.append(grown.append(int(log.items[event]), own))
    whole = Stream(log, np.concatenate([log.events(log.sessions("train")), later]))
    rng = np.random.default_rng(seed)
    context = rng.integers(-1, 30, (50, 8), np.int32)
    highs = rng.integers(len(first.items), len(log.items) + 1, 50)
    everything = np.tile(np.arange(30, dtype=np.int32), (50, 1))

    def count(stream):
        """Return the sums [rows, columns, items] of the neighbours and of a tally."""
        sums = np.zeros((50, len(kernels.COLUMNS), 31), np.float32)
        for own, latest, high in zip(sums, context, highs, strict=True):
            similarity = np.zeros(31, np.float32)
            similarity[latest[::-1]] = kernels.LAG_DECAY ** np.arange(8)[::-1]
            entries = np.arange(1, 32, dtype=np.int32), np.zeros(31, np.int32), 31
            kernels.count_neighbours(
                stream.index, latest, 0, high, 16, 9.0, similarity, own, *entries
            )
            fading = 1 / np.arange(1, high + 1, dtype=np.float32)
            kernels.tally(stream.index[0][high // 2 : high], fading, own, *entries)
        assert sums.any((0, 2)).all()
        return sums

    for read in (count, lambda one: one.item_statistics(everything, np.array([highs // 2, highs]))):
        assert read(whole).any()
        np.testing.assert_array_equal(read(grown), read(whole))


@pytest.mark.parametrize("forward", [True, False])
def test_a_new_item_is_recommended_at_once(forward):
    recommender = Recommender.load(DEMO_RUN) if forward else recommender_of(forward)
    known = recommender.log.item_ids[0]
    before = recommender.recommend(None, [known], 5, at=LATER)
    for user in range(40):
        for item in (known, "brand new"):
            recommender.observe(f"new {user}", item, LATER)
    assert recommender.knows("new 3")
    assert recommender.recommend(None, [known], 1, among=["brand new"])[0][0] == "brand new"
    assert recommender.explain(None, [known], item="brand new")["live_next"]
    assert recommender.recommend(None, [known], 5, at=LATER) == before
    if forward:  # the other agent is random
        assert "brand new" in dict(recommender.recommend(None, [known], 5))


def test_an_observed_session_is_past_unless_the_caller_goes_on_from_it():
    recommender, plain = recommender_of(), recommender_of()
    for item in SESSION[:2]:
        recommender.observe("u3", item, LATER)

    def alone(one, items, **options):
        return one.recommend("u3", items, agent=False, **options)

    assert alone(recommender, SESSION) == alone(plain, SESSION)
    assert alone(recommender, []) == alone(plain, [], history=[SESSION[:2]]) != alone(plain, [])
    recommender.observe("u3", "i9", LATER + timedelta(minutes=31))
    assert alone(recommender, SESSION) == alone(plain, SESSION, history=[SESSION[:2], ["i9"]])


def test_late_and_bad_events_leave_it_usable():
    recommender, in_order = recommender_of(), recommender_of()
    for one, delay in ((recommender, 9), (in_order, 0)):
        one.observe("u1", "i1", LATER)
        one.observe("u2", "i2", LATER - timedelta(hours=delay))
    for event in ((None, "i1", LATER), ("u1", " ", LATER), ("u1", "other", "today")):
        with pytest.raises(InputError):
            recommender.observe(*event)
    assert recommender.recommend("u3", SESSION, 60) == in_order.recommend("u3", SESSION, 60)


@pytest.mark.parametrize("named", [False, True])
def test_late_events_fall_into_the_sessions_of_their_times(named):
    events = [("i1", 0), ("i2", 1), ("i3", 500), ("i4", 501), ("i5", 900)]
    late, in_order = recommender_of(), recommender_of()
    for one, order in ((late, (4, 0, 2, 1, 3)), (in_order, range(5))):
        for item, minute in (events[n] for n in order):
            one.observe(
                "n", item, LATER + timedelta(minutes=minute), minute // 9 if named else None
            )
    for at in (None, LATER + timedelta(minutes=700)):
        first, second = (
            one.recommend("n", k=99, at=at, agent=False, exclude_history=True)
            for one in (late, in_order)
        )
        assert first == second and ("i5" in dict(first)) == bool(at) and "i4" not in dict(first)


def test_another_users_fast_clock_does_not_end_a_session():
    recommender = recommender_of()
    before = recommender.recommend("u3", SESSION, agent=False)
    for item in SESSION:
        recommender.observe("u3", item, LATER)
    recommender.observe("u1", "i1", LATER + timedelta(hours=5))
    assert recommender.recommend("u3", SESSION, agent=False) == before


@pytest.mark.parametrize("bad", [pd.NA, pd.NaT, np.nan, ["i1", "i2"], "x\ud83d"], ids=ascii)
def test_what_is_no_id_is_refused_and_saving_still_works(bad, tmp_path):
    recommender = recommender_of()
    for event in ((bad, "i1"), ("u1", bad)):
        with pytest.raises(InputError):
            recommender.observe(*event, LATER)
    recommender.observe_batch(Event("u1", "i1", LATER, session) for session in (pd.NA, " "))
    recommender.save(tmp_path / "seen.parquet")
    assert pl.read_parquet(tmp_path / "seen.parquet").rows() == [("u1", "i1", LATER, None)] * 2


def test_what_was_observed_is_saved_and_a_crash_loses_nothing(boost_run, tmp_path, monkeypatch):
    recommender, path = Recommender.load(boost_run.path), tmp_path / "seen.parquet"
    for number, item in enumerate(["item-1", "007", "item-2"]):
        recommender.observe(
            "user-3", item, LATER + timedelta(hours=number), "s" if number else None
        )
    recommender.save(path)
    answer = recommender.recommend("user-3", ["007"], 999)
    recommender.observe("user-3", "item-4", LATER)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError("full")))
        recommender.save(path)
    again = Recommender.load(boost_run.path, observed=path)
    assert again.recommend("user-3", ["007"], 999) == answer
    again.save(path)
    assert pl.read_parquet(path)["item"].to_list() == ["item-1", "007", "item-2"]
    with pytest.raises(InputError, match="not a file that"):
        Recommender.load(boost_run.path, observed=boost_run.path / "run.json")


def test_threads_observe_and_ask_together():
    recommender = recommender_of()

    def work(thread):
        for step in range(25):
            recommender.observe(f"u{step % 5}", f"new {thread} {step}", LATER)
            assert len(recommender.recommend(f"u{thread}", [f"new {thread} {step}"])) == 5

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    assert sum(item.startswith("new") for item, _ in recommender.recommend(k=999)) == 200
