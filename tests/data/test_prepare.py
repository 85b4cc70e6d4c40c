"""`prepare` against a slow, plain reference."""

import json
import random
from collections import Counter, defaultdict

import numpy as np
import polars as pl
import pytest

from hgru_gym.data import blocks, limits
from hgru_gym.data.log import Split
from hgru_gym.data.prepare import prepare
from hgru_gym.data.sessions import stable_order
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError
from tests.data.shorthands import notices, refusal, sessions_of, unfiltered

START = 1_700_000_000


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 37)


def reference_sessions(rows, settings):
    sessions = []
    for user in sorted({row["user"] for row in rows}):
        by_key, gaps, previous = defaultdict(list), 0, None
        for row in sorted((row for row in rows if row["user"] == user), key=lambda r: r["time"]):
            gaps += previous is not None and row["time"] - previous > settings.idle_minutes * 60
            previous = row["time"]
            by_key[row.get("session", gaps)].append(row)
        sessions += [
            {"user": user, "start": events[0]["time"], "events": events}
            for events in by_key.values()
        ]
    support = Counter(row["item"] for row in rows)
    for session in sessions:
        events = session["events"]
        session["events"] = [e for e in events if support[e["item"]] >= settings.min_item_events]
    sessions = [s for s in sessions if len(s["events"]) >= settings.min_session_events]
    per_user = Counter(session["user"] for session in sessions)
    return [s for s in sessions if per_user[s["user"]] >= settings.min_user_sessions]


def reference_splits(sessions, settings):
    if settings.split == "time":
        starts = sorted(session["start"] for session in sessions)
        cut = starts[-round(settings.test_share * len(starts)) - 1]
        for session in sessions:
            if session["start"] > cut:
                session["split"] = Split.TEST
            else:
                session["events"] = [event for event in session["events"] if event["time"] <= cut]
        sessions = [session for session in sessions if session["events"]]
    for index, user in enumerate(sorted({session["user"] for session in sessions})):
        own = [session for session in sessions if session["user"] == user]
        if settings.split == "last-session":
            own[-1]["split"] = Split.TEST
        training = [session for session in own if "split" not in session]
        for number, session in enumerate(training):
            later = Split.VALID if index % 5 == 0 else Split.AGENT
            session["split"] = Split.ENVIRONMENT if number < len(training) * 8 // 10 else later
    return sessions


def random_rows(seed, with_sessions):
    """Shuffled rows with many tied times, overlapping sessions and awkward ids."""
    generator = random.Random(seed)
    users = ["0", "007", "7", "é", str(2**53), str(2**53 + 1), *map(str, range(8, 16))]
    items = ["0", "01", "1", "+1", "b", "9999999", "10000000", *map(str, range(2, 120))]
    weights = [1 / rank for rank in range(1, len(items) + 1)]
    rows = []
    for user in users:
        for session in generator.sample(range(20), generator.randint(1, 12)):
            start = START + 600 * generator.randrange(200)
            for item in generator.choices(items, weights, k=generator.randint(1, 8)):
                row = {"user": user, "item": item, "time": start + 600 * generator.randrange(5)}
                rows.append(row | {"session": session} if with_sessions else row)
    generator.shuffle(rows)
    return rows


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("with_sessions", [True, False])
@pytest.mark.parametrize("split", ["last-session", "time"])
def test_prepare_equals_the_reference(seed, with_sessions, split):
    rows = random_rows(seed, with_sessions)
    settings = DataSettings(
        min_item_events=1 + seed % 3,
        min_session_events=2 + seed % 2,
        min_user_sessions=3,
        split=split,
        test_share=0.3,
    )
    log, counts = prepare(pl.DataFrame(rows), settings)

    expected = reference_splits(reference_sessions(rows, settings), settings)
    items = [[event["item"] for event in session["events"]] for session in expected]
    splits = [session["split"] for session in expected]
    assert [log.user_ids[user] for user in log.session_users] == [s["user"] for s in expected]
    assert [[log.item_ids[i] for i in log.session_items(s)] for s in range(len(items))] == items
    assert log.session_splits.tolist() == splits
    assert log.session_times.tolist() == [session["start"] for session in expected]

    by_split = {s: [own for own, at in zip(items, splits, strict=True) if at == s] for s in Split}
    support = Counter(i for s in Split if s != Split.TEST for own in by_split[s] for i in own)
    catalogue = {item for own in items for item in own}
    assert log.item_ids == sorted(catalogue, key=lambda item: (-support[item], item))
    test_targets = [item for own in by_split[Split.TEST] for item in own[1:]]
    assert counts["unseen_test_targets"] == sum(item not in support for item in test_targets)
    assert counts["splits"] == {
        split.name.lower(): {"sessions": len(own), "targets": sum(map(len, own)) - len(own)}
        for split, own in by_split.items()
    }
    for total in ("users", "items", "sessions", "events"):
        assert counts["steps"][-1][total] == counts[total]
    assert sum(step["dropped_events"] for step in counts["steps"]) == len(rows) - counts["events"]
    assert json.loads(json.dumps(counts)) == counts


@pytest.mark.parametrize("major_bits", [0, 3, 30])
@pytest.mark.parametrize("minor_bits", [0, 3, 40, 61])
def test_stable_order_equals_lexsort(major_bits, minor_bits):
    generator = np.random.default_rng(0)
    major, minor = (
        generator.choice(generator.integers(-(2**bits) + 1, 2**bits, 20), 5000)
        for bits in (major_bits, minor_bits)
    )
    major = abs(major).astype(np.int32)
    assert np.array_equal(stable_order(major, minor), np.lexsort((minor, major)))


def test_stable_order_takes_times_that_span_all_of_int64():
    times = np.array([5, -5, 0]) * 10**18
    assert stable_order(np.zeros(3, np.int32), times, 10**6).tolist() == [1, 2, 0]


def frame(items, times, **columns):
    return pl.DataFrame({"item": list(items), "time": [START + time for time in times]}).select(
        pl.all(), user=pl.lit("u"), **{name: pl.Series(cells) for name, cells in columns.items()}
    )


def test_ties_keep_file_order_and_sessions_are_ordered_by_start_not_id():
    log = frame("zaymb", [9, 9, 0, 9, 0], session=[1, 1, 2, 1, 2])
    assert sessions_of(log) == [("u", ["y", "b"]), ("u", ["z", "a", "m"])]
    assert sessions_of(log, ignore_sessions=True) == [("u", ["y", "b", "z", "a", "m"])]


def test_only_a_gap_longer_than_the_limit_starts_a_session():
    assert sessions_of(frame("abc", [0, 1800, 3601])) == [("u", ["a", "b"]), ("u", ["c"])]


def test_the_time_split_truncates_training_sessions():
    log = frame("abcde", [0, 10, 30, 10, 20], session=[1, 1, 1, 2, 3])
    assert [items for _, items in sessions_of(log, split="time")] == [["a", "b"], ["d"], ["e"]]


def test_a_time_split_with_no_later_session_is_refused():
    assert "--data.test_share" in refusal(frame("ab", [0, 0], session=[1, 2]), split="time")


@pytest.mark.parametrize("field", ["min_item_events", "min_session_events", "min_user_sessions"])
def test_a_filter_that_leaves_nothing_names_its_flag(field):
    assert f"--data.{field}" in refusal(frame("aab", [0, 1, 2]), **{field: 4})


@pytest.mark.parametrize(
    ("items", "is_sorted"), [(["a", "b", "c"], True), ([9, 10, 11], True), ([2, 1, 3], False)]
)
def test_sessions_sorted_by_item_get_a_notice(items, is_sorted):
    log = frame(items * 6, range(18), session=np.arange(18) // 3)
    assert ("sorted by item id" in notices(log)) == is_sorted


def test_a_long_session_and_a_user_with_many_sessions():
    sessions = np.concatenate([np.zeros(100_000, int), 1 + np.arange(30_000) // 3])
    log, _ = unfiltered(frame(np.arange(130_000) % 50, range(130_000), session=sessions))
    assert log.session_lengths.tolist() == [100_000] + [3] * 10_000


def test_limits_are_ten_times_the_thesis_logs():
    assert limits.MAX_ROWS >= 10 * 54_925_330
    assert limits.MAX_ITEMS >= 10 * 232_000


@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_ITEMS"])
def test_a_log_past_a_limit_is_refused(limit, monkeypatch):
    monkeypatch.setattr(limits, limit, 2)
    assert "past the limit of 2" in refusal(frame("abc", [0, 1, 2]))


@pytest.mark.parametrize(
    ("field", "value", "flag"),
    [
        ("format", "netflix", "--format"),
        ("split", "random", "--data.split"),
        ("min_item_events", 0, "--data.min_item_events"),
        ("idle_minutes", float("nan"), "--data.idle_minutes"),
        ("test_share", 1.0, "--data.test_share"),
        ("event_types", "view", "--data.event_types"),
        ("encoding", "klingon", "--data.encoding"),
    ],
)
def test_bad_settings_name_their_flag(field, value, flag):
    with pytest.raises(InputError, match=flag):
        DataSettings(**{field: value})
